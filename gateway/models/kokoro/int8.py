"""Kokoro's layers in the form in which a CPU runs them fastest: with int8 weights, on kernels that numba compiles."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn
from torch.nn.functional import pad

from gateway.engine.int8.compiling import kernel
from gateway.engine.int8.convolution import Int8Conv1d, Int8Upsampling, TiledProducts
from gateway.engine.linear import compact_linears
from gateway.models.kokoro.planner import Planner
from gateway.models.kokoro.vocoder import ResidualBlock, SnakeAdaIN, Vocoder

# By the kernel's length. Longer tiles need fewer products, but more weights and costlier transforms.
_TILES = {3: 8, 7: 16, 11: 24}
# sin(pi x) / x between -0.5 and 0.5 by its Taylor series in x squared, highest power first.
_SINE = tuple(np.float32((-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1)) for n in range(4, -1, -1))


def convert(planner: Planner, vocoder: Vocoder) -> None:
    """Converts the layers to int8, in place.

    Those that predict pitch and energy stay as they are, since the ear is quick to hear an error.
    """
    compact_linears(planner.bert, "int8")
    for part in (planner.text_encoder, planner.encode, planner.decode):
        for name, layer in list(part.named_modules()):
            if type(layer) is nn.Conv1d:
                part.set_submodule(name, Int8Conv1d(layer))
    vocoder.ups = _each_as(Int8Upsampling, vocoder.ups)
    for block in vocoder.modules():
        if isinstance(block, ResidualBlock):
            block.convs1, block.convs2 = _each_as(FourierConv, block.convs1), _each_as(FourierConv, block.convs2)


def _each_as(kind: Callable[[Any], nn.Module], layers: nn.ModuleList) -> nn.ModuleList:
    """The layers, each converted by `kind`."""
    return nn.ModuleList(map(kind, layers))


class FourierConv(nn.Module):
    """An activation and a convolution, by the overlap-save method, which needs a third of the multiplications.

    The transforms are real matrix products, and a complex product takes three real ones.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        assert conv.bias is not None
        self._kernel, self._dilation = conv.kernel_size[1], conv.dilation[1]
        tile = _TILES[self._kernel]
        self._hop = tile - self._kernel + 1
        angles = torch.outer(torch.arange(tile // 2 + 1), torch.arange(tile)).double() * (2 * math.pi / tile)
        cos, sin = angles.cos(), angles.sin()

        def stacked(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
            """The first and last frequencies are real, and so take one product."""
            return torch.cat([first, second[1:-1], third[1:-1]]).float()

        shares = pad(torch.full((tile // 2 - 1, 1), 2 / tile), (0, 0, 1, 1), value=1 / tile)
        inverse = stacked(shares * (cos - sin), -shares * sin, -shares * cos).T[: self._hop].contiguous()
        taps = stacked(cos, sin - cos, cos + sin)[:, : self._kernel]
        weights = torch.einsum("pk,oik->poi", taps, conv.weight[:, :, 0])
        self._products = TiledProducts(stacked(cos - sin, cos, -sin), weights, inverse, conv.bias.detach())

    def forward(self, signal: Tensor, activation: SnakeAdaIN, affine: Tensor) -> Tensor:
        length, before = signal.shape[3], self._kernel // 2 * self._dilation
        tiles, alpha = math.ceil(length / (self._hop * self._dilation)), activation.alpha.detach().flatten().numpy()
        rows = []
        for steps, own in zip(signal[:, :, 0].mT.contiguous().numpy(), affine.flatten(1).numpy(), strict=True):
            padded = _snake(steps, own, alpha, before, tiles * self._hop * self._dilation + 2 * before)
            rows.append(torch.from_numpy(self._products.apply_to(padded, tiles, self._dilation)[:length]))
        return (rows[0][None] if len(rows) == 1 else torch.stack(rows))[:, None].permute(0, 3, 1, 2)


@kernel(parallel=True)
def _snake(steps: np.ndarray, affine: np.ndarray, alpha: np.ndarray, before: int, length: int) -> np.ndarray:
    """What `SnakeAdaIN` makes of `steps`, among zeros that pad it to `length`."""
    channels = len(alpha)
    padded = np.empty((length, channels), np.float32)
    scale, shift = affine[:channels], affine[channels:]
    for index in prange(length):
        step = np.intp(index) - before
        for channel in range(channels if step < 0 or step >= len(steps) else 0):
            padded[index, channel] = 0
        for channel in range(channels if 0 <= step < len(steps) else 0):
            value = steps[np.uintp(step), channel] * scale[channel] + shift[channel]
            turns = value * alpha[channel] * np.float32(1 / np.pi)
            turns -= np.rint(turns)
            ratio = np.float32(0)
            for coefficient in _SINE:
                ratio = ratio * turns * turns + coefficient
            padded[index, channel] = value + (ratio * turns) * (ratio * turns) / alpha[channel]
    return padded
