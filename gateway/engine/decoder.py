"""Runs a decoder's layers over many rows at once: embeddings and positions in, hidden states out."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gateway.engine.attention import PAGED_ATTENTION, AttentionMetadata, page_table
from gateway.engine.devices import upload
from gateway.engine.graphs import CUDAGraphRunner
from gateway.engine.pages import KVPool, pages_for

Backbone = Callable[[Tensor, Tensor, AttentionMetadata], Tensor]
"""Takes embeddings (tokens, width), rotary positions (tokens, ...) and the metadata. Returns (tokens, width)."""


class PagedDecoder:
    def __init__(self, backbone: Backbone, pool: KVPool) -> None:
        self._backbone = backbone
        self._pool = pool
        self._graphs = CUDAGraphRunner(self._decode)

    def capture(
        self, embeddings: Tensor, positions: Tensor, context_tokens: int, reset: Callable[[], object] = lambda: None
    ) -> None:
        """From now on, replays the steps that add one token to each row. Takes zeros shaped for the largest batch.

        `reset` clears any state besides keys and values that the backbone keeps for padding rows.
        """
        places = torch.zeros(len(embeddings), dtype=torch.int64, device=self._pool.device)
        table = places.new_zeros(len(embeddings), pages_for(context_tokens))
        self._graphs.capture(embeddings, positions, places, table, torch.zeros_like(places), before_check=reset)

    @torch.inference_mode()
    def run(self, embeddings: Tensor, positions: Tensor, counts: Mapping[Any, int]) -> Tensor:
        """Writes `counts[row]` tokens after each block table's `length`, which the caller then raises.

        The rows have pages for them. Inputs and result hold each row's tokens in turn, in the order of `counts`.
        """
        if not self._graphs.is_captured or len(embeddings) > len(counts):
            return self._backbone(embeddings, positions, AttentionMetadata.causal(self._pool, counts))
        rows, device = list(counts), self._pool.device
        places, past = upload([[row.place(row.length) for row in rows], [row.length for row in rows]], device)
        return self._graphs(embeddings, positions, places, upload(page_table(rows, 1), device), past)

    def _decode(self, embeddings: Tensor, positions: Tensor, places: Tensor, table: Tensor, past: Tensor) -> Tensor:
        # Without the kernel, a graph would copy a whole context for every row at every step.
        if PAGED_ATTENTION.has_failed:
            raise RuntimeError("it needs the attention kernel")
        return self._backbone(embeddings, positions, AttentionMetadata.one_token_each(self._pool, places, table, past))
