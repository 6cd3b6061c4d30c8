"""Reads the two checkpoints, or makes them up. Their sizes are known before any weight takes up memory."""

from pathlib import Path
from typing import Literal, TypeVar

import msgspec
import torch
from transformers import PreTrainedTokenizerFast

from gateway.engine.checkpoints import checkpoint_files, read_weights
from gateway.engine.weights import randomise
from gateway.errors import SetupError
from gateway.models.codec.transformer import own_key
from gateway.models.moss.codec import CodecWeights
from gateway.models.moss.config import CodecConfig, LanguageConfig, QuantiserConfig, TransformerConfig, UnfoldConfig
from gateway.models.moss.network import LanguageWeights
from gateway.runners.chat.toy_tokenizer import toy_tokenizer

Config = TypeVar("Config")


class Checkpoint:
    """The weights are on the meta device until `fill`."""

    def __init__(
        self,
        config: LanguageConfig,
        codec_config: CodecConfig,
        tokenizer: PreTrainedTokenizerFast,
        folders: tuple[Path, Path] | None,
    ) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self._folders = folders
        with torch.device("meta"):
            self.language, self.codec = LanguageWeights(config), CodecWeights(codec_config)

    @classmethod
    def read(cls, folder: Path, codec_folder: Path) -> "Checkpoint":
        config, codec_config = _read_config(folder, LanguageConfig), _read_config(codec_folder, CodecConfig)
        try:
            tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
        except Exception as error:  # `tokenizers` raises nothing narrower.
            raise SetupError(f"Could not read tokenizer.json in {folder}: {error}") from None
        return cls(config, codec_config, tokenizer, (folder, codec_folder))

    @classmethod
    def random(cls, size: Literal["tiny", "full"]) -> "Checkpoint":
        return cls(*(_published() if size == "full" else _tiny()), toy_tokenizer(), None)

    def fill(self, device: torch.device) -> None:
        if self._folders:
            folder, codec_folder = self._folders
            read_weights(self.language, checkpoint_files(folder), device)
            read_weights(self.codec, checkpoint_files(codec_folder), device, _codec_key)
            return
        for weights in (self.language.bfloat16(), self.codec):
            randomise(weights.to_empty(device=device).requires_grad_(False))
        # Left as they are, the samples would be far beyond full scale.
        for name, weight in self.codec.decoder.named_parameters():
            if name.endswith(("scale", "output_proj.weight")):
                weight.mul_(0.3 if name.endswith("scale") else 0.05)


def _codec_key(published: str) -> str | None:
    return None if published.startswith("encoder.") else own_key(published)


def _read_config(folder: Path, shape: type[Config]) -> Config:
    try:
        return msgspec.json.decode((folder / "config.json").read_bytes(), type=shape)
    except (OSError, msgspec.DecodeError) as error:
        raise SetupError(f"The config.json in {folder} is not one of MOSS's: {error}") from None


def _qwen3(vocabulary: int, width: int, layers: int, heads: int) -> dict[str, float]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "head_dim": width // heads,
        "rope_theta": 1e6,
    }


def _codec(quantiser: QuantiserConfig, head_size: int, stages: list[tuple[int, int]]) -> CodecConfig:
    """`stages` are widths and layer counts. Each but the last doubles the rate, and the last makes 240 samples."""
    parts: list[TransformerConfig | UnfoldConfig] = []
    inputs = quantiser.output_dim
    for number, (width, layers) in enumerate(stages, 1):
        outputs, patch = (240, 240) if number == len(stages) else (width, 2)
        parts += [TransformerConfig(inputs, width, layers, width // head_size, 4 * width, outputs), UnfoldConfig(patch)]
        inputs = outputs // patch
    return CodecConfig(parts, quantiser)


def _published() -> tuple[LanguageConfig, CodecConfig]:
    codec = _codec(QuantiserConfig(768, 512, 768), 64, [(1280, 32), (768, 12), (768, 12), (768, 12)])
    return LanguageConfig(_qwen3(155_648, 2048, 28, 16), n_vq=16), codec


def _tiny() -> tuple[LanguageConfig, CodecConfig]:
    """Its three audio tokens follow the toy tokenizer's."""
    codec = _codec(QuantiserConfig(24, 16, 24, 16, 64), 16, [(32, 1), (16, 1), (16, 1), (16, 1)])
    return LanguageConfig(_qwen3(262, 32, 2, 2), 16, 64, 259, 260, 261), codec
