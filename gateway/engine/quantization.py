"""Weights in 8 or 4 bits, where a group of adjacent inputs shares a scale and an offset. torchao does the rounding.

They lie as torch's own 4-bit product reads them, so that it and the project's kernels can work on one copy.
"""

import logging
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from gateway.engine.kernels import CheckedKernel, random_like

FEW_ROWS, SOME_ROWS = 16, 64
"""With one row and more than `SOME_ROWS`, these bound the size classes of a product."""
_LEAST_BLOCK_INPUTS, _MOST_BLOCK_INPUTS, _TILE_OUTPUTS = 64, 128, 8
# Bounds the float32 copies that rounding and the plain product make.
_CHUNK_WEIGHTS = 2**24


class Scheme(NamedTuple):
    """How a weight is quantised: the bits of each code, and how many inputs share a scale."""

    bits: int
    group: int

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + 2 * torch.float16.itemsize / self.group


INT8, INT4 = Scheme(8, 128), Scheme(4, 32)

Rules = Mapping[str, Scheme]
"""Which weights to quantise, by regular expressions for their names. The first that matches counts."""


def decoder_rules(precision: str, layers: str) -> Rules:
    """The quantisation schemes for a decoder's layers, whose names match `layers`.

    In "int4", values and the MLP's output keep 8 bits. With 4, SmolLM2-135M's perplexity rises by a quarter.
    """
    if precision not in ("int8", "int4"):
        return {}
    return {
        rf"{layers}\..*(v_proj|down_proj|linear_out|output_linear)\.": INT8,
        rf"{layers}\.": INT4 if precision == "int4" else INT8,
    }


