"""Prints the Triton kernels' largest error against the plain paths. A program, as Triton picks its mode on import."""

import sys

import torch

from gateway.engine import experts, experts_kernel, quantized_kernel
from gateway.engine.attention import AttentionGroup
from gateway.engine.paged_kernel import attend_one_token
from gateway.engine.pages import PAGE_TOKENS
from gateway.engine.quantization import Scheme, multiply, quantize

# Query heads, key heads, head size, and each row's past. Past 1,024, a split of the keys has several blocks.
CASES = [(6, 2, 24, [0, 64]), (4, 1, 64, [1100])]

torch.manual_seed(0)
errors = []
for heads, kv_heads, size, pasts in CASES:
    width = max(pasts) // PAGE_TOKENS + 2
    table, past = torch.randperm(len(pasts) * width).view(-1, width), torch.tensor(pasts)
    layer = torch.randn(table.numel() * PAGE_TOKENS, 2 * kv_heads, size)
    queries = torch.randn(len(pasts), heads + 2 * kv_heads, size)
    expected = AttentionGroup(slice(None), table, past, 1, layer.dtype).attend(queries[:, :heads], layer, 0.2)
    queries, layer, table, past = (each.to(sys.argv[1]) for each in (queries, layer, table, past))
    errors.append((attend_one_token(queries[:, :heads], layer, table, past, 0.2).cpu() - expected).abs().max())
# Tokens, width and inner width. Expert 0 is never chosen, and many tokens take several blocks of the larger size.
for tokens, width, inner in [(1, 72, 40), (150, 32, 16)]:
    ranked, order = (1 + torch.rand(tokens, 3).argsort()[:, :2]).flatten().sort()
    ends = torch.searchsorted(ranked, torch.arange(4), right=True, out_int32=True)
    weights = torch.randn(4, 2 * inner, width) / width**0.5, torch.randn(4, width, inner) / inner**0.5
    given = [torch.randn(tokens, width), *weights, order, ends, torch.rand(2 * tokens)]
    actual = experts_kernel.apply_experts(*(each.to(sys.argv[1]) for each in given)).cpu()
    errors.append((actual - experts.apply_experts(*given)).abs().max())
# The same with quantised weights, and the product of one matrix, for few rows and for many.
for scheme, rows in [(Scheme(4, 32), 3), (Scheme(4, 128), 70), (Scheme(8, 64), 1)]:
    ranked, order = (1 + torch.rand(rows, 3).argsort()[:, :2]).flatten().sort()
    ends = torch.searchsorted(ranked, torch.arange(4), right=True, out_int32=True)
    gate_up, down, hidden, order, ends, shares = (
        each.to(sys.argv[1])
        for each in (
            torch.randn(4, 256, 128) / 11,
            torch.randn(4, 128, 128) / 11,
            torch.randn(rows, 128),
            order,
            ends,
            torch.rand(2 * rows),
        )
    )
    given = hidden, quantize(gate_up, scheme), quantize(down, scheme), order, ends, shares
    errors.append((experts_kernel.apply_experts(*given) - experts.apply_experts(*given)).abs().max().cpu())
    matrix = quantize(gate_up[0, :150], scheme)
    errors.append((quantized_kernel.multiply(hidden, matrix) - multiply(hidden, matrix)).abs().max().cpu())
print(torch.stack(errors).max().item())
