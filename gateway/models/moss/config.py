"""The two checkpoints' config.json, and the model's own settings."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from gateway.engine.loader import Size, decoder_sizes
from gateway.runners.frame_speech.runner import SpeechOptions

Config = TypeVar("Config")


class Options(SpeechOptions):
    """MOSS's settings. The sampling defaults are the maker's. The model is sensitive to them."""

    codec: str = "OpenMOSS-Team/MOSS-Audio-Tokenizer"
    """A hub id or a folder."""
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 1.5
    top_k: Annotated[int, msgspec.Meta(ge=1)] = 50
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.6
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] = 1.1


class LanguageConfig(msgspec.Struct):
    language_config: dict[str, Any]
    n_vq: int
    audio_vocab_size: int = 1024
    """Also the pad code, which comes after the real ones."""
    audio_start_token_id: int = 151652
    audio_assistant_gen_slot_token_id: int = 151656
    audio_assistant_delay_slot_token_id: int = 151662


class TransformerConfig(msgspec.Struct, tag_field="module_type", tag="Transformer"):
    input_dimension: int
    d_model: int
    num_layers: int
    num_heads: int
    dim_feedforward: int
    output_dimension: int
    max_period: float = 10_000.0


class UnfoldConfig(msgspec.Struct, tag_field="module_type", tag="PatchedPretransform"):
    """A decoder stage that spreads each step's channels over `patch_size` steps."""

    patch_size: int


class QuantiserConfig(msgspec.Struct):
    input_dim: int
    rvq_dim: int
    output_dim: int
    num_quantizers: int = 32
    codebook_size: int = 1024
    codebook_dim: int = 8


class CodecConfig(msgspec.Struct):
    decoder_kwargs: list[TransformerConfig | UnfoldConfig]
    quantizer_kwargs: QuantiserConfig
    sampling_rate: int = 24_000
    downsample_rate: int = 1920
    causal_transformer_context_duration: float = 10.0


def read_config(shape: type[Config], folder: Path) -> Config:
    return msgspec.json.decode((folder / "config.json").read_bytes(), type=shape)


def random_language_config(size: Size) -> LanguageConfig:
    """The language model's configuration for random weights.

    At tiny size, the three audio tokens follow the toy tokenizer's.
    """
    if size == "full":
        return LanguageConfig(decoder_sizes(2048, 6144, 28, 16, 8, 155_648) | {"rope_theta": 1e6}, n_vq=16)
    sizes = decoder_sizes(32, 96, 2, 2, 1, 262) | {"head_dim": 16, "rope_theta": 1e6}
    return LanguageConfig(sizes, 16, 64, 259, 260, 261)


def random_codec_config(size: Size) -> CodecConfig:
    """The codec's configuration for random weights.

    Each stage, a width and a number of layers, doubles the rate. The last makes 240 samples.
    """
    if size == "full":
        quantiser, head_size, stages = QuantiserConfig(768, 512, 768), 64, [(1280, 32), *[(768, 12)] * 3]
    else:
        quantiser, head_size, stages = QuantiserConfig(24, 16, 24, 16, 64), 16, [(32, 1), *[(16, 1)] * 3]
    parts: list[TransformerConfig | UnfoldConfig] = []
    inputs = quantiser.output_dim
    for number, (width, layers) in enumerate(stages, 1):
        outputs, patch = (240, 240) if number == len(stages) else (width, 2)
        parts += [TransformerConfig(inputs, width, layers, width // head_size, 4 * width, outputs), UnfoldConfig(patch)]
        inputs = outputs // patch
    return CodecConfig(parts, quantiser)
