"""Attention over the KV pool. A step's tokens lie end to end, whatever rows they belong to, and metadata says which."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from gateway.engine.devices import to_device
from gateway.engine.kernels import CheckedKernel, has_tensor_cores, random_like, runs_kernels
from gateway.engine.pages import PAGE_TOKENS, BlockTable, KVPool, pages_for

# Rows gathered together are padded to the longest. Below this length, padding costs less than another call.
_SHORT_ROW_TOKENS = 256


def page_table(counts: Mapping[BlockTable, int]) -> np.ndarray:
    """The pages of each row, as far as its next `counts[row]` positions, padded with zeros."""
    used = [row.pages[: pages_for(row.length + count)] for row, count in counts.items()]
    table = np.zeros((len(used), max(map(len, used))), np.int64)
    for line, pages in zip(table, used, strict=True):
        line[: len(pages)] = pages
    return table


@dataclass
class AttentionGroup:
    """Rows that attend in one call. Each has `count` new tokens, of which the first sees `past` + 1 positions."""

    tokens: Tensor | slice
    table: Tensor
    past: Tensor
    count: int
    dtype: torch.dtype
    window: int | None = None
    """How many positions a token sees at most, its own included."""

    def within(self, window: int) -> "AttentionGroup":
        """The same rows with a sliding window, and only the pages that it reaches."""
        first = (self.past + 1 - window).clamp_min(0) // PAGE_TOKENS
        width = min(self.table.shape[1], pages_for(window + self.count) + 1)
        columns = (first[:, None] + torch.arange(width, device=first.device)).clamp_max(self.table.shape[1] - 1)
        return replace(self, table=self.table.gather(1, columns), past=self.past - first * PAGE_TOKENS, window=window)

    def attend(self, queries: Tensor, layer: Tensor, scale: float) -> Tensor:
        """Attention over the rows' pages in one layer of the KV pool, by the paged kernel where that applies."""
        has_kernel = not self.window and runs_kernels(layer) and PAGED_ATTENTION.is_usable
        if has_kernel and (self.count == 1 or has_tensor_cores(layer)):
            variant = queries.shape[1:], queries.stride()[1:], layer.shape[1:], layer.dtype
            return PAGED_ATTENTION(variant, "any", queries, layer, self.table, self.past, scale)
        return self.attend_gathered(queries, layer, scale)

    def attend_gathered(self, queries: Tensor, layer: Tensor, scale: float) -> Tensor:
        """Attention with no custom kernel: copies the rows' pages out of the pool, and calls torch's own."""
        rows, (_, both_heads, size) = self.table.shape[0], layer.shape
        pages = layer.view(-1, PAGE_TOKENS * both_heads * size).index_select(0, self._pages)
        keys, values = pages.view(rows, -1, 2, both_heads // 2, size).permute(2, 0, 3, 1, 4).unbind()
        if self.count == 1:
            # The query heads that share a key head pose as its positions, so each key is read once.
            folded = queries.view(rows, both_heads // 2, -1, size)
            return scaled_dot_product_attention(folded, keys, values, self._mask, scale=scale).flatten(1, 2)
        queries = queries.unflatten(0, (rows, self.count)).transpose(1, 2)
        if layer.is_cuda:  # No fused CUDA kernel takes both a mask and shared key heads.
            keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
        mixed = scaled_dot_product_attention(
            queries, keys, values, self._mask, scale=scale, enable_gqa=not layer.is_cuda
        )
        return mixed.transpose(1, 2).flatten(0, 1)

    @cached_property
    def _pages(self) -> Tensor:
        return self.table.flatten()

    @cached_property
    def _mask(self) -> Tensor:
        """The additive causal mask over the rows' pages, with the sliding window if there is one."""
        device = self.table.device
        last_seen = self.past[:, None, None, None] + torch.arange(self.count, device=device)[:, None]
        key_indexes = torch.arange(self.table.shape[1] * PAGE_TOKENS, device=device)
        unseen = key_indexes > last_seen
        if self.window:
            unseen |= key_indexes <= last_seen - self.window
        return torch.zeros_like(unseen, dtype=self.dtype).masked_fill_(unseen, -torch.inf)


def attend_to_pages(queries: Tensor, layer: Tensor, table: Tensor, past: Tensor, scale: float) -> Tensor:
    """The plain path of paged attention, which the kernel is checked against."""
    count = len(queries) // len(table)
    return AttentionGroup(slice(None), table, past, count, layer.dtype).attend_gathered(queries, layer, scale)


def _examples(
    queries: Tensor, layer: Tensor, table: Tensor, past: Tensor, scale: float
) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Inputs to check the attention kernel with.

    Short and long rows on scattered pages: prompts, and every number of rows that splits the keys differently.
    """
    pages = torch.arange(20, device=layer.device).view(10, 2).T
    pool = random_like(layer, pages.numel() * PAGE_TOKENS, *layer.shape[1:])
    cases = [(2**power, 1) for power in range(9) if 2**power * layer.shape[1] <= 1024]
    for rows, count in [*cases, (2, 37)] if has_tensor_cores(layer) else cases:
        asked = random_like(queries, rows * count, queries[0].numel()).view(-1, *queries.shape[1:])
        pasts = to_device([(120 + 65 * row) % 123 for row in range(rows)], layer.device)
        yield "any", (asked, pool, pages.repeat(rows, 1)[:rows].contiguous(), pasts, scale)


PAGED_ATTENTION = CheckedKernel("the attention kernel", "gateway.engine.paged_kernel", attend_to_pages, _examples)


@dataclass
class AttentionMetadata:
    """For one step: the slot of the KV pool where each token is written, and what it attends to."""

    pool: KVPool
    slot_mapping: Tensor
    groups: list[AttentionGroup]

    @classmethod
    def causal(cls, pool: KVPool, counts: Mapping[BlockTable, int]) -> "AttentionMetadata":
        """The metadata for a step of causal attention.

        Each row gains `counts[row]` tokens, for which it has pages. The tokens are in the order of `counts`.
        """
        slot_mapping: list[int] = []
        alike: dict[tuple[int, int], dict[BlockTable, range]] = defaultdict(dict)
        for row, count in counts.items():
            length_class = 0 if pool.device.type == "cuda" else (row.length // _SHORT_ROW_TOKENS).bit_length()
            alike[count, length_class][row] = range(len(slot_mapping), len(slot_mapping) + count)
            slot_mapping += map(row.slot_of, range(row.length, row.length + count))
        groups = [
            AttentionGroup(
                tokens=to_device(list(members.values()), pool.device).flatten(),
                table=to_device(page_table(dict.fromkeys(members, count)), pool.device),
                past=to_device([row.length for row in members], pool.device),
                count=count,
                dtype=pool.dtype,
            )
            for (count, _), members in alike.items()
        ]
        return cls(pool, to_device(slot_mapping, pool.device), groups)

    @classmethod
    def one_token_each(cls, pool: KVPool, slot_mapping: Tensor, table: Tensor, past: Tensor) -> "AttentionMetadata":
        """The metadata for a decoding step, from tensors alone so that it can be captured.

        A row of zeros is padding.
        """
        return cls(pool, slot_mapping, [AttentionGroup(slice(None), table, past, 1, pool.dtype)])

    def within(self, window: int | None) -> "AttentionMetadata":
        """The same metadata for layers with a sliding window of that many tokens."""
        return replace(self, groups=[group.within(window) for group in self.groups]) if window else self

    def attend(self, layer_index: int, queries: Tensor, keys_values: Tensor, scale: float) -> Tensor:
        """One layer's attention.

        Stores `keys_values`, the key heads followed by the value heads. All are (tokens, heads, head size).
        """
        layer = self.pool.layers[layer_index]
        layer.index_copy_(0, self.slot_mapping, keys_values)
        if len(self.groups) == 1:
            return self.groups[0].attend(queries, layer, scale)
        mixed = queries.new_empty(queries.shape)
        for group in self.groups:
            mixed[group.tokens] = group.attend(queries[group.tokens], layer, scale)
        return mixed
