"""Calls without a socket, on a real worker in the same process."""

import asyncio
import gc
import json
import random
from collections import Counter
from contextlib import asynccontextmanager
from functools import cache, partial

import pytest

from gateway.broker.memory import MemoryBroker
from gateway.config import Config, Limits, complete
from gateway.config.keys import ApiKey
from gateway.errors import ApiError
from gateway.pipelines.context import RequestContext, Services
from gateway.realtime import client_secrets
from gateway.realtime.call import Call
from gateway.realtime.core import conversation
from gateway.realtime.core.items import MessageItem
from gateway.realtime.core.session import Settings
from gateway.realtime.dialects.ga import Ga
from gateway.realtime.senders import Sender
from gateway.realtime.sessions import resolve
from gateway.realtime.transports.websocket import WebSocketTransport
from gateway.telemetry.metrics import WorkerMetrics
from gateway.wire.realtime import Expiry, SecretRequest
from gateway.workers.device import Device
from gateway.workers.worker import Worker
from tests.fakes import Fake, Options
from tests.realtime.phone import ENDLESS, WEATHER, append, message, quiet, voice
from tests.realtime.referee import Referee, of

pytestmark = pytest.mark.anyio

_TEXTS = ["Hi.", "One, two. Three four five six seven eight.", "[call]", "[calls]", "[refuse]", "", "🙂"]
_MALFORMED = [
    {},
    {"type": "nothing"},
    {"type": ["session.update"]},
    {"type": "session.update"},
    {"type": "session.update", "session": {"audio": 5}},
    {"type": "session.update", "session": {"turn_detection": {"type": "server_vad", "threshold": 2}}},
    {"type": "input_audio_buffer.append", "audio": "*"},
    {"type": "conversation.item.create", "item": {"type": "message", "role": "user", "content": [None]}},
    {"type": "conversation.item.truncate", "item_id": "x", "audio_end_ms": -1},
    {"type": "response.create", "response": {"input": [{"type": "item_reference", "id": "nobody"}]}},
    {"type": "response.create", "response": {"max_output_tokens": 0}},
]
_JUNK = [None, True, -1, 1e30, "", "x", [], [[]], {}, {"type": {}}]


@asynccontextmanager
async def gateway(**limits):
    tasks = {"speech": "speech", "ears": "transcription", "chat": "chat"}
    config, broker = complete(Config(serve=list(tasks), limits=Limits(**limits))), MemoryBroker()
    models = {name: Fake(Options(task, step_s=0.001)) for name, task in tasks.items()}
    device, services, drain = Device("cpu"), Services(config, broker), asyncio.Event()
    worker = Worker(broker, models, device, config.queue, WorkerMetrics(), announce_metrics=False)
    with device.threads(1, "step") as thread:
        working = asyncio.create_task(worker.run(thread, drain))
        async with asyncio.timeout(180), services.running():
            while services.registry.missing():
                await services.dispatcher.refresh()
                await asyncio.sleep(0.01)
            yield services
            # A worker only finishes draining once it holds no job.
            drain.set()
            await working


async def show(referee, raw):
    referee.see(json.loads(raw))


async def hold_call(services, script):
    """`script` is given the referee, and yields client events."""
    referee = Referee()
    messages = (json.dumps(event).encode() async for event in script(referee))
    request, transport = RequestContext(services, "req"), WebSocketTransport(messages, partial(show, referee), Sender())
    await Call(request, await resolve(request, Settings()), transport, Ga).run()
    return referee


@cache
def sounds():
    return [append(voice()[:30_000]), append(quiet(0.3)), append(quiet(0.6))]


def random_event(rng, referee):
    item_id = rng.choice([*referee.order[-3:], "unknown"])
    responses = [event["response"]["id"] for event in of(referee.events, "response.created")]
    answers = {"create_response": rng.random() < 0.8, "interrupt_response": rng.random() < 0.7}
    server_vad = {"type": "server_vad", "idle_timeout_ms": rng.choice([None, 5]), **answers}
    detection = rng.choice([None, server_vad, server_vad, {"type": "semantic_vad", "eagerness": "high", **answers}])
    heard = {"prompt": f"say:{rng.choice(_TEXTS)}"}
    settings = rng.choice(
        [
            {"audio": {"input": {"turn_detection": detection, "transcription": heard}}},
            {"audio": {"input": {"turn_detection": detection}, "output": {"format": {"type": "audio/pcmu"}}}},
            {"tools": [WEATHER, WEATHER | {"name": "clock"}], "tool_choice": rng.choice(["auto", "required"])},
            {"output_modalities": [rng.choice(["text", "audio"])], "max_output_tokens": rng.choice([2, "inf"])},
            {"type": rng.choice(["realtime"] * 4 + ["transcription"]), "model": rng.choice(["assistant", "speech"])},
        ]
    )
    item = rng.choice([message(rng.choice(_TEXTS)), {"type": "function_call_output", "call_id": "c", "output": "ok"}])
    aside = {"conversation": "none", "input": [message(rng.choice(_TEXTS))]}
    return rng.choice(
        [
            *sounds() * 3,
            *[{"type": "session.update", "session": settings}] * 2,
            *[{"type": "response.create", "response": rng.choice([{}, {}, aside])}] * 3,
            {"type": "input_audio_buffer.commit"},
            {"type": "input_audio_buffer.clear"},
            {"type": "conversation.item.create", "item": item, "previous_item_id": rng.choice([None, "root", item_id])},
            {"type": "conversation.item.create", "item": item},
            {"type": "conversation.item.retrieve", "item_id": item_id},
            {"type": "conversation.item.delete", "item_id": item_id},
            {"type": "conversation.item.truncate", "item_id": item_id, "audio_end_ms": rng.randrange(1000)},
            {"type": "response.cancel", "response_id": rng.choice([None, *responses[-2:]])},
            {"type": "output_audio_buffer.clear"},
        ]
    )


