"""Turns codes into sound one frame at a time, keeping enough of each stream's past to equal one whole decode."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from gateway.engine.attention import AttentionMetadata
from gateway.engine.backbones import DenseBackbone
from gateway.engine.fusion import fused
from gateway.engine.pages import PAGE_TOKENS, KVPool, KVShape, pages_for
from gateway.models.codec.convolution import Chain, Convolution, Link, extend


class Vocoder:
    """Decodes one frame of codes for each of many streams.

    Slots are 1 to `max_jobs`, and need no clearing. Slot 0 takes the writes of padding rows.
    """

    def __init__(self, stock: Any, max_jobs: int) -> None:
        device, shape = stock.device, KVShape.of(stock.config, stock.dtype)
        self._embedding, self._group_starts = stock.code_embedding, stock.code_offset.flatten()
        self._window: int = stock.config.sliding_window
        self._backbone = _transformer(stock.pre_transformer)
        pages = pages_for(self._window)
        self._pool = KVPool(shape, (max_jobs + 1) * pages * PAGE_TOKENS * shape.token_bytes, device)
        self._pages = torch.arange((max_jobs + 1) * pages, device=device).view(-1, pages)
        links = list(_links(stock))
        self._chain = Chain(links)
        self._tails = torch.zeros(max_jobs + 1, self._chain.state_size, dtype=stock.dtype, device=device)
        self.lag_samples = [link.lag for link in links if isinstance(link, _Late)][-1]
        """How much of a stream's first frame is not sound."""

    def __call__(self, codes: Tensor, slots: Tensor, frames: Tensor) -> Tensor:
        """Row r of `codes` is frame number `frames[r]` of its slot. Returns (rows, samples). Can be captured."""
        # Keys are stored rotated, so their order does not matter, and a slot's pages can be a ring.
        table = self._pages[slots]
        slot_mapping = table[:, 0] * PAGE_TOKENS + frames % self._window
        metadata = AttentionMetadata.one_token_each(self._pool, slot_mapping, table, frames.clamp_max(self._window - 1))
        hidden = self._backbone(self._embedding(codes + self._group_starts).mean(1), frames, metadata)
        return self._chain.advance(hidden[:, None], self._tails, slots, frames).flatten(1).float()


def _transformer(stock: Any) -> DenseBackbone:
    """The vocoder's transformer as a backbone.

    With each branch's scale folded into its last matrix, the layers are Llama's.
    """
    for layer in stock.layers:
        layer.self_attn.o_proj.weight.mul_(layer.self_attn_layer_scale.scale[:, None])
        layer.mlp.down_proj.weight.mul_(layer.mlp_layer_scale.scale[:, None])
        del layer.self_attn.q_norm, layer.self_attn.k_norm
    # The ring keeps the sliding window, so the backbone must not apply it too.
    stock.config = SimpleNamespace(rope_parameters=stock.config.rope_parameters, num_hidden_layers=len(stock.layers))
    return DenseBackbone(stock, "float32")


def _links(stock: Any) -> Iterator[Link]:
    """The vocoder's convolutional part, as streaming layers."""
    for widen, block in stock.upsample:
        yield from (_streaming(widen), _ConvNeXt(block))
    first, *stages, last_snake, last = stock.decoder
    yield _streaming(first)
    lag = 0
    for stage in stages:
        snake, widen, *units = stage.block
        lag = (lag + 1) * widen.conv.stride[0]
        yield from (_Snake(snake), _streaming(widen), _Late(lag))
        for unit in units:
            yield from (_Residual(unit), _Late(lag))
    yield from (_Snake(last_snake), _streaming(last))


def _streaming(stock: Any) -> Convolution:
    """A transformers causal convolution as a streaming layer."""
    return Convolution(stock.conv, "float32")


class _Late:
    """Zeroes the first `lag` steps of a stream.

    Each stage drops its first outputs, so its signal starts `lag` steps late. What comes before must be zeros.
    """

    tail_shape: tuple[int, int] = (1, 1)

    def __init__(self, lag: int) -> None:
        self.lag = lag

    def __call__(self, signal: Tensor, tail: Tensor) -> tuple[Tensor, Tensor]:
        signal[:, : self.lag].mul_(tail)  # The tail is 0 in a stream's first frame, and 1 after it.
        return signal, torch.ones_like(tail)


class _Snake:
    """The Snake activation as a streaming layer with no state."""

    tail_shape: tuple[int, int] = (0, 1)

    def __init__(self, stock: Any) -> None:
        self._frequency, self._gain = stock.alpha.exp(), 1 / (stock.beta.exp() + stock.no_div_by_zero)

    def __call__(self, signal: Tensor, tail: Tensor) -> tuple[Tensor, Tensor]:
        return _snake(signal, self._frequency, self._gain), tail


@fused
def _snake(signal: Tensor, frequency: Tensor, gain: Tensor) -> Tensor:
    return signal.addcmul((signal * frequency).sin_().square_(), gain)


class _Residual:
    """A residual unit as a streaming layer."""

    def __init__(self, stock: Any) -> None:
        self._links: list[Link] = [_Snake(stock.act1), _streaming(stock.conv1), _Snake(stock.act2)]
        self._mix = stock.conv2.conv.weight[..., 0], stock.conv2.conv.bias
        self.tail_shape = self._links[1].tail_shape

    def __call__(self, signal: Tensor, tail: Tensor) -> tuple[Tensor, Tensor]:
        branch = signal
        for link in self._links:  # Only the convolution has a tail; the others pass it on.
            branch, tail = link(branch, tail)
        return signal.add_(linear(branch, *self._mix)), tail


class _ConvNeXt:
    """A ConvNeXt block as a streaming layer."""

    def __init__(self, stock: Any) -> None:
        self._stock, depthwise = stock, stock.dwconv.conv
        self._kernel, self._bias = depthwise.weight[:, 0], depthwise.bias
        self.tail_shape = (depthwise.kernel_size[0] - 1, depthwise.in_channels)

    def __call__(self, signal: Tensor, tail: Tensor) -> tuple[Tensor, Tensor]:
        stock, (extended, tail) = self._stock, extend(tail, signal)
        mixed = (extended.unfold(1, self._kernel.shape[1], 1) * self._kernel).sum(3) + self._bias
        return signal.addcmul_(stock.pwconv2(stock.act(stock.pwconv1(stock.norm(mixed)))), stock.gamma), tail
