"""The causal, windowed transformer inside Mimi and the MOSS codec, for many streams at once.

A stream's only state is a ring of keys and values in each layer. The caller says where each row has got to, and that
alone decides what is visible, so a slot needs no clearing between streams.
"""

import re
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

# CUDA's fused attention copies a mask whose length is not a multiple of this.
_RING_ALIGNMENT = 16


@dataclass(frozen=True)
class TransformerShape:
    width: int
    layers: int
    heads: int
    mlp_width: int
    window: int
    """How many positions a query sees, its own included."""
    max_chunk: int
    """The most positions that one call adds to a stream."""
    rope_base: float = 10_000.0

    @property
    def ring_length(self) -> int:
        """How many positions a layer's ring buffer holds.

        A chunk is written before it is read, and must not evict what its first position still sees.
        """
        return -(-(self.window - 1 + self.max_chunk) // _RING_ALIGNMENT) * _RING_ALIGNMENT

    @property
    def slot_bytes(self) -> int:
        return self.layers * self.ring_length * 2 * self.width * torch.float32.itemsize


def own_key(published: str) -> str:
    """The name here of a checkpoint's weight. Releases spell the attention's two matrices in different ways."""
    return re.sub(r"self_attn\.(in|out)_proj(s\.0\.|\.|_)weight$", r"\1_proj.weight", published)


@dataclass(frozen=True)
class _Chunk:
    """What every layer needs to know about one call's rows."""

    slots: Tensor
    ring_indexes: Tensor
    rotations: Tensor
    mask: Tensor


class StreamingTransformer(nn.Module):
    """A causal transformer with a sliding window, which keeps each stream's keys and values in ring buffers.

    Computes in float32. Load its weights and move it to its device, then call `allocate`.
    """

    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.shape = shape
        self.layers = nn.ModuleList(_Layer(shape) for _ in range(shape.layers))

    def allocate(self, streams: int, device: torch.device) -> None:
        """Makes slots 1 to `streams`. Slot 0 takes the writes of padding rows."""
        shape, size = self.shape, self.shape.width // self.shape.heads
        # Masked slots must be finite, hence zeros.
        self._rings = torch.zeros(shape.layers, streams + 1, shape.ring_length, 2, shape.heads, size, device=device)
        self._frequencies = shape.rope_base ** -(torch.arange(0, size, 2, device=device) / size)

    def forward(self, inputs: Tensor, slots: Tensor, starts: Tensor) -> Tensor:
        """Row r of `inputs` (rows, positions, width) continues the stream in `slots[r]` from position `starts[r]`.

        A row may end in finite filler, which the next call overwrites by starting there. Can be captured.
        """
        if inputs.shape[1] > self.shape.max_chunk:
            raise ValueError(f"The rings have room for chunks of {self.shape.max_chunk}, not {inputs.shape[1]}.")
        chunk = self._locate(slots, starts[:, None] + torch.arange(inputs.shape[1], device=inputs.device))
        hidden = inputs.clone(memory_format=torch.contiguous_format)
        for layer, ring in zip(self.layers, self._rings, strict=True):
            layer(hidden, ring, chunk)
        return hidden

    def _locate(self, slots: Tensor, positions: Tensor) -> _Chunk:
        """Where a chunk's positions go in the rings, with their rotations and their attention mask."""
        length, newest = self.shape.ring_length, positions[:, -1:]
        held = (newest - (newest - torch.arange(length, device=slots.device)) % length)[:, None]
        ages = positions[:, :, None] - held
        visible = (held >= 0) & (ages >= 0) & (ages < self.shape.window)
        angles = positions[:, :, None, None, None] * self._frequencies
        return _Chunk(
            slots=slots,
            ring_indexes=(slots[:, None] * length + positions % length).flatten(),
            rotations=torch.complex(angles.cos(), angles.sin()),
            mask=torch.zeros_like(visible, dtype=torch.float32).masked_fill_(~visible, -torch.inf)[:, None],
        )


class _Scale(nn.Module):
    """A learnt scale for each channel (LayerScale)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))


class _Layer(nn.Module):
    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(shape.width)
        self.in_proj = nn.Linear(shape.width, 3 * shape.width, bias=False)
        self.out_proj = nn.Linear(shape.width, shape.width, bias=False)
        self.layer_scale_1 = _Scale(shape.width)
        self.norm2 = nn.LayerNorm(shape.width)
        self.linear1 = nn.Linear(shape.width, shape.mlp_width, bias=False)
        self.linear2 = nn.Linear(shape.mlp_width, shape.width, bias=False)
        self.layer_scale_2 = _Scale(shape.width)

    def forward(self, hidden: Tensor, ring: Tensor, chunk: _Chunk) -> None:
        """Adds to `hidden` in place. `ring` is (slots, ring length, keys then values, heads, head size)."""
        qkv = self.in_proj(self.norm1(hidden)).unflatten(2, (3, *ring.shape[3:]))
        # Adjacent pairs rotate together, as complex numbers do.
        torch.view_as_complex(qkv[:, :, :2].unflatten(4, (-1, 2))).mul_(chunk.rotations)
        ring.flatten(0, 1).index_copy_(0, chunk.ring_indexes, qkv[:, :, 1:].flatten(0, 1))
        keys, values = ring.index_select(0, chunk.slots).permute(2, 0, 3, 1, 4).unbind()
        mixed = scaled_dot_product_attention(qkv[:, :, 0].transpose(1, 2), keys, values, chunk.mask)
        hidden.addcmul_(self.out_proj(mixed.transpose(1, 2).flatten(2)), self.layer_scale_1.scale)
        hidden.addcmul_(self.linear2(gelu(self.linear1(self.norm2(hidden)))), self.layer_scale_2.scale)
