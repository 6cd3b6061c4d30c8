"""One key's work in the shared thread pools does not hold up another's."""

import asyncio
import threading
from dataclasses import replace
from functools import partial
from itertools import repeat

import numpy as np
import pytest

from gateway.broker.memory import MemoryBroker
from gateway.broker.messages import ModelInfo
from gateway.config import Config
from gateway.config.keys import ApiKey
from gateway.pipelines.context import RequestContext, Services
from gateway.pipelines.registry import ServedModel
from gateway.pipelines.transcription.transcribe import transcribe_whole
from gateway.text.lexicon import Lexicon
from gateway.threads import FairThreadPool, Owner

PATIENCE_S = 20


def test_calls_go_first_and_keys_take_turns():
    pool, order = FairThreadPool(1, "test"), []
    gates, entered = (threading.Event(), threading.Event()), threading.Barrier(3)
    for index, gate in enumerate(gates):
        pool.submit(Owner(f"blocker {index}"), lambda gate=gate: (entered.wait(), gate.wait(PATIENCE_S)))
    entered.wait()
    owners = [*[Owner("busy")] * 3, Owner("modest"), Owner("modest"), Owner("busy", live=True)]
    futures = [pool.submit(owner, partial(order.append, owner)) for owner in owners]
    gates[0].set()
    for future in futures:
        future.result(PATIENCE_S)
    gates[1].set()
    assert order == [Owner("busy", live=True), *[Owner("busy"), Owner("modest")] * 2, Owner("busy")]


def test_errors_reach_their_caller_and_closing_cancels_what_has_not_begun():
    pool, gate = FairThreadPool(1, "test"), threading.Event()
    with pytest.raises(ZeroDivisionError):
        pool.submit(Owner(), lambda: 1 / 0).result(PATIENCE_S)
    _, waiting = (pool.submit(Owner(), partial(gate.wait, PATIENCE_S)) for _ in range(2))
    pool.close()
    gate.set()
    assert waiting.cancelled()


@pytest.mark.anyio
@pytest.mark.parametrize("other", [{"key": ApiKey("other")}, {"live": True}], ids=["another key", "its own call"])
async def test_a_key_whose_work_never_ends_leaves_threads_for_others(other):
    services, gate = Services(Config(), MemoryBroker()), threading.Event()
    context = RequestContext(services, "req", ApiKey("busy"))
    blocked = asyncio.gather(*(services.decoding.run(gate.wait) for _ in range(40)))
    await asyncio.sleep(0)
    try:
        replace(context, **other)
        assert await asyncio.wait_for(services.decoding.run(sum, [1, 2]), PATIENCE_S) == 3
    finally:
        gate.set()
        await blocked


@pytest.mark.anyio
async def test_endless_silence_gives_way_even_to_the_same_key():
    context = RequestContext(Services(Config(), MemoryBroker()), "req")
    model, silence = ServedModel("ears", ModelInfo("transcription", 1)), np.zeros(32_000, np.float32)
    endless = [asyncio.create_task(transcribe_whole(context, model, repeat(silence))) for _ in range(16)]
    await asyncio.sleep(0)
    try:
        short = await asyncio.wait_for(transcribe_whole(context, model, [silence]), PATIENCE_S)
    finally:
        for task in endless:
            task.cancel()
    assert short.duration_s == 2


def test_a_lexicon_compiles_no_pattern_of_its_words(monkeypatch):
    """For 5,000 long words that took seconds, in Python code that keeps the event loop waiting too."""
    monkeypatch.delattr("regex.compile")
    lexicon = Lexicon({f"{'w' * 60}{number}": f"word {number}" for number in range(5000)})
    assert lexicon.apply(f"Say {'W' * 60}4999.") == ("Say word 4999.", {})
