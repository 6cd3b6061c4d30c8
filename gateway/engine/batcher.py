"""Decides what each step computes, and who gets pages when they run short. It computes nothing itself.

A job reserves pages for its prompt and then grows a page at a time, since few replies come near their limit. When
the pool is full, older jobs take the pages of younger ones, which later recompute whatever was evicted meanwhile.
The oldest job can therefore always finish.
"""

import hashlib
import math
from array import array
from collections.abc import Iterable
from typing import TypeVar

from torch import Tensor

from gateway.engine.pages import PAGE_TOKENS, BlockTable, KVPool, pages_for

# A job left out of this many steps in a row is taken to be paused, and its age no longer protects its pages.
_PAUSED_AFTER_STEPS = 32


class Sequence(BlockTable):
    """A job's tokens and their KV pages.

    Its content is known, so the pages can be shared and recomputed. Each of `tokens` is a 64-bit number that identifies
    the input at its position. The owner only appends to them.
    """

    shared_tokens: float = math.inf
    """How many of its first tokens other sequences may reuse, and it may reuse from them."""

    def __init__(self, tokens: list[int], tenant: str) -> None:
        super().__init__()
        self.tokens = tokens
        self.cached_tokens = 0
        self.was_preempted = False
        self.has_read_prompt = False
        self._keys = [hashlib.sha256(tenant.encode()).digest()]

    @property
    def pending(self) -> int:
        """How many tokens have yet to be computed."""
        return len(self.tokens) - self.length

    def features(self) -> Iterable[tuple[list[int], Tensor | None]]:
        """For each file: the positions that stand for it, and their embeddings once it has been encoded."""
        return ()

    def page_key(self, index: int) -> bytes:
        """The prefix cache's key for a page: a hash of the tenant and of everything up to the page's end."""
        while len(self._keys) <= index + 1:
            start = (len(self._keys) - 1) * PAGE_TOKENS
            content = array("q", self.tokens[start : start + PAGE_TOKENS]).tobytes()
            self._keys.append(hashlib.sha256(self._keys[-1] + content).digest())
        return self._keys[index + 1]

    def next_shareable_key(self) -> bytes | None:
        """The key under which to look for the next page in the prefix cache.

        None at the last token's page: that token must be computed, for its output.
        """
        index = self.length // PAGE_TOKENS
        is_shareable = (index + 1) * PAGE_TOKENS <= min(len(self.tokens) - 1, self.shared_tokens)
        return self.page_key(index) if is_shareable else None


AnySequence = TypeVar("AnySequence", bound=Sequence)


class Batcher:
    """Continuous batching: picks each step's tokens, reuses cached prefixes, and preempts when pages run short."""

    def __init__(self, pool: KVPool, prefill_tokens: int) -> None:
        self._pool = pool
        self._prefill_tokens = prefill_tokens
        self._step = 0
        self.reused_prompt_tokens = self.computed_prompt_tokens = 0
        self._last_offered: dict[Sequence, int] = {}  # Oldest first.

    def admit(self, sequence: Sequence) -> bool:
        """Reserves pages for a new sequence's prompt. False if there are too few."""
        self._reuse_prefix(sequence)
        if not self._pool.reserve(sequence, len(sequence.tokens)):
            self._pool.free(sequence)
            sequence.cached_tokens = 0
            return False
        self._last_offered[sequence] = self._step
        return True

    def release(self, sequence: Sequence) -> None:
        self._last_offered.pop(sequence, None)
        self._pool.free(sequence)

    def schedule(self, offered: list[AnySequence]) -> dict[AnySequence, int]:
        """How many pending tokens to compute for each sequence that can advance. The first is the most urgent."""
        self._step += 1
        self._last_offered.update(dict.fromkeys(offered, self._step))
        housed = {each for each, step in self._last_offered.items() if step == self._step and self._make_room(each)}
        ready = [each for each in offered if each in housed]
        decoding = {each: 1 for each in ready if each.pending == 1}
        return decoding | self._share_prefill(_without_duplicate_pages(each for each in ready if each.pending > 1))

    def advance(self, sequence: Sequence, count: int) -> None:
        """Records that `count` more tokens were computed."""
        shared_end = int(min(sequence.length + count, sequence.shared_tokens))
        for index in range(sequence.length // PAGE_TOKENS, shared_end // PAGE_TOKENS):
            self._pool.publish(sequence.pages[index], sequence.page_key(index))
        sequence.length += count
        if not sequence.pending and not sequence.has_read_prompt:
            sequence.has_read_prompt = True
            self.reused_prompt_tokens += sequence.cached_tokens
            self.computed_prompt_tokens += sequence.length - sequence.cached_tokens

    def _reuse_prefix(self, sequence: Sequence) -> None:
        before = sequence.length
        while (key := sequence.next_shareable_key()) and self._pool.adopt(sequence, key):
            pass
        if not sequence.was_preempted:
            sequence.cached_tokens += sequence.length - before

    def _make_room(self, sequence: Sequence) -> bool:
        """Reserves pages for the sequence's tokens, preempting paused and younger ones if need be.

        False if it cannot.
        """
        self._reuse_prefix(sequence)
        if self._pool.reserve(sequence, len(sequence.tokens)):
            return True
        by_age = list(self._last_offered)
        paused = [each for each in by_age if self._step - self._last_offered[each] > _PAUSED_AFTER_STEPS]
        younger = reversed(by_age[by_age.index(sequence) + 1 :])
        victims = [each for each in dict.fromkeys([*paused, *younger]) if each.pages]
        within_reach = self._pool.free_pages + sum(len(each.pages) for each in [sequence, *victims])
        if within_reach < pages_for(len(sequence.tokens)):
            return False
        for victim in victims:
            self._pool.free(victim)
            victim.was_preempted = True
            if self._pool.reserve(sequence, len(sequence.tokens)):
                return True
        return False

    def _share_prefill(self, sequences: list[AnySequence]) -> dict[AnySequence, int]:
        """Divides a step's budget of prompt tokens among the sequences.

        Short prompts go first, so that none waits behind a long one, but the most urgent always gets a part.
        """
        counts = {each: min(each.pending, max(1, self._prefill_tokens // 4)) for each in sequences[:1]}
        left = self._prefill_tokens - sum(counts.values())
        for sequence in sorted(sequences, key=lambda each: each.pending):
            if more := min(left, sequence.pending - counts.get(sequence, 0)):
                counts[sequence] = counts.get(sequence, 0) + more
                left -= more
        return counts


def _without_duplicate_pages(sequences: Iterable[AnySequence]) -> list[AnySequence]:
    """Of sequences about to compute the same page, only the first. The others adopt it afterwards."""
    firsts: dict[bytes | Sequence, AnySequence] = {}
    for sequence in sequences:
        firsts.setdefault(sequence.next_shareable_key() or sequence, sequence)
    return list(firsts.values())