def choose_schemes(network: nn.Module, rules: Rules) -> dict[str, Scheme]:
    """Each weight's quantisation scheme, by name. Only linear layers and experts that fill whole tiles have one."""
    schemes = {}
    for name, weight in network.named_parameters():  # This lists a tied head under the embedding's name.
        scheme = next((scheme for pattern, scheme in rules.items() if re.search(pattern, name)), None)
        path = name.rpartition(".")[0]
        is_matrix = weight.ndim > 1 and (type(network.get_submodule(path)) is nn.Linear or path.endswith(".experts"))
        if scheme and is_matrix and weight.shape[-1] % _LEAST_BLOCK_INPUTS == 0:
            bits = 8 if weight.shape[-2] % _TILE_OUTPUTS else scheme.bits
            schemes[name] = Scheme(bits, math.gcd(scheme.group, weight.shape[-1]))
    return schemes


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix (outputs, inputs), or a stack of them. A weight is `(code - 2 ** (bits - 1)) * scale + offset`.

    In 4 bits, each 8 rows of `codes` are a run of tiles of 8 outputs by `block_inputs`. Within a tile each output has
    its own int32 words, and word (t, j) has the code of input `32 j + 8 q + 2 t + r` at bit `16 r + 4 q`.
    """

    codes: Tensor
    affine: Tensor
    """(groups, outputs, 2): each scale and offset."""
    bits: int

    @classmethod
    def from_codes(cls, codes: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> "QuantizedWeight":
        """Takes a matrix with one byte for each code, which stands for `(code - zero) * scale`."""
        if bits == 4:
            outputs, inputs = codes.shape
            # The axes are: tile of outputs, output, tile of inputs, j, q's two bits, t, r.
            split = codes.reshape(
                -1, _TILE_OUTPUTS, inputs // _block_inputs(inputs), _block_inputs(inputs) // 32, 2, 2, 4, 2
            )
            low, high = split.permute(5, 0, 2, 1, 6, 3, 7, 4)
            codes = (low | high << 4).reshape(outputs, -1)
        offsets = (2 ** (bits - 1) - zeros.float()) * scales
        return cls(codes.contiguous(), torch.stack([scales.T.float(), offsets.T], 2).contiguous(), bits)

    @classmethod
    def join(cls, parts: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """Concatenates matrices along their outputs."""
        codes, affine = zip(*(part.tensors for part in parts), strict=True)
        return cls(torch.cat(codes), torch.cat(affine, 1), parts[0].bits)

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.codes, self.affine

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.bits

    @property
    def group(self) -> int:
        """How many adjacent inputs share a scale."""
        return self.shape[-1] // self.affine.shape[-3]

    @property
    def block_inputs(self) -> int:
        """How many inputs one tile of codes covers."""
        return _block_inputs(self.shape[-1])

    def __getitem__(self, matrix: int) -> "QuantizedWeight":
        return QuantizedWeight(self.codes[matrix], self.affine[matrix], self.bits)

    def for_inputs(self, dtype: torch.dtype | None) -> "QuantizedWeight":
        """The same weight with its scales in the 16-bit type that suits inputs of `dtype`, as torch's product needs."""
        return QuantizedWeight(self.codes, self.affine.to(dtype if dtype == torch.bfloat16 else torch.half), self.bits)

    def parts(self, most_weights: int) -> Iterator["QuantizedWeight"]:
        """Splits the matrix along its outputs, into parts of about `most_weights` weights at most."""
        step = max(1, most_weights // self.shape[1] // _TILE_OUTPUTS) * _TILE_OUTPUTS
        for codes, affine in zip(self.codes.split(step), self.affine.split(step, 1), strict=True):
            yield QuantizedWeight(codes, affine.contiguous(), self.bits)

    def multiply(self, inputs: Tensor) -> Tensor:
        variant = self.shape, self.bits, self.group, inputs.dtype
        return PRODUCT(variant, size_class(len(inputs)), inputs.contiguous(), self)

    def expand(self, dtype: torch.dtype) -> Tensor:
        """The dequantised weights."""
        codes, block = self.codes, self.block_inputs
        if self.bits == 4:
            split = codes.view(-1, self.shape[-1] // block, _TILE_OUTPUTS, 4, block // 32, 2, 2)
            codes = torch.stack([split & 15, split >> 4]).permute(1, 3, 2, 5, 7, 0, 4, 6).reshape(self.shape)
        scales, offsets = self.affine.transpose(-3, -2).split(1, -1)
        groups = codes.float().unflatten(-1, (-1, self.group)).sub_(2 ** (self.bits - 1))
        return groups.mul_(scales).add_(offsets).flatten(-2).to(dtype)


def _block_inputs(inputs: int) -> int:
    return math.gcd(inputs, _MOST_BLOCK_INPUTS)


def quantize(weight: Tensor, scheme: Scheme, dtype: torch.dtype | None = None) -> QuantizedWeight:
    """Rounds a matrix, or a stack of them, to the scheme's bits.

    `dtype` is that of the inputs that it will multiply.
    """
    if weight.ndim == 3:
        codes, affine = zip(*(quantize(each, scheme, dtype).tensors for each in weight), strict=True)
        return QuantizedWeight(torch.stack(codes), torch.stack(affine), scheme.bits)
    torchao, block, limits = _import_torchao(), (1, scheme.group), (0, 2**scheme.bits - 1)
    parts, stored = [], torch.bfloat16 if dtype == torch.bfloat16 else torch.half
    for chunk in weight.split(max(1, _CHUNK_WEIGHTS // weight.shape[1] // _TILE_OUTPUTS) * _TILE_OUTPUTS):
        rows, mapping = chunk.float(), torchao.MappingType.ASYMMETRIC
        scales, zeros = torchao.choose_qparams_affine(rows, mapping, block, torch.uint8, *limits, eps=1e-7)
        scales = scales.to(stored).float()
        codes = torchao.quantize_affine(rows, block, scales, zeros, torch.uint8, *limits)
        scales, zeros = scales.view(len(rows), -1), zeros.view(len(rows), -1)
        parts.append(QuantizedWeight.from_codes(codes, scales, zeros, scheme.bits))
    return QuantizedWeight.join(parts).for_inputs(dtype)


@cache
def _import_torchao() -> Any:
    """Imports torchao, which the command hides from transformers at start-up, without its warnings of unused
    extensions.
    """
    if "torchao" in sys.modules and sys.modules["torchao"] is None:
        del sys.modules["torchao"]
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)
    import torchao.quantization

    return torchao.quantization


def multiply(inputs: Tensor, weight: QuantizedWeight) -> Tensor:
    """The product with quantised weights on the plain path, which dequantises a part of the matrix at a time."""
    return torch.cat([linear(inputs, part.expand(inputs.dtype)) for part in weight.parts(_CHUNK_WEIGHTS)], 1)


def size_class(rows: int) -> str:
    """The class of batch size, each of which has its own best kernel."""
    return (
        "one row"
        if rows == 1
        else "few rows"
        if rows <= FEW_ROWS
        else "some rows"
        if rows <= SOME_ROWS
        else "many rows"
    )


def _examples(inputs: Tensor, weight: QuantizedWeight) -> Iterator[tuple[str, tuple[Tensor, QuantizedWeight]]]:
    """Inputs to check the product's kernels with, one for each size class."""
    for rows in (1, 7, 47, 300):
        yield size_class(rows), (random_like(inputs, rows, inputs.shape[1]), weight)


PRODUCT = CheckedKernel("the quantised product's kernel", "gateway.engine.quantized_kernel", multiply, _examples)


class QuantizedLinear(nn.Module):
    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.out_features, self.in_features = weight.shape

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.weight.multiply(inputs.reshape(-1, self.in_features))
        if self.bias is not None:
            outputs.add_(self.bias)
        return outputs.view(*inputs.shape[:-1], self.out_features)
