"""PersonaPlex: full-duplex English calls, in which the model hears and says 80 ms of audio at every tick."""

from pathlib import Path

import torch
from safetensors import safe_open

from gateway.broker.messages import ModelInfo
from gateway.engine.linear import compute_dtype
from gateway.engine.loader import Checkpoint, empty_weights
from gateway.engine.memory import MemoryNeeds, plan_streams, weight_bytes
from gateway.engine.quantization import Rules, decoder_rules
from gateway.models.personaplex.config import CODEBOOKS, FULL, TINY, Options, Sizes
from gateway.models.personaplex.network import PersonaPlex
from gateway.models.personaplex.prompt import PersonaPlexSequence
from gateway.models.personaplex.tokenizer import Tokenizer
from gateway.models.personaplex.voices import describe, random_voices, read_voices
from gateway.models.personaplex.weights import Group, adjust_random, language_weights, mimi_weights, own_key
from gateway.runners.base import ModelSpec
from gateway.runners.duplex import DuplexRunner

FILES = _LANGUAGE, _MIMI, _TOKENIZER, _VOICES = (
    "model.safetensors",
    "tokenizer-e351c8d8-checkpoint125.safetensors",
    "tokenizer_spm_32k_3.model",
    "voices.tgz",
)
_GPU_CALLS, _CPU_CALLS = 128, 8
# For activations and graphs, and while loading for the depformer's steps that are never run. As a share of the weights
# at 16 bits.
_SCRATCH_SHARE = 0.06
_TEMPORAL_LAYERS = r"^transformer\.layers"


def download(spec: ModelSpec) -> None:
    Checkpoint(spec.source, spec.random_weights, FILES).download()


def memory_needs(spec: ModelSpec) -> MemoryNeeds:
    """What the model would take on its device.

    Every call has room for a whole window, so that none can crowd out another.
    """
    options, sizes, device, dtype = _settings(spec)
    with empty_weights():
        language, mimi = language_weights(sizes, CODEBOOKS), mimi_weights(sizes)
    weights = weight_bytes(language, dtype, decoder_rules(options.precision, _TEMPORAL_LAYERS)) + weight_bytes(
        mimi, torch.float32
    )
    call_bytes = options.window_frames * sizes.kv_shape(dtype).token_bytes + 2 * sizes.codec.slot_bytes
    most = _CPU_CALLS if device.type == "cpu" else _GPU_CALLS
    scratch_bytes = int(_SCRATCH_SHARE * weight_bytes(language, torch.bfloat16))
    return MemoryNeeds(weights, scratch_bytes + call_bytes, call_bytes, most, options.max_jobs)


def load(spec: ModelSpec) -> DuplexRunner[PersonaPlexSequence]:
    options, sizes, device, dtype = _settings(spec)
    calls = plan_streams("PersonaPlex", memory_needs(spec), device)
    checkpoint, words = Checkpoint(spec.source, spec.random_weights, FILES), sizes.text_vocabulary
    tokenizer = checkpoint.read(
        lambda folder: Tokenizer.read(folder / _TOKENIZER, words),
        lambda _: Tokenizer.for_random_weights(words),
        _TOKENIZER,
    )
    voices = checkpoint.read(
        lambda folder: read_voices(folder / _VOICES, sizes, device, dtype), lambda _: random_voices(sizes), _VOICES
    )
    weights = load_weights(checkpoint, sizes, device, dtype, decoder_rules(options.precision, _TEMPORAL_LAYERS))
    model = PersonaPlex(sizes, *weights, tokenizer, voices, calls, options.window_frames)
    named, is_random = [describe(name) for name in voices], bool(spec.random_weights)
    runner = DuplexRunner(model, ModelInfo("duplex", calls, ["audio"], named, random_weights=is_random, clones=True))
    runner.warm_up(capture=device.type == "cuda")
    return runner


def load_weights(
    checkpoint: Checkpoint, sizes: Sizes, device: torch.device, dtype: torch.dtype, rules: Rules | None = None
) -> tuple[Group, Group]:
    """The language model's weights, and those of the Mimi codec."""
    steps = checkpoint.read(_depformer_steps, lambda _: CODEBOOKS, _LANGUAGE)
    with empty_weights():
        language, mimi = language_weights(sizes, steps), mimi_weights(sizes)
    checkpoint.load(mimi, device, torch.float32, key_map=own_key, file=_MIMI, adjust_random=adjust_random)
    checkpoint.load(language, device, dtype, key_map=own_key, file=_LANGUAGE, adjust_random=adjust_random, rules=rules)
    return language, mimi


def _settings(spec: ModelSpec) -> tuple[Options, Sizes, torch.device, torch.dtype]:
    options, device = spec.read_options(Options), torch.device(spec.device)
    return (
        options,
        TINY if spec.random_weights == "tiny" else FULL,
        device,
        compute_dtype(device, options.precision, quantizes=True),
    )


def _depformer_steps(folder: Path) -> int:
    """How many depformer steps the checkpoint has weights for."""
    with safe_open(folder / _LANGUAGE, "pt") as stored:
        return 2 * CODEBOOKS if f"linears.{CODEBOOKS}.weight" in stored.keys() else CODEBOOKS  # noqa: SIM118
