"""Finds a VibeVoice checkpoint in either layout, or makes one up."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import VibeVoiceConfig, VibeVoiceForConditionalGeneration

from gateway.engine.hub import locate
from gateway.engine.weights import count_parameters, load_checkpoint, random_model
from gateway.errors import SetupError
from gateway.models.vibevoice import original
from gateway.models.vibevoice.prompt import CONTROL_TOKENS, Vocabulary
from gateway.runners.chat.toy_tokenizer import toy_tokenizer

# The original repositories have no tokenizer. Both sizes were trained with this one.
_TOKENIZER_SOURCE = "Qwen/Qwen2.5-1.5B"
_TOKENIZER_FILE = "tokenizer.json"
# Random weights are turned down in two places: to make noise about as loud as speech, and so that a frame depends
# only mildly on the one before. Otherwise rounding errors grow until a job's batch can be heard in its audio.
_RANDOM_GAINS = {"audio_tower.decoder.head": 0.02, "diffusion_head.cond_proj": 0.1}


@dataclass(frozen=True)
class Checkpoint:
    config: VibeVoiceConfig
    vocabulary: Vocabulary
    folder: Path | None = None
    """None for random weights."""
    key_mapping: dict[str, str] | None = None

    def load(self, device: torch.device, dtype: torch.dtype) -> Any:
        """The model as transformers builds it."""
        architecture = VibeVoiceForConditionalGeneration
        if self.folder:
            layout = {"config": self.config, "key_mapping": self.key_mapping}
            return load_checkpoint(architecture, self.folder, device, dtype, **layout)
        stock = random_model(architecture, self.config, device, dtype)
        for name, gain in _RANDOM_GAINS.items():
            for parameter in stock.model.get_submodule(name).parameters():
                parameter.mul_(gain)
        return stock

    def count_parameters(self) -> int:
        return count_parameters(VibeVoiceForConditionalGeneration, self.config)


def find_checkpoint(source: str) -> Checkpoint:
    """Downloads what is missing."""
    folder = locate(source)
    try:
        settings = json.loads((folder / "config.json").read_bytes())
        if original.is_original(settings):
            config = original.translate_config(settings)
            return Checkpoint(config, _find_vocabulary(folder), folder, original.key_mapping(config))
        if "text_config" not in settings:
            raise KeyError("text_config")
        return Checkpoint(VibeVoiceConfig.from_dict(settings), _find_vocabulary(folder), folder)
    except (OSError, ValueError, KeyError, TypeError, StrictDataclassError) as error:
        raise SetupError(f"{folder} does not hold VibeVoice 1.5B or 7B in a published layout: {error!r}") from None


def _find_vocabulary(folder: Path) -> Vocabulary:
    if not (folder / _TOKENIZER_FILE).exists():
        try:
            folder = locate(_TOKENIZER_SOURCE, required=[_TOKENIZER_FILE], optional=[])
        except SetupError as error:
            raise SetupError(f"Put the {_TOKENIZER_FILE} of {_TOKENIZER_SOURCE} in {folder}. {error}") from None
    return Vocabulary((folder / _TOKENIZER_FILE).read_bytes())


def random_checkpoint(source: str, size: Literal["tiny", "full"]) -> Checkpoint:
    """At full size, 7B if `source` names it by either of its names, or else 1.5B."""
    if size == "tiny":
        codec = {"num_filters": 4, "downsampling_ratios": [8, 20, 20], "depths": [1, 1, 1, 1], "hidden_size": 16}
        config = _config(64, 128, 2, 4, 2, 512, tied=True, codec=codec)
    elif any(name in Path(source).name.lower() for name in ("7b", "large")):
        config = _config(3584, 18944, 28, 28, 4, 152064, tied=False, codec={})
    else:
        config = _config(1536, 8960, 28, 12, 2, 151936, tied=True, codec={})
    tokenizer = toy_tokenizer().backend_tokenizer
    tokenizer.add_special_tokens(list(CONTROL_TOKENS))
    return Checkpoint(config, Vocabulary(tokenizer.to_str()))


def _config(
    width: int, mlp_width: int, layers: int, heads: int, kv_heads: int, tokens: int, tied: bool, codec: dict[str, Any]
) -> VibeVoiceConfig:
    """The defaults of the codecs and of the head are the published sizes."""
    text = {
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": tokens,
        "tie_word_embeddings": tied,
        "rope_theta": 1e6,
    }
    return VibeVoiceConfig(
        text_config=text,
        audio_config=dict(codec),
        semantic_model_config={"hidden_size": 128} | codec,
        diffusion_head_config={"intermediate_size": 3 * width},
    )
