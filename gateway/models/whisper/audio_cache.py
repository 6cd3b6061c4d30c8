"""The keys and values of each slot's audio, which the decoder reads in full for every token."""

from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from gateway.engine.attention import AttentionGroup
from gateway.engine.pages import PAGE_TOKENS, KVPool, KVShape, pages_for


def slot_pool(shape: KVShape, slots: int, pages: int, device: torch.device) -> KVPool:
    """A pool in which slot n, or the padding slot, has the pages from n * `pages` on."""
    return KVPool(shape, ((1 + slots) * pages - 1) * PAGE_TOKENS * shape.token_bytes, device)


class AudioCache:
    """The cross-attention keys and values of each slot's audio."""

    def __init__(self, shape: KVShape, slots: int, positions: int, device: torch.device) -> None:
        self._pages = pages_for(positions)
        self._layers = slot_pool(shape, slots, self._pages, device).layers
        self._page_numbers = torch.arange(self._pages, device=device)

    def store(self, layer: int, slot: int, keys: Tensor, values: Tensor) -> None:
        self._of(layer, slot)[: len(keys)] = torch.cat([keys, values], 1)

    def attend(self, layer: int, queries: Tensor, reach: Tensor) -> Tensor:
        """Cross-attention from each query to its own slot's audio.

        Each row of `reach` is a query's slot, and the last position of that slot's audio.
        """
        if not queries.is_cpu:
            slots, last = reach.T.contiguous()
            group = AttentionGroup(
                slice(None), slots[:, None] * self._pages + self._page_numbers, last, 1, queries.dtype
            )
            return group.attend(queries, self._layers[layer], queries.shape[2] ** -0.5)
        # A CPU would have to gather the pages, so it reads each clip where it lies.
        mixed, start = [], 0
        for (slot, last), rows in groupby(reach.tolist()):
            end = start + len(list(rows))
            mixed.append(self._attend_to(layer, slot, queries[start:end], last + 1))
            start = end
        return torch.cat(mixed)

    def attend_to_all(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The encoder's own attention, which stores nothing. All are (clips, positions, heads, head size)."""
        return _attention(queries, keys, values)

    def _attend_to(self, layer: int, slot: int, queries: Tensor, length: int) -> Tensor:
        return _attention(queries[None], *self._of(layer, slot)[None, :length].chunk(2, 2))[0]

    def _of(self, layer: int, slot: int) -> Tensor:
        """One slot's part of a layer's keys and values."""
        slot_tokens = self._pages * PAGE_TOKENS
        return self._layers[layer][slot * slot_tokens : (slot + 1) * slot_tokens]


class Int8AudioCache(AudioCache):
    """An audio cache in int8, for a CPU, where reading float32 takes longer than all the rest of a decoding step."""

    def __init__(self) -> None:
        from gateway.engine.int8 import dense_attention

        self._kernels = dense_attention
        self._packed: dict[tuple[int, int], dense_attention.PackedKV] = {}

    def store(self, layer: int, slot: int, keys: Tensor, values: Tensor) -> None:
        self._packed[layer, slot] = self._kernels.pack(keys.numpy(), values.numpy())

    def attend_to_all(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        clips = zip(queries.numpy(), map(self._kernels.pack, keys.numpy(), values.numpy()), strict=True)
        return torch.from_numpy(np.stack([self._kernels.attend(rows, packed) for rows, packed in clips]))

    def _attend_to(self, layer: int, slot: int, queries: Tensor, length: int) -> Tensor:
        return torch.from_numpy(self._kernels.attend(queries.numpy(), self._packed[layer, slot]))


def _attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    queries, keys, values = (each.transpose(1, 2) for each in (queries, keys, values))
    return scaled_dot_product_attention(queries, keys, values).transpose(1, 2)
