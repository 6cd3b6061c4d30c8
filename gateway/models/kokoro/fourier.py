"""Long convolutions by the overlap-save method, which halves their time on a CPU.

Each tile is transformed, multiplied by the transformed kernel, and transformed back, all as real matrix products.
A complex product takes three of them.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

# By the kernel's length. Longer tiles need fewer products, but more memory and costlier transforms.
_TILES = {7: 16, 11: 24}


def speed_up_convolutions(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.Conv2d) and child.in_channels == child.out_channels and child.kernel_size[1] in _TILES:
            setattr(module, name, FourierConv(child))
        else:
            speed_up_convolutions(child)


class FourierConv(nn.Module):
    """Equals a convolution over time that keeps its input's length."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        assert conv.bias is not None
        self._kernel, self._dilation = conv.kernel_size[1], conv.dilation[1]
        self._tile = tile = _TILES[self._kernel]
        self._hop = tile - self._kernel + 1
        angles = torch.outer(torch.arange(tile // 2 + 1), torch.arange(tile)).double() * (2 * math.pi / tile)
        cos, sin = angles.cos(), angles.sin()

        def stacked(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
            """The first and last frequencies are real, and so take one product."""
            return torch.cat([first, second[1:-1], third[1:-1]]).float()

        shares = functional.pad(torch.full((tile // 2 - 1, 1), 2 / tile), (0, 0, 1, 1), value=1 / tile)
        self._forward = stacked(cos - sin, cos, -sin)
        self._inverse = stacked(shares * (cos - sin), -shares * sin, -shares * cos).T[: self._hop].contiguous()
        taps = stacked(cos, sin - cos, cos + sin)[:, : self._kernel]
        self._weights = torch.einsum("pk,oik->pio", taps, conv.weight[:, :, 0]).contiguous()
        self._bias = conv.bias.detach()

    def forward(self, signal: Tensor) -> Tensor:
        rows, channels, _, length = signal.shape
        tiles, before = math.ceil(length / (self._hop * self._dilation)), self._kernel // 2 * self._dilation
        after = tiles * self._hop * self._dilation - length + before
        # Steps that are a dilation apart make a signal of their own.
        padded = functional.pad(signal[:, :, 0].mT, (0, 0, before, after)).view(rows, -1, self._dilation * channels)
        tiled = padded.unfold(1, self._tile, self._hop).permute(3, 0, 1, 2).reshape(self._tile, -1)
        products = (self._forward @ tiled).view(len(self._weights), -1, channels) @ self._weights
        steps = (self._inverse @ products.flatten(1)).view(self._hop, rows, tiles, self._dilation, channels)
        output = signal.new_empty(rows, tiles, self._hop, self._dilation, channels)
        torch.add(steps.permute(1, 2, 0, 3, 4), self._bias, out=output)
        return output.view(rows, 1, -1, channels)[:, :, :length].permute(0, 3, 1, 2)