def spoiled(rng, value):
    """The same, with junk in one place."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.2:
        return rng.choice(_JUNK)
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = spoiled(rng, value[key])
    return copy


async def check_random_call(services, seed):
    rng, malformed = random.Random(seed), []

    async def script(referee):
        for number in range(120):
            event, chance = random_event(rng, referee), rng.random()
            if chance < 0.05:
                malformed.append(str(number))
                event = rng.choice(_MALFORMED)
            yield spoiled(rng, event) if chance > 0.9 else event | {"event_id": str(number)}
            await asyncio.sleep(rng.choice([0, 0, 0.002, 0.02]))
        yield {"type": "input_audio_buffer.clear"}

    referee = await hold_call(services, script)
    assert referee.open == set()
    errors = [event["error"] for event in of(referee.events, "error")]
    answered = Counter(error["event_id"] for error in errors)
    assert all(answered[event_id] == 1 for event_id in malformed)
    assert "internal_error" not in json.dumps(referee.events)
    return referee.events


def not_reached(events):
    endings = {event["response"]["status"] for event in of(events, "response.done")}
    kinds = ("truncated", "arguments.done", "timeout_triggered", "speech_stopped")
    return {"completed", "cancelled", "incomplete", "failed"} - endings | {k for k in kinds if not of(events, k)}


async def test_in_any_order_of_events_all_that_opens_closes_once_and_mistakes_are_answered(caplog):
    async with gateway() as services:
        before, events = asyncio.all_tasks(), []
        # How far a call gets depends on timing, so a slow machine may need more of them to reach everything.
        for first in range(0, 64, 16):
            calls = await asyncio.gather(*(check_random_call(services, first + index) for index in range(16)))
            events += [event for call in calls for event in call]
            if not_reached(events) == set():
                break
        assert not [task for task in asyncio.all_tasks() - before if "realtime/" in repr(task)]
    assert not [
        record for record in caplog.records if record.levelname == "ERROR" and record.name.startswith("gateway")
    ]
    assert not_reached(events) == set()


async def test_a_call_that_has_ended_frees_its_conversation_without_the_collector():
    async def script(referee):
        yield {"type": "conversation.item.create", "item": message("Hello.")}
        yield {"type": "response.create", "response": {"input": [message(ENDLESS)]}}
        yield append(voice() + quiet(0.3))
        yield append(voice() + quiet(0.8))
        while len(of(referee.events, "response.done")) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def conversations():
        return sum(type(each) is MessageItem for each in gc.get_objects())

    async with gateway() as services:
        gc.collect()
        gc.disable()
        try:
            before = conversations()
            await hold_call(services, script)
            assert conversations() <= before
        finally:
            gc.enable()


async def test_audio_is_held_to_the_nesting_limit_like_any_other_event():
    async def script(_):
        yield append(quiet(0.02)) | {"extra": json.loads("[" * 9 + "]" * 9)}

    async with gateway(json_depth=8) as services:
        referee = await hold_call(services, script)
    assert [event["error"]["code"] for event in of(referee.events, "error")] == ["limit_exceeded"]


async def test_a_call_ends_at_its_length_limit():
    async def script(_):
        yield {"type": "response.create", "response": {"input": [message(ENDLESS)]}}
        await asyncio.Event().wait()

    async with gateway(call_s=0.5) as services:
        referee = await hold_call(services, script)
    assert referee.open == set() and of(referee.events, "response.done")
    assert referee.events[-1]["error"]["code"] == "session_expired"


async def test_the_input_buffer_holds_no_more_than_the_length_of_a_call():
    async def script(_):
        yield {"type": "session.update", "session": {"audio": {"input": {"turn_detection": None}}}}
        for seconds in (31, 1):
            yield append(quiet(seconds))

    async with gateway(call_s=30) as services:
        assert (await hold_call(services, script)).events[-1]["error"]["code"] == "limit_exceeded"


async def test_large_items_push_out_the_oldest(monkeypatch):
    monkeypatch.setattr(conversation, "MAX_BYTES", 250)

    async def script(_):
        for name in "abcd":
            yield {"type": "conversation.item.create", "item": message("x" * 100, id=name)}

    async with gateway() as services:
        assert (await hold_call(services, script)).order == ["c", "d"]


async def test_a_client_secret_carries_its_key_and_expires():
    async with gateway() as services:
        caller = RequestContext(services, "req", ApiKey("name", "digest"))
        session = await resolve(caller, Settings())
        lasting, brief = [
            await client_secrets.issue(caller, session, SecretRequest(Expiry(seconds=lasts_s))) for lasts_s in (60, 0)
        ]
        assert (await client_secrets.redeem(services, lasting)).key_sha256 == "digest"
        with pytest.raises(ApiError, match="expired"):
            await client_secrets.redeem(services, brief)
