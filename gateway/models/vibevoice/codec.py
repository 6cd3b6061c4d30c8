"""The causal convolutional encoders and decoder, as streams whose whole state is one row of numbers.

Signals are (rows, time, channels) throughout. transformers' modules transpose twice in every block, and with many
streams those copies cost more than the arithmetic.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from gateway.engine.fusion import fused
from gateway.engine.layers import add_and_norm, rms_norm
from gateway.engine.linear import Precision, compact
from gateway.models.codec.convolution import Chain, Convolution, Link, extend


class Codec(Chain):
    """One of VibeVoice's convolutional encoders or its decoder, as streaming layers."""

    def __init__(self, stock: Any, precision: Precision) -> None:
        super().__init__(_layers(stock, precision))


def _layers(stock: Any, precision: Precision) -> Iterator[Link]:
    """A transformers encoder's or decoder's modules, as streaming layers."""
    for stage in chain([stock.stem], stock.conv_layers):
        yield Convolution(stage.convtr.convtr if hasattr(stage, "convtr") else stage.conv.conv, precision)
        yield from (_Block(block, precision) for block in stage.stage)
    yield Convolution(stock.head.conv, precision)


class _Block:
    """ConvNeXt: a depthwise convolution, then an MLP, each scaled and added to the signal."""

    def __init__(self, stock: Any, precision: Precision) -> None:
        mixer = stock.mixer.conv
        self._mixer_norm, self._mlp_norm = (
            (each.weight, each.variance_epsilon) for each in (stock.norm, stock.ffn_norm)
        )
        self._kernel = mixer.weight[:, :, None].contiguous(memory_format=torch.channels_last)
        self._bias = mixer.bias
        self._mixer_scale, self._mlp_scale = stock.gamma, stock.ffn_gamma
        self._up, self._down = (compact(each, precision).forward for each in (stock.ffn.linear1, stock.ffn.linear2))
        self._activation = stock.ffn.activation.forward
        self.tail_shape = (mixer.kernel_size[0] - 1, mixer.in_channels)

    def __call__(self, signal: Tensor, tail: Tensor) -> tuple[Tensor, Tensor]:
        extended, tail = extend(tail, rms_norm(signal, *self._mixer_norm))
        # As an image one pixel high with its channels last, the signal is convolved where it lies.
        image = extended[:, None].permute(0, 3, 1, 2)
        mixed = conv2d(image, self._kernel, self._bias, groups=len(self._kernel))
        signal, normed = _add_scaled_and_norm(
            signal, mixed[:, :, 0].transpose(1, 2), self._mixer_scale, *self._mlp_norm
        )
        return signal.addcmul_(self._down(self._activation(self._up(normed))), self._mlp_scale), tail


@fused
def _add_scaled_and_norm(signal: Tensor, branch: Tensor, scale: Tensor, *norm: Any) -> tuple[Tensor, Tensor]:
    return add_and_norm(signal, branch * scale, *norm)
