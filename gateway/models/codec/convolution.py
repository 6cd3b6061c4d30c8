"""Causal convolutions over streams. Signals are (rows, time, channels), and a layer's state is its input's tail."""

from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor, nn

from gateway.engine.linear import Precision, compact


class Link(Protocol):
    """A streaming layer: from a signal and the tail of its earlier input, to its output and the next tail."""

    tail_shape: tuple[int, int]

    def __call__(self, signal: Tensor, tail: Tensor) -> tuple[Tensor, Tensor]: ...


class Chain:
    """Streaming layers, run one after another.

    A stream's state is the tails of its convolutions' inputs, end to end. Zeros are a fresh start.
    """

    def __init__(self, layers: Iterable[Link]) -> None:
        self._layers = list(layers)
        self._tail_sizes = [steps * channels for steps, channels in (layer.tail_shape for layer in self._layers)]
        self.state_size = sum(self._tail_sizes)

    def __call__(self, signal: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Takes whole frames. Returns the output and the next state."""
        tails = []
        for layer, tail in zip(self._layers, state.split_with_sizes(self._tail_sizes, 1), strict=True):
            signal, tail = layer(signal, tail.unflatten(1, layer.tail_shape))
            tails.append(tail.flatten(1))
        return signal, torch.cat(tails, 1)

    def advance(self, signal: Tensor, states: Tensor, slots: Tensor, frames: Tensor) -> Tensor:
        """Continues the streams whose states are `states[slots]`. Those at frame 0 start afresh."""
        signal, state = self(signal, states[slots].masked_fill_((frames == 0)[:, None], 0))
        states.index_copy_(0, slots, state)
        return signal


def extend(tail: Tensor, signal: Tensor) -> tuple[Tensor, Tensor]:
    """Puts the tail of earlier input before the signal. Also returns the next tail."""
    extended = torch.cat([tail, signal], 1)
    return extended, extended[:, signal.shape[1] :]


class Convolution:
    """A plain, strided, dilated or transposed convolution, as one matrix product over windows of its input."""

    def __init__(self, stock: nn.Conv1d | nn.ConvTranspose1d, precision: Precision) -> None:
        (kernel,), (stride,), (self._dilation,) = stock.kernel_size, stock.stride, stock.dilation
        bias = stock.weight.new_zeros(stock.out_channels) if stock.bias is None else stock.bias
        if isinstance(stock, nn.ConvTranspose1d):
            # Each input step makes `stride` output steps, from itself and from the steps just before it.
            self._window, self._stride = kernel // stride, 1
            weight = stock.weight.unflatten(2, (-1, stride)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
            bias = bias.repeat(stride)
        else:
            self._window, self._stride = (kernel - 1) * self._dilation + 1, stride
            weight = stock.weight.transpose(1, 2)
        linear = nn.Linear(1, 1, device="meta")
        linear.weight, linear.bias = nn.Parameter(weight.flatten(1).contiguous(), False), nn.Parameter(bias, False)
        self._product = compact(linear, precision).forward
        self._channels = stock.out_channels
        self.tail_shape = (self._window - self._stride, stock.in_channels)

    def __call__(self, signal: Tensor, tail: Tensor) -> tuple[Tensor, Tensor]:
        extended, tail = extend(tail, signal)
        taps = extended.unfold(1, self._window, self._stride)[..., :: self._dilation]
        windows = taps.transpose(2, 3).flatten(2).contiguous()
        return self._product(windows).view(len(signal), -1, self._channels), tail
