"""The family's settings, and its architecture for random weights."""

from typing import Annotated, Any, Literal

import msgspec
from transformers import MiniCPMV4_6Config

from gateway.engine.loader import Size
from gateway.runners.chat.options import ChatOptions, Count

_TEXT = {
    "tiny": {
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "full": {
        "vocab_size": 248094,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}
_VISION = {
    "tiny": {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2},
    "full": {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16},
}


class Options(ChatOptions):
    max_slices: Count = 36
    max_frames: Count | None = None
    downsample: Literal["16x", "4x"] | None = None
    """How many patches make one token. None is the checkpoint's own choice."""
    feature_cache_mb: Annotated[float, msgspec.Meta(ge=0)] = 256


def random_config(size: Size) -> Any:
    text = {
        "model_type": "qwen3_5_text",
        "num_key_value_heads": 2,
        "max_position_embeddings": 262144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "tie_word_embeddings": True,
    }
    return MiniCPMV4_6Config(
        text_config=text | _TEXT[size],
        vision_config=_VISION[size] | {"image_size": 980, "patch_size": 14},
        insert_layer_id=2 if size == "tiny" else 6,
        image_token_id=_TEXT[size]["vocab_size"] - 1,
        tie_word_embeddings=True,
    )
