"""What pipelines are given: the API process's shared parts, and who is asking."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ParamSpec, TypeVar

import numpy as np
from prometheus_client import Histogram

from gateway.broker.base import Broker
from gateway.broker.dispatcher import Dispatcher
from gateway.broker.messages import EarlierSpeech
from gateway.config import Config
from gateway.config.cpus import usable_cpus
from gateway.config.keys import ANONYMOUS, ApiKey
from gateway.errors import ApiError, MediaError
from gateway.media import vad
from gateway.media.fetch import Fetcher
from gateway.media.smart_turn import SmartTurn, locate_model
from gateway.pipelines.registry import ModelRegistry
from gateway.storage.backends import FolderVoiceStorage, VoiceStorage
from gateway.storage.voices import CustomVoices
from gateway.telemetry.metrics import ApiMetrics
from gateway.text.readings import load_readings
from gateway.threads import FairThreadPool, Owner

P = ParamSpec("P")
R = TypeVar("R")

logger = logging.getLogger(__name__)


_current_owner: ContextVar[Owner] = ContextVar("current_owner")


class ThreadPool:
    """Threads for work that would hold up the event loop. Bad media comes out as an `ApiError`.

    Work takes the turn of the `RequestContext` that the calling task made or inherited. Give it in short pieces.
    """

    def __init__(self, name: str, threads_per_key: int) -> None:
        self._threads = FairThreadPool(min(8, threads_per_key), name)

    async def run(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return await asyncio.wrap_future(self._submit(partial(function, *args, **kwargs)))
        except MediaError as error:
            raise ApiError.from_media(error) from None

    def start(self, work: Callable[[], object]) -> None:
        """Starts work without waiting, as a task that is being cancelled must. After `close` it does nothing."""
        with suppress(RuntimeError):
            self._submit(work)

    def close(self) -> None:
        self._threads.close()

    def _submit(self, work: Callable[[], R]) -> Future[R]:
        return self._threads.submit(_current_owner.get(Owner()), work)


class Services:
    """What all of an API process's requests share: configuration, broker, registry, storage and thread pools."""

    def __init__(self, config: Config, broker: Broker, storage: VoiceStorage | None = None) -> None:
        self.config = config
        self.broker = broker
        self.metrics = ApiMetrics()
        self.dispatcher = Dispatcher(broker, config.queue, self.metrics)
        self.registry = ModelRegistry(config, self.dispatcher)
        storage = storage or FolderVoiceStorage()
        self.voices, self.recordings = CustomVoices(storage, config.limits.voices), storage.recordings
        self._unfinished: set[asyncio.Task[None]] = set()
        cpus = max(2, usable_cpus())
        self.decoding = ThreadPool("decode", cpus)
        """For clients' files and other work whose size they choose."""
        self.scanning = ThreadPool("scan", cpus // 2)
        """For finding the speech in recordings. That can take minutes, so a key gets half of the processors at most."""
        self.streaming = ThreadPool("stream", cpus)
        """For encoding and voice detection: short work that a listener is waiting for."""
        self.turn_model: SmartTurn | None = None
        self.fetcher = Fetcher(
            max_bytes=int(config.fetch.max_mb * 1e6),
            timeout_s=config.fetch.timeout_s,
            allowed_networks=config.fetch.allowed_networks,
        )
        self.transcripts: OrderedDict[tuple[str, str, str], str] = OrderedDict()
        """Recent chat recordings' words, by tenant, transcriber and digest, since each turn sends them all again."""

    def with_config(self, config: Config, retired: frozenset[str]) -> "Services":
        """A copy for the requests that come after a reload. All but the configuration and the registry is shared."""
        changed = copy(self)
        changed.config, changed.registry = config, ModelRegistry(config, self.dispatcher, retired)
        return changed

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Warms up, keeps the background tasks going while the block runs, and then shuts down."""
        await self.streaming.run(vad.VoiceDetector().push, np.zeros(vad.FRAME_SAMPLES, np.float32))
        await self.streaming.run(load_readings, "en", "US")
        self.decoding.start(self._load_turn_model)
        await self.dispatcher.refresh()
        try:
            async with asyncio.TaskGroup() as group:
                work = self.dispatcher.run(), self.metrics.watch_loop_lag(), self._delete_expired_recordings()
                tasks = [group.create_task(each) for each in work]
                yield
                if self._unfinished:
                    await asyncio.wait(self._unfinished, timeout=self.config.queue.drain_s)
                for task in tasks:
                    task.cancel()
        finally:
            await self.fetcher.close()
            for pool in (self.decoding, self.scanning, self.streaming):
                pool.close()

    def finish_later(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs work that outlives its request. A shutdown waits for it as long as for a request."""
        self._unfinished.add(task := asyncio.create_task(work))
        task.add_done_callback(self._unfinished.discard)

    async def _delete_expired_recordings(self) -> None:
        while True:
            with suppress(OSError):
                await self.recordings.delete_expired()
            await asyncio.sleep(600)

    def _load_turn_model(self) -> None:
        """Loads the model that tells whether a caller has finished.

        It may have to be downloaded, and calls work without it, so the server does not wait.
        """
        try:
            self.turn_model = SmartTurn(locate_model())
        except Exception as error:
            logger.warning("Smart Turn did not load (%s), so semantic_vad goes by words alone.", type(error).__name__)


class DeferredMetrics:
    """The timings and usage of a reply that may be thrown away. They count only once it is released to its listener."""

    def __init__(self) -> None:
        self.released = False
        self.held: list[Callable[[], None]] = []

    def release(self) -> None:
        """Records all that was held back, now that the reply is wanted."""
        self.released = True
        while self.held:
            self.held.pop()()


@dataclass(frozen=True)
class RequestContext:
    """Who is asking, and the services to answer with, for one request or one turn of a call.

    A call makes each turn's with `replace`.
    """

    services: Services
    request_id: str
    key: ApiKey = ANONYMOUS
    live: bool = False
    started: float = field(default_factory=time.monotonic)
    last_workers: dict[str, str] = field(default_factory=dict)
    """By model. A call's next job tries the same worker first, since it holds the prefix."""
    designed_speech: dict[tuple[str, str, str | None, int], EarlierSpeech] = field(default_factory=dict)
    """What keeps a designed voice, by model, voice, description and speaker. A call's turns share one."""
    timings: DeferredMetrics | None = None
    usage: dict[str, dict[str, float]] = field(default_factory=dict)
    """By model, for the log. A call's turns share one."""

    def __post_init__(self) -> None:
        # Here, so that no route, transport or listener can forget to say whose turn its work in the pools takes.
        _current_owner.set(Owner(self.key.name, self.live))

    @property
    def tenant(self) -> str:
        return self.key.tenant

    def record_time(self, histogram: Histogram) -> None:
        """Records how long it has been since the request."""
        self.once_released(partial(histogram.observe, time.monotonic() - self.started))

    def once_released(self, record: Callable[[], None]) -> None:
        """Calls `record` now or, for a speculative reply, once it is released to its listener."""
        if self.timings and not self.timings.released:
            self.timings.held.append(record)
        else:
            record()

    def record_real_time_factor(self, model: str, waited_s: float, audio_s: float) -> None:
        """Records the time spent waiting for `model`, over the length of the audio that it made or heard."""
        if audio_s:
            self.services.metrics.real_time_factor.labels(model).observe(waited_s / audio_s)

    def may_use(self, model: str) -> bool:
        """Whether the API key may use `model`: the one that would run, whichever alias or cascade led to it."""
        return self.key.models is None or model in self.services.registry.expand(self.key.models)

    def check_model(self, model: str) -> None:
        """Raises a 403 unless the API key may use `model`."""
        if not self.may_use(model):
            allowed = ", ".join(self.key.models or ["none"])
            message = f"This API key may not use model {model!r}. It may use: {allowed}."
            raise ApiError(message, "model_not_allowed", status=403, param="model")
