"""Weights in 8 or 4 bits. Each is `(code - zero) * scale`, where a group of adjacent inputs shares a zero and a scale.

torchao does the rounding. The product is a kernel of the project's, since torchao's int8 product needs `torch.compile`
to be fast, and neither of its products serves a layer of experts.
"""

import logging
import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from gateway.engine.kernels import CheckedKernel, random_like

BLOCK_INPUTS = 32
"""In 4 bits, this many bytes hold two such blocks of inputs: the first in their low halves, the second in the high."""
# Bounds the float32 copies that rounding and the plain product make.
_CHUNK_WEIGHTS = 2**24


class Scheme(NamedTuple):
    bits: int
    group: int

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + 2 * torch.float16.itemsize / self.group


INT8, INT4 = Scheme(8, 128), Scheme(4, 32)

Rules = Mapping[str, Scheme]
"""Which weights to quantise, by regular expressions for their names. The first that matches counts."""


def decoder_rules(precision: str, layers: str) -> Rules:
    """For the layers whose names match `layers`.

    In "int4", values and the MLP's output keep 8 bits. With 4, SmolLM2-135M's perplexity rises by a quarter.
    """
    if precision not in ("int8", "int4"):
        return {}
    return {
        rf"{layers}\..*(v_proj|down_proj|linear_out)\.": INT8,
        rf"{layers}\.": INT4 if precision == "int4" else INT8,
    }


def choose_schemes(network: nn.Module, rules: Rules) -> dict[str, Scheme]:
    """By a weight's name. Only linear layers and experts qualify, and only if their inputs fill whole bytes' blocks."""
    schemes = {}
    for name, weight in network.named_parameters():  # This lists a tied head under the embedding's name.
        scheme = next((scheme for pattern, scheme in rules.items() if re.search(pattern, name)), None)
        path = name.rpartition(".")[0]
        is_matrix = weight.ndim > 1 and (type(network.get_submodule(path)) is nn.Linear or path.endswith(".experts"))
        if scheme and is_matrix and weight.shape[-1] % (2 * BLOCK_INPUTS) == 0:
            schemes[name] = Scheme(scheme.bits, math.gcd(scheme.group, weight.shape[-1]))
    return schemes


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix (outputs, inputs), or a stack of them."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor
    bits: int

    @classmethod
    def from_codes(cls, codes: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> "QuantizedWeight":
        """Takes one byte for each code."""
        if bits == 4:
            low, high = codes.unflatten(-1, (-1, 2, BLOCK_INPUTS)).unbind(-2)
            codes = (low | high << 4).flatten(-2)
        return cls(codes.contiguous(), scales.half().contiguous(), zeros.half().contiguous(), bits)

    @classmethod
    def join(cls, parts: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        codes, scales, zeros = map(torch.cat, zip(*(part.tensors for part in parts), strict=True))
        return cls(codes, scales, zeros, parts[0].bits)

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.codes, self.scales, self.zeros

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.bits

    @property
    def group(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    def __getitem__(self, index: int | slice) -> "QuantizedWeight":
        return QuantizedWeight(self.codes[index], self.scales[index], self.zeros[index], self.bits)

    def multiply(self, inputs: Tensor) -> Tensor:
        return PRODUCT((self.shape, self.bits, self.group, inputs.dtype), inputs.contiguous(), self)

    def expand(self, dtype: torch.dtype) -> Tensor:
        codes = self.codes
        if self.bits == 4:
            blocks = codes.unflatten(-1, (-1, BLOCK_INPUTS))
            codes = torch.stack([blocks & 15, blocks >> 4], -2).flatten(-3)
        groups = codes.float().unflatten(-1, (-1, self.group))
        return groups.sub_(self.zeros[..., None]).mul_(self.scales[..., None]).flatten(-2).to(dtype)


def quantize(weight: Tensor, scheme: Scheme) -> QuantizedWeight:
    torchao, block, limits = _import_torchao(), (1, scheme.group), (0, 2**scheme.bits - 1)
    parts = []
    for chunk in weight.flatten(0, -2).split(max(1, _CHUNK_WEIGHTS // weight.shape[-1])):
        rows, mapping = chunk.float(), torchao.MappingType.ASYMMETRIC
        scales, zeros = torchao.choose_qparams_affine(rows, mapping, block, torch.uint8, *limits, eps=1e-7)
        codes = torchao.quantize_affine(rows, block, scales.half().float(), zeros, torch.uint8, *limits)
        scales, zeros = scales.view(len(rows), -1), zeros.view(len(rows), -1)
        parts.append(QuantizedWeight.from_codes(codes, scales, zeros, scheme.bits))
    codes, scales, zeros = (each.view(*weight.shape[:-1], -1) for each in QuantizedWeight.join(parts).tensors)
    return QuantizedWeight(codes, scales, zeros, scheme.bits)


@cache
def _import_torchao() -> Any:
    """The command hides it from transformers at start-up. Its warnings are of extensions that are not used here."""
    if "torchao" in sys.modules and sys.modules["torchao"] is None:
        del sys.modules["torchao"]
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)
    import torchao.quantization

    return torchao.quantization


def multiply(inputs: Tensor, weight: QuantizedWeight) -> Tensor:
    """The plain path, which expands a part of the matrix at a time."""
    step = max(1, _CHUNK_WEIGHTS // weight.shape[1])
    starts = range(0, weight.shape[0], step)
    return torch.cat([linear(inputs, weight[start : start + step].expand(inputs.dtype)) for start in starts], 1)


def _example(inputs: Tensor, weight: QuantizedWeight) -> tuple[Tensor, QuantizedWeight]:
    return random_like(inputs, 3, inputs.shape[1]), weight


PRODUCT = CheckedKernel("the quantised product's kernel", "gateway.engine.quantized_kernel", multiply, _example)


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
