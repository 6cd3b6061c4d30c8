"""Mixture-of-experts layers whose shapes do not depend on the routing, so that they can be captured."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, linear, silu

from gateway.engine.fusion import is_capturing
from gateway.engine.kernels import CheckedKernel, random_like
from gateway.engine.quantization import QuantizedWeight, multiply
from gateway.errors import SetupError

Weights = Tensor | QuantizedWeight
"""(experts, outputs, inputs)."""
FEW_PAIRS = 16
"""While experts have no more pairs than this on average, the kernel takes its smaller tile."""


class Experts:
    """The routed part of a Qwen3 sparse block, on the block's own weights."""

    def __init__(self, stock: Any) -> None:
        if not stock.gate.norm_topk_prob:
            raise SetupError(
                "The model does not normalise its experts' shares (norm_topk_prob), which is not supported."
            )
        self._router, self._per_token = stock.gate.weight, stock.gate.top_k
        self._gate_up, self._down = stock.experts.gate_up_proj, stock.experts.down_proj
        quantized = [(each.bits, each.group) for each in (self._gate_up, self._down) if not isinstance(each, Tensor)]
        self._variant = self._down.shape, self._router.dtype, *quantized
        self._numbers = torch.arange(len(self._router), device=self._router.device)

    def __call__(self, hidden: Tensor) -> Tensor:
        scores, chosen = linear(hidden, self._router).topk(self._per_token, sorted=False)
        shares = scores.softmax(1, dtype=torch.float32).flatten()
        ranked, order = chosen.flatten().sort()
        ends = torch.searchsorted(ranked, self._numbers, right=True, out_int32=True)
        outputs = EXPERTS(self._variant, "any", hidden, self._gate_up, self._down, order, ends, shares)
        if is_capturing() and not EXPERTS.is_usable:
            raise RuntimeError("it needs the experts' kernel, since their plain path waits for the host")
        return outputs.unflatten(0, (-1, self._per_token)).sum(1)


def apply_experts(
    hidden: Tensor, gate_up: Weights, down: Weights, order: Tensor, ends: Tensor, shares: Tensor
) -> Tensor:
    """The plain path of the experts' MLPs.

    One row for each pair of a token and an expert that it chose, scaled by the pair's share.

    Each token's pairs are adjacent. `order` lists the pairs expert by expert, and expert e's part ends at `ends[e]`.
    """
    inputs = hidden[order // (len(order) // len(hidden))]
    gate, up = _by_expert(inputs, gate_up, ends).chunk(2, 1)
    outputs = _by_expert(silu(gate).mul_(up), down, ends)
    return torch.empty_like(outputs).index_copy_(0, order, outputs).mul_(shares[:, None])


def _by_expert(inputs: Tensor, weights: Weights, ends: Tensor) -> Tensor:
    """Multiplies each expert's run of `inputs`, which ends at `ends[expert]`, by that expert's weights."""
    if isinstance(weights, Tensor):
        return grouped_mm(inputs, weights.mT, offs=ends)
    parts = enumerate(pairwise([0, *ends.tolist()]))
    return torch.cat([multiply(inputs[start:end], weights[expert]) for expert, (start, end) in parts if start < end])


def _examples(
    hidden: Tensor, gate_up: Weights, down: Weights, order: Tensor, ends: Tensor, _: Tensor
) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Inputs to check the kernel with: a few tokens, and so many that it takes its larger tile."""
    per_token = len(order) // len(hidden)
    for tokens in (3, FEW_PAIRS * len(ends) // per_token + 1):
        pairs = tokens * per_token
        ranked, order = (torch.arange(pairs, device=ends.device) * 37 % len(ends)).sort()
        ends = torch.searchsorted(ranked, torch.arange(len(ends), device=ends.device), right=True, out_int32=True)
        yield "any", (random_like(hidden, tokens, hidden.shape[1]), gate_up, down, order, ends, (1 + order) / pairs)


EXPERTS = CheckedKernel("the experts' kernel", "gateway.engine.experts_kernel", apply_experts, _examples)
