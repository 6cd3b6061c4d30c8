"""The family's settings, and for random weights its architecture at the published size and at a tiny one."""

import re
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast, Qwen3OmniMoeConfig

from gateway.engine.loader import Size
from gateway.runners.base import ModelSpec
from gateway.runners.chat.options import ChatOptions
from gateway.runners.chat.toy_tokenizer import toy_tokenizer

MIN_VIDEO_TOKENS = 64


class Options(ChatOptions):
    max_video_tokens: Annotated[int, msgspec.Meta(ge=MIN_VIDEO_TOKENS)] | None = None
    feature_cache_mb: Annotated[float, msgspec.Meta(ge=0)] = 250
    talker_temperature: Annotated[float, msgspec.Meta(ge=0)] = 0.9

    @property
    def is_compacted(self) -> bool:
        return False

    def choose_max_jobs(self, device: torch.device) -> int:
        return self.max_jobs or (16 if device.type == "cpu" else 64)

    @classmethod
    def read(cls, spec: ModelSpec) -> "Options":
        options = spec.read_options(cls)
        if spec.device != "cpu":
            # A step that reads prompts also makes everyone's next frame, so it has to last under 80 ms.
            options.prefill_tokens = options.prefill_tokens or 1024
        return options


_ROLES = ["system", "user", "assistant"]
_MARKS = ["vision_start", "vision_end", "audio_start", "audio_end", "image_pad", "video_pad", "audio_pad"]
_TALKER_MARKS = ["tts_pad", "tts_bos", "tts_eos"]

_CODEC_IDS = {
    "codec_pad_id": 2148,
    "codec_bos_id": 2149,
    "codec_eos_token_id": 2150,
    "codec_nothink_id": 2155,
    "codec_think_bos_id": 2156,
    "codec_think_eos_id": 2157,
    "speaker_id": {"chelsie": 2301, "ethan": 2302, "aiden": 2303},
}

# What differs from transformers' defaults.
_FULL: dict[str, Any] = {
    "sections": [24, 20, 20],
    "tapped_layer": 24,
    "thinker": {"vocab_size": 152064, "hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32},
    "audio": {},
    "vision": {},
    "talker": {"num_experts_per_tok": 6, "shared_expert_intermediate_size": 768},
    "predictor": {},
    "vocoder": {},
}
_SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
_SPARSE = _SMALL | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_TINY: dict[str, Any] = {
    "sections": [4, 2, 2],
    "tapped_layer": 3,
    "thinker": _SPARSE | {"vocab_size": 320, "num_hidden_layers": 4},
    "audio": {
        "d_model": 32,
        "encoder_layers": 2,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 48,
        "downsample_hidden_size": 4,
    },
    "vision": {
        "depth": 4,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_heads": 2,
        "deepstack_visual_indexes": [2, 3],
    },
    "talker": _SPARSE | {"num_hidden_layers": 2, "shared_expert_intermediate_size": 24},
    "predictor": _SMALL | {"num_hidden_layers": 2, "head_dim": 16},
    "vocoder": _SMALL | {"num_hidden_layers": 2, "decoder_dim": 32},
}


def random_tokenizer() -> PreTrainedTokenizerFast:
    """A toy tokenizer with this family's roles and marks.

    The talker finds the turns by the one token after each turn's start, so roles are whole tokens.
    """
    tokenizer = toy_tokenizer()
    tokenizer.add_tokens(_ROLES)
    tokenizer.add_tokens([f"<|{mark}|>" for mark in _MARKS + _TALKER_MARKS], special_tokens=True)
    return tokenizer


def random_config(size: Size) -> Any:
    sizes, vocabulary = _TINY if size == "tiny" else _FULL, random_tokenizer().get_vocab()
    width = sizes["thinker"]["hidden_size"]

    def ids(*marks: str) -> dict[str, int]:
        return {f"{mark}_token_id": vocabulary[f"<|{mark}|>"] for mark in marks}

    def decoder(part: str) -> dict[str, Any]:
        rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sizes["sections"]}
        shared = {"head_dim": 2 * sum(sizes["sections"]), "max_position_embeddings": 65536, "norm_topk_prob": True}
        return shared | sizes[part] | {"rope_parameters": rope}

    media = {f"{kind}_token_id": vocabulary[f"<|{kind}_pad|>"] for kind in ("image", "video", "audio")}
    media |= ids("vision_start", "audio_start") | {"position_id_per_seconds": 13}
    predictor_rope = {"rope_type": "default", "rope_theta": 1e6}
    return Qwen3OmniMoeConfig(
        thinker_config={
            "text_config": decoder("thinker"),
            "audio_config": sizes["audio"] | {"output_dim": width},
            "vision_config": sizes["vision"] | {"out_hidden_size": width},
            **media,
        },
        talker_config={
            "text_config": decoder("talker"),
            "code_predictor_config": sizes["predictor"] | {"num_code_groups": 16, "rope_parameters": predictor_rope},
            "num_code_groups": 16,
            "thinker_hidden_size": width,
            "accept_hidden_layer": sizes["tapped_layer"],
            "spatial_merge_size": 2,
            **media,
            **_CODEC_IDS,
        },
        code2wav_config=sizes["vocoder"],
        **ids("im_start", "im_end", *_TALKER_MARKS),
        **{f"{role}_token_id": vocabulary[role] for role in _ROLES},
    )


def adjust_random(config: Any, name: str, weight: Tensor) -> None:
    """Scales random weights so that the model behaves like a trained one.

    A token's embedding outweighs what the layers add, or deep layers would send every token to the same experts.
    """
    decoder = re.match(r"(thinker|talker)\.model\.(language_model\.)?layers", name)
    if re.search(r"(embed_tokens|pos_embed|embedding(\.\d+)?)\.weight", name):
        weight.mul_(weight.shape[1] ** 0.5)
    elif decoder and name.endswith("o_proj.weight"):
        weight.div_(getattr(config, f"{decoder[1]}_config").text_config.num_hidden_layers ** 0.5)
    elif ".experts." in name:
        weight.mul_(weight.shape[1] ** 0.5)  # They were scaled as if an expert's matrix were one row.
    elif name.startswith(f"code2wav.decoder.{len(config.code2wav_config.upsample_rates) + 2}."):
        weight.div_(200)  # The last convolution, or most samples would be clipped.
