import random
from collections import Counter

import pytest
import torch

from gateway.engine.batcher import Batcher, Sequence
from gateway.engine.pages import PAGE_TOKENS, BlockTable, KVPool, KVShape, pages_for

SHAPE = KVShape(layers=1, heads=1, head_size=2, dtype=torch.float32)
PAGE_BYTES = SHAPE.token_bytes * PAGE_TOKENS


def pool_of(pages):
    return KVPool(SHAPE, pages * PAGE_BYTES, torch.device("cpu"))


def compute(batcher, *sequences):
    while unfinished := [each for each in sequences if each.pending]:
        for sequence, count in batcher.schedule(unfinished).items():
            batcher.advance(sequence, count)


def cached_tokens(batcher, tokens, tenant=""):
    sequence = Sequence(list(tokens), tenant)
    assert batcher.admit(sequence)
    compute(batcher, sequence)
    batcher.release(sequence)
    return sequence.cached_tokens


@pytest.mark.parametrize("seed", range(10))
def test_rows_never_share_a_page_and_none_is_lost(seed):
    rng, pool, rows = random.Random(seed), pool_of(12), [BlockTable() for _ in range(5)]
    for _ in range(200):
        row, tokens = rng.choice(rows), rng.randrange(100)
        before, free = list(row.pages), pool.free_pages
        if rng.random() < 0.3:
            pool.free(row)
        elif pool.reserve(row, tokens):
            assert row.pages[: len(before)] == before and len(row.pages) >= pages_for(tokens)
        else:
            assert row.pages == before and pages_for(tokens) - len(before) > free
        held = [page for row in rows for page in row.pages]
        assert len(set(held)) == len(held) == 12 - pool.free_pages and 0 not in held
        assert pool.used_bytes == len(held) * PAGE_BYTES


def test_a_prefix_is_reused_in_whole_pages_by_its_own_tenant_only():
    batcher = Batcher(pool_of(20), 64)
    assert cached_tokens(batcher, range(40), "a") == 0
    assert cached_tokens(batcher, range(50), "b") == 0
    assert cached_tokens(batcher, range(50), "a") == 32
    assert cached_tokens(batcher, range(32), "a") == 16
    assert cached_tokens(batcher, [99, *range(1, 50)], "a") == 0


def test_a_prefix_is_evicted_from_its_end():
    batcher = Batcher(pool_of(5), 64)
    cached_tokens(batcher, range(65))
    cached_tokens(batcher, range(100, 148))
    assert cached_tokens(batcher, range(65)) == 32


def test_a_prompt_that_arrives_twice_at_once_is_computed_once():
    batcher, twins = Batcher(pool_of(20), 32), [Sequence(list(range(100)), "") for _ in range(2)]
    assert all(map(batcher.admit, twins))
    compute(batcher, *twins)
    assert sum(each.cached_tokens for each in twins) == 96


def test_a_short_prompt_does_not_wait_behind_a_long_one():
    batcher, long, short = Batcher(pool_of(99), 64), Sequence([1] * 1000, ""), Sequence([2] * 40, "")
    assert batcher.admit(long) and batcher.admit(short)
    assert batcher.schedule([long, short]) == {long: 24, short: 40}


def test_an_old_job_that_is_paused_gives_up_its_pages():
    batcher, paused, active = Batcher(pool_of(4), 64), Sequence([1] * 48, ""), Sequence([2] * 16, "")
    assert batcher.admit(paused) and batcher.admit(active)
    compute(batcher, paused, active)
    active.tokens.append(2)
    assert any(batcher.schedule([active]) for _ in range(40))
    assert paused.was_preempted


@pytest.mark.parametrize("seed", range(30))
def test_under_pressure_every_job_finishes_and_sees_only_its_own_past(seed):
    """Each place records the tenant and the whole prefix that its keys would have been computed from."""
    rng, pool = random.Random(seed), pool_of(10)
    budget = rng.choice([1, 7, 16, 64])
    batcher, written, running = Batcher(pool, budget), {}, {}
    stems = [[rng.randrange(3) for _ in range(70)] for _ in range(2)]
    waiting = [(rng.choice(stems)[: rng.randint(1, 70)], rng.choice("ab"), rng.randint(1, 60)) for _ in range(12)]
    for _ in range(10_000):
        if waiting and rng.random() < 0.5:
            prompt, tenant, more = waiting[-1]
            if batcher.admit(sequence := Sequence(list(prompt), tenant)):
                running[sequence] = tenant, len(prompt) + more
                waiting.pop()
        offered = rng.sample(list(running), rng.randint(len(running) // 2, len(running)))
        counts = batcher.schedule(offered)
        assert sum(count for each, count in counts.items() if each.pending > 1) <= budget
        holders = Counter(page for each in running for page in each.pages)
        assert len(holders) == 10 - pool.free_pages
        for sequence, count in counts.items():
            assert sequence in offered and 0 < count <= sequence.pending
            tenant, end = running[sequence]
            for index in range(sequence.length, sequence.length + count):
                assert holders[sequence.pages[index // PAGE_TOKENS]] == 1
                written[sequence.slot_of(index)] = tenant, sequence.tokens[: index + 1]
            batcher.advance(sequence, count)
            for index in range(0, sequence.length, 5):
                assert written[sequence.slot_of(index)] == (tenant, sequence.tokens[: index + 1])
            if not sequence.pending:
                sequence.tokens.append(rng.randrange(3))
            if len(sequence.tokens) == end or rng.random() < 0.002:
                batcher.release(sequence)
                del running[sequence]
        if not waiting and not running:
            break
    assert not waiting and not running and pool.used_bytes == 0
