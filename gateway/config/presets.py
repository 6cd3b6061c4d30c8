"""Ready-made sets of models, each by its part in the `assistant` cascade."""

from gateway.config.catalogue import STARTER
from gateway.errors import SetupError

PRESETS = ("starter", "quality", "gpu")

QUALITY = {"speech": "kokoro", "transcriber": "parakeet", "chat": "granite", "vision": "smolvlm"}
QUALITY_BYTES = 6 * 10**9
"""The free memory that it needs on a CPU."""

GPU_SETS = {
    80: QUALITY | {"chat": "Qwen/Qwen3-32B", "vision": "minicpm-v"},
    32: QUALITY | {"chat": "Qwen/Qwen3-32B-AWQ", "vision": "minicpm-v"},
    24: QUALITY | {"chat": "Qwen/Qwen3-14B-AWQ", "vision": "minicpm-v"},
    16: QUALITY | {"chat": "Qwen/Qwen3-8B-AWQ", "vision": "minicpm-v"},
    12: QUALITY | {"chat": "Qwen/Qwen3-4B-AWQ", "vision": "minicpm-v"},
    8: QUALITY | {"chat": "Qwen/Qwen3-4B-AWQ"},
}
"""By the size in GB under which a card is sold. tests/workers/test_plan.py checks that each fits."""

# A card reports less than its nominal 2^30 bytes for each GB. A T4 of 16 GB has 15.6 * 10^9, and an L4 of 24 has 23.7.
CARD_BYTES_PER_GB = 97 * 10**7


def preset_models(name: str, card_bytes: int) -> dict[str, str]:
    """A preset's model for each part of the assistant. `card_bytes` is the GPU's whole memory, or 0 without one."""
    if name != "gpu":
        return STARTER if name == "starter" else QUALITY
    for size_gb, models in GPU_SETS.items():
        if card_bytes >= size_gb * CARD_BYTES_PER_GB:
            return models
    found = f"this one has {card_bytes / 1e9:.1f} GB" if card_bytes else "none is in use"
    raise SetupError(f"The preset `gpu` needs an NVIDIA GPU of {min(GPU_SETS)} GB or more, and {found}. Try `quality`.")


def best_preset(card_bytes: int, free_host_bytes: int) -> str:
    """The largest preset that this machine can hold."""
    if card_bytes >= min(GPU_SETS) * CARD_BYTES_PER_GB:
        return "gpu"
    # A smaller card would be given the models all the same, and could not hold them.
    return "quality" if not card_bytes and free_host_bytes >= QUALITY_BYTES else "starter"
