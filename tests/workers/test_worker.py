"""A real worker and the API's pipelines, on one event loop."""

import asyncio
import time
import tomllib
from contextlib import aclosing, asynccontextmanager, closing

import msgspec
import pytest

from gateway.broker.memory import MemoryBroker
from gateway.broker.messages import Audio, Speak
from gateway.config import Config, complete
from gateway.pipelines.context import RequestContext, Services
from gateway.pipelines.retries import TaskStream
from gateway.pipelines.speech.reading import SpeechOptions
from gateway.pipelines.speech.speak import speak
from gateway.pipelines.speech.voices import ResolvedVoices
from gateway.telemetry.metrics import WorkerMetrics
from gateway.text.script import ScriptLine
from gateway.workers.device import Device
from gateway.workers.loader import ModelLoader
from gateway.workers.scheduler import Scheduler
from gateway.workers.worker import Worker
from tests.fakes import WORD_S

pytestmark = pytest.mark.anyio

# The lease is so long that no roster is read by the clock.
CONFIG = """
serve = ["voice"]
models.voice = { family = "tests.fakes", task = "speech", max_jobs = 4, info = { native_speed = false } }
queue.lease_s = 600
"""


@pytest.fixture
async def services():
    services = Services(complete(msgspec.convert(tomllib.loads(CONFIG), Config)), MemoryBroker())
    async with services.running():
        await asyncio.sleep(0.05)
        yield services


@asynccontextmanager
async def announced_worker(services):
    config, device = services.config, Device("cpu")
    models = {"voice": ModelLoader.of("voice", config).load("cpu", None)}
    worker = Worker(services.broker, models, device, config.queue, WorkerMetrics(), announce_metrics=False)
    with device.threads(1, "step") as thread:
        task = asyncio.create_task(worker.run(thread, asyncio.Event()))
        try:
            async with asyncio.timeout(20):
                while not worker.connected:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                yield
        finally:
            task.cancel()
            await asyncio.wait([task])


def endless(services, *, live=False, follow_up=False):
    caller = RequestContext(services, f"req_{time.monotonic_ns()}", live=live)
    return closing(TaskStream(caller, "voice", lambda: Speak("[endless]", "ann"), follow_up=follow_up))


async def test_a_worker_is_used_as_soon_as_it_has_announced_itself(services):
    async with announced_worker(services):
        assert not services.registry.is_ready("voice")
        with endless(services) as run:
            assert isinstance(await anext(run), Audio)


async def test_lanes_that_claim_at_the_same_time_leave_the_place_that_is_kept_for_calls(services):
    async with announced_worker(services):
        await services.dispatcher.refresh()
        with endless(services) as first, endless(services) as second, endless(services) as third:
            for run in (first, second, third):
                await anext(run)
            with endless(services, follow_up=True) as late, endless(services, live=True) as call:
                await late.start()
                await asyncio.sleep(0.1)
                assert isinstance(await anext(call), Audio)
                first.close()
                assert isinstance(await anext(late), Audio)


async def test_a_listeners_lead_is_reckoned_in_stretched_audio(services, monkeypatch):
    recorded_s, record = [], Scheduler.record

    def noting(self, entry, **made):
        recorded_s.append(made["audio_s"])
        record(self, entry, **made)

    monkeypatch.setattr(Scheduler, "record", noting)
    async with announced_worker(services):
        await services.dispatcher.refresh()
        delivery = SpeechOptions(ResolvedVoices(services.registry.speech("voice"), ["ann"]), speed=4)
        async with aclosing(
            speak(RequestContext(services, "req"), [ScriptLine(0, "One two three four.")], delivery)
        ) as events:
            async for _ in events:
                pass
    assert sum(recorded_s) == pytest.approx(4 * WORD_S / 4)
