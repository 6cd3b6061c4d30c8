"""The models that have a short name, and the module that runs each family."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class CatalogueEntry:
    """What a short model name stands for."""

    family: str
    source: str
    serves: str
    licence: str
    device: str | None = None
    """Set for a model that runs on only one kind of device."""


CATALOGUE = {
    "piper": CatalogueEntry("piper", "rhasspy/piper-voices", "speech", "GPL-3.0 library; voices vary", "cpu"),
    "kokoro": CatalogueEntry("kokoro", "onnx-community/Kokoro-82M-v1.0-ONNX", "natural speech", "Apache-2.0"),
    "whisper-tiny": CatalogueEntry("whisper", "openai/whisper-tiny", "transcription", "Apache-2.0"),
    "whisper-base": CatalogueEntry("whisper", "openai/whisper-base", "transcription", "Apache-2.0"),
    "whisper-small": CatalogueEntry("whisper", "openai/whisper-small", "transcription", "Apache-2.0"),
    "whisper-turbo": CatalogueEntry("whisper", "openai/whisper-large-v3-turbo", "transcription", "MIT"),
    "parakeet": CatalogueEntry("parakeet", "nvidia/parakeet-tdt-0.6b-v3", "transcription", "CC-BY-4.0"),
    "smollm2": CatalogueEntry("causal_lm", "HuggingFaceTB/SmolLM2-135M-Instruct", "text chat", "Apache-2.0"),
    "smollm2-360m": CatalogueEntry("causal_lm", "HuggingFaceTB/SmolLM2-360M-Instruct", "text chat", "Apache-2.0"),
    "smollm2-1.7b": CatalogueEntry("causal_lm", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "chat", "Apache-2.0"),
    "granite": CatalogueEntry("causal_lm", "ibm-granite/granite-4.0-350m", "chat with tools", "Apache-2.0"),
    "smolvlm": CatalogueEntry("smolvlm", "HuggingFaceTB/SmolVLM-256M-Instruct", "image and video chat", "Apache-2.0"),
    "vibevoice": CatalogueEntry("vibevoice", "microsoft/VibeVoice-1.5B", "speech in cloned voices", "MIT"),
    "vibevoice-7b": CatalogueEntry("vibevoice", "vibevoice/VibeVoice-7B", "speech in cloned voices", "MIT"),
    "moss-voicegen": CatalogueEntry(
        "moss", "OpenMOSS-Team/MOSS-VoiceGenerator", "speech in a described voice", "Apache-2.0"
    ),
    "qwen3-omni": CatalogueEntry(
        "qwen3_omni", "Qwen/Qwen3-Omni-30B-A3B-Instruct", "spoken chat about any media", "Apache-2.0"
    ),
    "minicpm-v": CatalogueEntry("minicpm_v", "openbmb/MiniCPM-V-4.6", "image and video chat", "Apache-2.0"),
    "personaplex": CatalogueEntry(
        "personaplex", "nvidia/personaplex-7b-v1", "full-duplex calls", "NVIDIA Open Model; gated"
    ),
}

FAMILY_OF_MODEL_TYPE = {
    "whisper": "whisper",
    "style_text_to_speech_2": "kokoro",
    "parakeet_tdt": "parakeet",
    "personaplex": "personaplex",
    "llama": "causal_lm",
    "qwen2": "causal_lm",
    "qwen3": "causal_lm",
    "qwen3_moe": "causal_lm",
    "mistral": "causal_lm",
    "granite": "causal_lm",
    "granitemoehybrid": "causal_lm",
    "gemma3_text": "causal_lm",
    "idefics3": "smolvlm",
    "minicpmv4_6": "minicpm_v",
    "qwen3_omni_moe": "qwen3_omni",
    "vibevoice": "vibevoice",
    "moss_tts_delay": "moss",
}
"""For a hub id or a folder, by the `model_type` in its config.json."""

GENERAL_FAMILY = "general"
"""For any other."""

REMOTE_FAMILY = "upstream"
"""The family whose models are other servers."""

STARTER = {"speech": "piper", "transcriber": "whisper-base", "chat": "granite", "vision": "smolvlm"}
"""What is served when nothing else is asked for, by its part in the `assistant` cascade."""

SPARE_CHAT = "smollm2"
"""Served on demand beside the starter's chat model, for the programs that ask for it by name."""

FLEET_STARTER = STARTER | {"chat": SPARE_CHAT}
"""What `api` waits for when nothing is named. It cannot follow `STARTER`, since each worker names its own models."""

OPENAI_VOICES = {
    "female": ("alloy", "coral", "marin", "nova", "sage", "shimmer"),
    "male": ("ash", "ballad", "cedar", "echo", "fable", "onyx", "verse"),
}

PIPER_VOICE = re.compile(r"[a-z]{2,3}_[A-Z]{2}-(\w+)-(?:x_low|low|medium|high)")
"""The name of a published Piper voice is also that of a model with only that voice."""
