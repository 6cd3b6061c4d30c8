"""The KV pool: pages of keys and values, who holds them, and which of them can be found again by their content."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class KVShape:
    """The dimensions of a model's keys and values for one token."""

    layers: int
    heads: int
    head_size: int
    dtype: torch.dtype

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype) -> "KVShape":
        """From a transformers text configuration."""
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return cls(config.num_hidden_layers, config.num_key_value_heads, head_size, dtype)

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.heads * self.head_size * self.dtype.itemsize


@dataclass(eq=False)
class BlockTable:
    """The KV pool's pages that hold one sequence. Its first `length` positions are written."""

    pages: list[int] = field(default_factory=list)
    length: int = 0

    def slot_of(self, index: int) -> int:
        """The slot of the KV pool that holds the row's position `index`."""
        return self.pages[index // PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS


class KVPool:
    """A model's paged KV cache, with the prefix cache's index.

    Each of `layers` is (slots, key heads then value heads, head size). Page 0 takes the writes of padding rows.
    """

    def __init__(self, shape: KVShape, size_bytes: int, device: torch.device) -> None:
        self.device = device
        self.dtype = shape.dtype
        self._page_bytes = shape.token_bytes * PAGE_TOKENS
        self._pages = size_bytes // self._page_bytes
        total_bytes = (self._pages + 1) * self._page_bytes
        # Masked slots must be finite, hence zeros. NumPy's take up no memory until they are written.
        if device.type == "cpu":
            memory = torch.from_numpy(np.zeros(total_bytes, np.uint8))
        else:
            memory = torch.zeros(total_bytes, dtype=torch.uint8, device=device)
        self.layers = memory.view(shape.dtype).view(shape.layers, -1, 2 * shape.heads, shape.head_size).unbind()
        self._holders = [0] * (self._pages + 1)
        self._blank = list(range(self._pages, 0, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def free_pages(self) -> int:
        return len(self._blank) + len(self._evictable)

    @property
    def total_bytes(self) -> int:
        return self._pages * self._page_bytes

    @property
    def used_bytes(self) -> int:
        return (self._pages - self.free_pages) * self._page_bytes

    def reserve(self, row: BlockTable, tokens: int) -> bool:
        """Grows the row to hold `tokens` positions in all, or changes nothing and returns False."""
        missing = pages_for(tokens) - len(row.pages)
        if missing > self.free_pages:
            return False
        for _ in range(missing):
            page = self._blank.pop() if self._blank else self._evict()
            self._holders[page] = 1
            row.pages.append(page)
        return True

    def free(self, row: BlockTable) -> None:
        """Empties the row, which can then be used again."""
        # Last page first, so that a prefix is evicted from its end.
        while row.pages:
            self._drop(row.pages.pop())
        row.length = 0

    def publish(self, page: int, key: bytes) -> None:
        """Offers a full page, which is never written again, to rows with the same content up to its end."""
        if key not in self._page_by_key:
            self._page_by_key[key] = page
            self._key_by_page[page] = key

    def adopt(self, row: BlockTable, key: bytes) -> bool:
        """Makes the page published under `key`, if there is one, the row's next full page."""
        page = self._page_by_key.get(key)
        if page is None:
            return False
        self._holders[page] += 1
        self._evictable.pop(page, None)
        index = row.length // PAGE_TOKENS
        if index < len(row.pages):
            self._drop(row.pages[index])
        row.pages[index : index + 1] = [page]
        row.length = (index + 1) * PAGE_TOKENS
        return True

    def _drop(self, page: int) -> None:
        """Gives up one hold on a page. After the last it is free, though a published one can still be adopted."""
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._key_by_page:
            self._evictable[page] = None
        else:
            self._blank.append(page)

    def _evict(self) -> int:
        """Takes the least recently used page out of the prefix cache, and returns it."""
        page, _ = self._evictable.popitem(last=False)
        del self._page_by_key[self._key_by_page.pop(page)]
        return page
