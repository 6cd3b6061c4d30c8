"""The model's settings, dimensions and fixed ids. Its repository's config.json holds none of them."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import torch

from gateway.broker.messages import FRAME_S
from gateway.engine.pages import PAGE_TOKENS, KVShape
from gateway.models.codec.transformer import TransformerShape

CODEBOOKS = 8
STREAMS = 1 + 2 * CODEBOOKS
"""A frame is a text id, the agent's codes, then the caller's."""
WINDOW_FRAMES = 3000
"""How far back the model was trained to attend."""

PAD = 3
"""The text id of a frame without words. Those below it are not text either."""
_SILENCE = (948, 243, 1178, 546, 1736, 1030, 1978, 2008)
_SINE = (430, 1268, 381, 1611, 1095, 1495, 56, 472)


class Options(msgspec.Struct, forbid_unknown_fields=True):
    precision: Literal["auto", "float32", "bfloat16", "int8", "int4"] = "auto"
    context_s: Annotated[float, msgspec.Meta(ge=20, le=WINDOW_FRAMES * FRAME_S)] = 240
    """How much of a call the model attends to, its prompt included. Memory for each call is in proportion."""
    max_jobs: Annotated[int, msgspec.Meta(ge=1)] | None = None

    @property
    def window_frames(self) -> int:
        return round(self.context_s / FRAME_S) // PAGE_TOKENS * PAGE_TOKENS


@dataclass(frozen=True)
class Stack:
    """The dimensions of one transformer."""

    width: int
    layers: int
    heads: int

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def gated_width(self) -> int:
        """The inner width of its gated MLP."""
        return self.width * 11 // 4


@dataclass(frozen=True)
class Sizes:
    """The dimensions of the whole model: both transformers, the vocabularies and the codec."""

    temporal: Stack
    depth: Stack
    text_vocabulary: int
    codebook_size: int
    codec: TransformerShape
    codec_filters: int
    code_width: int
    stored_codebooks: int

    def kv_shape(self, dtype: torch.dtype) -> KVShape:
        return KVShape(self.temporal.layers, self.temporal.heads, self.temporal.head_size, dtype)

    @property
    def silence(self) -> list[int]:
        """The codes of one frame of silence."""
        return [code % self.codebook_size for code in _SILENCE]

    @property
    def sine(self) -> list[int]:
        """The codes of a 440 Hz tone, which stands for the caller throughout a prompt."""
        return [code % self.codebook_size for code in _SINE]


FULL = Sizes(
    temporal=Stack(4096, 32, 32),
    depth=Stack(1024, 6, 16),
    text_vocabulary=32_000,
    codebook_size=2048,
    codec=TransformerShape(width=512, layers=8, heads=8, mlp_width=2048, window=250, max_chunk=2),
    codec_filters=64,
    code_width=256,
    stored_codebooks=32,
)
TINY = Sizes(
    temporal=Stack(32, 2, 4),
    depth=Stack(16, 2, 2),
    text_vocabulary=48,
    codebook_size=64,
    codec=TransformerShape(width=32, layers=2, heads=4, mlp_width=64, window=250, max_chunk=2),
    codec_filters=2,
    code_width=16,
    stored_codebooks=10,
)
