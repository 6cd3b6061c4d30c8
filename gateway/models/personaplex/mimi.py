"""Mimi, the audio codec, for many streams at once and in float32.

Row r of a batch continues the stream in `slots[r]` from frame `starts[r]`. Frame 0 ignores what the slot holds, so a
slot needs no clearing between streams. Slot 0 takes the writes of padding rows.
"""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, linear

from gateway.models.codec.convolution import Chain, Convolution, Link
from gateway.models.codec.transformer import StreamingTransformer
from gateway.models.personaplex.config import CODEBOOKS

# The transformers run at twice the frame rate.
_STEPS_PER_FRAME = 2


class Mimi:
    """The Mimi codec's weights, which any number of encoders and decoders share."""

    def __init__(self, weights: Any) -> None:
        self.device: torch.device = weights.downsample.weight.device
        self.encoder, self.decoder = Chain(_links(weights.encoder)), Chain(_links(weights.decoder))
        self.encoder_transformer, self.decoder_transformer = weights.encoder_transformer, weights.decoder_transformer
        self.downsample = Chain([Convolution(weights.downsample, "float32")])
        self.upsample = Chain([Convolution(_dense(weights.upsample), "float32")])
        first, rest = weights.rvq_first, weights.rvq_rest
        books = [*first.layers, *rest.layers][:CODEBOOKS]
        self._entries = torch.stack(
            [each.embedding_sum / each.cluster_usage.clamp_min(1e-5)[:, None] for each in books]
        )
        self._half_squares = self._entries.square().sum(2) / 2
        self._books = torch.arange(CODEBOOKS, device=self.device)
        self._into = torch.cat([first.input_proj.weight, rest.input_proj.weight])[:, :, 0]
        self._out_of = torch.cat([first.output_proj.weight, rest.output_proj.weight], 1)[:, :, 0]

    def quantise(self, latents: Tensor) -> Tensor:
        """Turns latents into codes.

        The first code and the rest describe the same latent. Only among the rest does each refine those before.
        """
        semantic, residual = linear(latents.flatten(0, 1), self._into).chunk(2, 1)
        codes = [self._nearest(0, semantic)]
        for book in range(1, CODEBOOKS):
            codes.append(self._nearest(book, residual))
            residual = residual - self._entries[book][codes[-1]]
        return torch.stack(codes, 1).unflatten(0, latents.shape[:2])

    def look_up(self, codes: Tensor) -> Tensor:
        """Turns codes into latents."""
        entries = self._entries[self._books, codes]
        return linear(torch.cat([entries[:, :, 0], entries[:, :, 1:].sum(2)], 2), self._out_of)

    def _nearest(self, book: int, vectors: Tensor) -> Tensor:
        """The index of the codebook's nearest entry to each vector."""
        return torch.addmm(self._half_squares[book], vectors, self._entries[book].T, alpha=-1).argmin(1)


class Encoder:
    """Mimi's streaming encoder, with a slot of state for each stream."""

    def __init__(self, mimi: Mimi, streams: int, max_frames: int = 1) -> None:
        self._mimi = mimi
        self._convolutions = _Stateful(mimi.encoder, streams, mimi.device)
        self._transformer = _with_rings(mimi.encoder_transformer, streams, max_frames, mimi.device)
        self._downsample = _Stateful(mimi.downsample, streams, mimi.device)

    def __call__(self, samples: Tensor, slots: Tensor, starts: Tensor) -> Tensor:
        """Whole frames of samples (rows, time) to codes (rows, frames, codebooks)."""
        signal = self._convolutions(samples[:, :, None], slots, starts)
        signal = self._transformer(signal, slots, starts * _STEPS_PER_FRAME)
        # This convolution alone is padded with copies of its first input.
        return self._mimi.quantise(self._downsample(signal, slots, starts, signal[:, 0].repeat(1, _STEPS_PER_FRAME)))


class Decoder:
    """Mimi's streaming decoder, with a slot of state for each stream."""

    def __init__(self, mimi: Mimi, streams: int, max_frames: int = 1) -> None:
        self._mimi = mimi
        self._upsample = _Stateful(mimi.upsample, streams, mimi.device)
        self._transformer = _with_rings(mimi.decoder_transformer, streams, max_frames, mimi.device)
        self._convolutions = _Stateful(mimi.decoder, streams, mimi.device)

    def __call__(self, codes: Tensor, slots: Tensor, starts: Tensor) -> Tensor:
        """Codes (rows, frames, codebooks) to samples (rows, time)."""
        signal = self._upsample(self._mimi.look_up(codes), slots, starts)
        signal = self._transformer(signal, slots, starts * _STEPS_PER_FRAME)
        return self._convolutions(signal, slots, starts)[:, :, 0]


class _Stateful:
    """Streaming convolutions with a state for each slot, at a fixed address."""

    def __init__(self, chain: Chain, streams: int, device: torch.device) -> None:
        self._chain = chain
        self._states = torch.zeros(streams + 1, chain.state_size, device=device)

    def __call__(self, signal: Tensor, slots: Tensor, starts: Tensor, fresh: Tensor | None = None) -> Tensor:
        """Continues each slot's stream. One at frame 0 starts from `fresh`, or from zeros."""
        states, begins = self._states[slots], (starts == 0)[:, None]
        states = states.masked_fill_(begins, 0) if fresh is None else torch.where(begins, fresh, states)
        signal, states = self._chain(signal, states)
        self._states.index_copy_(0, slots, states)
        return signal


def _with_rings(
    shared: StreamingTransformer, streams: int, max_frames: int, device: torch.device
) -> StreamingTransformer:
    """A copy of the transformer that shares its weights, and has its own ring buffers of keys and values."""
    transformer = copy(shared)
    transformer.shape = replace(shared.shape, max_chunk=max_frames * _STEPS_PER_FRAME)
    transformer.allocate(streams, device)
    return transformer


def _dense(depthwise: nn.ConvTranspose1d) -> nn.ConvTranspose1d:
    """The same convolution with its zeros written out, which makes it one matrix product like the others."""
    width, (kernel,), (stride,) = depthwise.in_channels, depthwise.kernel_size, depthwise.stride
    dense = nn.ConvTranspose1d(width, width, kernel, stride, bias=False, device="meta")
    dense.weight = nn.Parameter(torch.diag_embed(depthwise.weight[:, 0].T).permute(1, 2, 0), requires_grad=False)
    return dense


def _links(modules: Iterable[Any]) -> Iterator[Link]:
    """The checkpoint's modules as streaming layers."""
    for module in modules:
        if isinstance(module, nn.ELU):
            yield _Activation()
        elif isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
            yield Convolution(module, "float32")
        else:
            yield _Residual(*module.block[1::2])


class _Activation:
    """ELU as a streaming layer with no state."""

    tail_shape = (0, 1)

    def __call__(self, signal: Tensor, tail: Tensor) -> tuple[Tensor, Tensor]:
        return elu(signal), tail


class _Residual:
    """A residual block as a streaming layer."""

    def __init__(self, narrowing: nn.Conv1d, widening: nn.Conv1d) -> None:
        self._narrow = Convolution(narrowing, "float32")
        self._weight, self._bias = widening.weight[:, :, 0], widening.bias
        self.tail_shape = self._narrow.tail_shape

    def __call__(self, signal: Tensor, tail: Tensor) -> tuple[Tensor, Tensor]:
        hidden, tail = self._narrow(elu(signal), tail)
        return linear(elu(hidden), self._weight, self._bias).add_(signal), tail
