"""Runs a decoder's layers over many rows at once: embeddings and positions in, hidden states out."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gateway.engine.attention import PAGED_ATTENTION, AttentionMetadata, page_table
from gateway.engine.devices import to_device
from gateway.engine.graphs import CUDAGraphRunner
from gateway.engine.kernels import random_like, runs_kernels
from gateway.engine.pages import PAGE_TOKENS, BlockTable, KVPool, pages_for

Backbone = Callable[[Tensor, Tensor, AttentionMetadata], Tensor]
"""Takes embeddings (tokens, width), rotary positions (tokens, ...) and the metadata. Returns (tokens, width)."""

# A captured step has room for this many tokens, so that a spoken question or a turn of a chat fits beside the replies.
_CAPTURED_TOKENS = 512
# There each token of a prompt reads its keys alone. Past this many reads in all, launching the layers is the faster.
_MAX_CAPTURED_READS = 2**19


class PagedDecoder:
    """Runs a backbone on the KV pool, replaying a CUDA graph for the rows that one covers."""

    def __init__(self, backbone: Backbone, pool: KVPool, captures_prompts: bool = True) -> None:
        """`captures_prompts` is for a backbone whose tokens affect each other through keys and values alone."""
        self._backbone = backbone
        self._pool = pool
        self._captures_prompts = captures_prompts
        self._graphs = CUDAGraphRunner(self._decode)

    def capture(
        self, embeddings: Tensor, positions: Tensor, context_tokens: int, reset: Callable[[], object] = lambda: None
    ) -> None:
        """From now on, decoding rows and short prompts are replayed. Takes zeros shaped for the largest batch.

        `reset` clears any state besides keys and values that the backbone keeps for padding rows.
        """
        if self._captures_prompts and runs_kernels(embeddings) and len(embeddings) < _CAPTURED_TOKENS:
            embeddings, positions = (
                each.new_zeros(_CAPTURED_TOKENS, *each.shape[1:]) for each in (embeddings, positions)
            )
        slot_mapping = torch.zeros(len(embeddings), dtype=torch.int64, device=self._pool.device)
        table = slot_mapping.new_zeros(len(embeddings), pages_for(context_tokens))
        buffers = embeddings, positions, slot_mapping, table, torch.zeros_like(slot_mapping)
        example = _example_prompt(embeddings, positions, table) if self._captures_prompts else ()
        self._graphs.capture(*buffers, before_check=reset, example=example)

    @torch.inference_mode()
    def run(self, embeddings: Tensor, positions: Tensor, counts: Mapping[Any, int]) -> Tensor:
        """Runs one step, and returns the hidden states.

        Writes `counts[row]` tokens after each block table's `length`, which the caller then raises.

        The rows have pages for them. Inputs and result hold each row's tokens in turn, in the order of `counts`.
        """
        replayed = self._choose_replayed(counts)
        if len(replayed) in (0, len(counts)):
            return (self._replay if replayed else self._run_eager)(embeddings, positions, counts)
        is_replayed = np.repeat([row in replayed for row in counts], list(counts.values()))
        first, second = (to_device(np.flatnonzero(each), self._pool.device) for each in (is_replayed, ~is_replayed))
        rest = {row: count for row, count in counts.items() if row not in replayed}
        # The device runs the graph while the host launches the rest.
        part = self._replay(embeddings[first], positions[first], replayed)
        hidden = part.new_empty(len(embeddings), *part.shape[1:]).index_copy_(0, first, part)
        return hidden.index_copy_(0, second, self._run_eager(embeddings[second], positions[second], rest))

    def _choose_replayed(self, counts: Mapping[BlockTable, int]) -> Mapping[BlockTable, int]:
        """The rows to run in the CUDA graph: all if the prompts are short enough, and otherwise those that decode."""
        if not self._graphs.is_captured:
            return {}
        reads = sum(count * (row.length + count // 2) for row, count in counts.items() if count > 1)
        if self._captures_prompts and sum(counts.values()) <= self._graphs.max_rows and reads <= _MAX_CAPTURED_READS:
            return counts
        return {row: 1 for row, count in counts.items() if count == 1}

    def _run_eager(self, embeddings: Tensor, positions: Tensor, counts: Mapping[BlockTable, int]) -> Tensor:
        return self._backbone(embeddings, positions, AttentionMetadata.causal(self._pool, counts))

    def _replay(self, embeddings: Tensor, positions: Tensor, counts: Mapping[BlockTable, int]) -> Tensor:
        """Runs the rows in the CUDA graph.

        Each token is a row of the graph. A layer stores all their keys before any attends.
        """
        device = self._pool.device
        tokens = [(row.slot_of(row.length + n), row.length + n) for row, count in counts.items() for n in range(count)]
        slot_mapping, past = to_device(tokens, device).unbind(1)
        table = page_table(counts).repeat(list(counts.values()), 0)
        return self._graphs(embeddings, positions, slot_mapping, to_device(table, device), past)

    def _decode(
        self, embeddings: Tensor, positions: Tensor, slot_mapping: Tensor, table: Tensor, past: Tensor
    ) -> Tensor:
        """The function that is captured: one token for each row."""
        # Without the kernel, a graph would copy a whole context for every row at every step.
        if not PAGED_ATTENTION.is_usable:
            raise RuntimeError("it needs the attention kernel")
        return self._backbone(
            embeddings, positions, AttentionMetadata.one_token_each(self._pool, slot_mapping, table, past)
        )


def _example_prompt(embeddings: Tensor, positions: Tensor, table: Tensor) -> list[Tensor]:
    """Inputs to check the graph with.

    Random tokens that fill the padding page and attend to each other. Integers with other meanings stay zero.
    """
    slot_mapping = torch.arange(PAGE_TOKENS, device=table.device)
    tokens, turned, pages = (each.new_zeros(PAGE_TOKENS, *each.shape[1:]) for each in (embeddings, positions, table))
    if tokens.is_floating_point():
        tokens = random_like(tokens, *tokens.shape)
    if turned.ndim == 1 or turned.is_floating_point():
        turned.movedim(0, -1).copy_(37 * slot_mapping)
    return [tokens, turned, slot_mapping, pages, slot_mapping]
