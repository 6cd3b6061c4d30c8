"""Runs every Triton kernel beside its plain path. A program, as Triton picks its mode on import.

python -m tests.engine.kernel_check DEVICE TYPE    # prints the largest error, as a share of the largest value
"""

import sys

import torch

from gateway.engine import attention, experts, experts_kernel, paged_kernel, quantization, quantized_kernel
from gateway.engine.pages import PAGE_TOKENS
from gateway.engine.quantization import Scheme, quantize


def attention_call(like, heads, kv_heads, size, pasts, count):
    width = (max(pasts) + count) // PAGE_TOKENS + 1
    table = torch.randperm(len(pasts) * width).view(-1, width).to(like.device)
    layer = torch.randn(table.numel() * PAGE_TOKENS, 2 * kv_heads, size).to(like)
    queries = torch.randn(len(pasts) * count, heads + 2 * kv_heads, size).to(like)[:, :heads]
    given = queries, layer, table, torch.tensor(pasts, device=like.device), 0.2
    return paged_kernel.attend_to_pages, attention.attend_to_pages, given


def experts_call(like, tokens, width, inner, scheme=None):
    """Expert 0 is never chosen."""
    ranked, order = (1 + torch.rand(tokens, 3).argsort()[:, :2]).flatten().sort()
    ends = torch.searchsorted(ranked, torch.arange(4), right=True, out_int32=True)
    weights = [(torch.randn(4, *shape) / shape[1] ** 0.5).to(like) for shape in [(2 * inner, width), (width, inner)]]
    weights = [quantize(each, scheme) if scheme else each for each in weights]
    routing = (each.to(like.device) for each in (order, ends, torch.rand(2 * tokens)))
    return (
        experts_kernel.apply_experts,
        experts.apply_experts,
        (torch.randn(tokens, width).to(like), *weights, *routing),
    )


def product_call(like, rows, scheme, kernel=quantized_kernel.multiply, width=1024):
    weight = quantize((torch.randn(72, width) / width**0.5).to(like), scheme, like.dtype)
    return kernel, quantization.multiply, (torch.randn(rows, width).to(like), weight)


def small_calls(like):
    # Past 1,024, a split of the keys has several blocks. Many tokens take several blocks of lines, or of pairs.
    for case in [(6, 2, 24, [0, 64], 1), (4, 1, 64, [1100], 1), (6, 2, 24, [0, 70], 45), (2, 2, 16, [3], 2)]:
        yield attention_call(like, *case)
    yield from (experts_call(like, 1, 72, 40), experts_call(like, 150, 32, 16))
    for scheme, rows in [(Scheme(4, 32), 3), (Scheme(4, 128), 70), (Scheme(8, 64), 1)]:
        yield from (experts_call(like, rows, 128, 128, scheme), product_call(like, rows, scheme))
        yield product_call(like, 2, scheme, quantized_kernel.multiply_expanded, 256)
    yield product_call(like, 1, Scheme(4, 64), width=192)
    if like.is_cuda and like.dtype == torch.bfloat16:
        yield product_call(like, 3, Scheme(4, 128), quantized_kernel.multiply_by_torch)


if __name__ == "__main__":
    torch.manual_seed(0)
    errors = []
    for kernel, plain, given in small_calls(torch.empty(0, device=sys.argv[1], dtype=getattr(torch, sys.argv[2]))):
        actual, expected = kernel(*given).float(), plain(*given).float()
        errors.append((actual - expected).abs().max() / expected.abs().max())
    print(torch.stack(errors).max().item())
