"""Models that load when they are needed, unload when they are idle, and take turns if they do not fit together.

A worker claims such a model's jobs as it does any other's. A model is never unloaded while it has a job.
"""

import asyncio
import itertools
import logging
import time
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gateway.broker.messages import Event, ModelInfo, ModelState, Task
from gateway.engine.fallbacks import FALLBACKS
from gateway.errors import SetupError
from gateway.runners.base import Runner, RunnerStats
from gateway.workers.loader import ModelLoader, RandomWeights
from gateway.workers.model_process import ModelProcess, ProcessEnded

# A model that failed to load is shown as down for this long, or until a request loads it.
_DOWN_S = 30
# A call says every second that it is open. That keeps a model for this long however short its `idle_s`, and loading
# ahead never pushes out a model that was wanted this lately.
_RECENT_S = 5

logger = logging.getLogger(__name__)


class LoadError(Exception):
    """A model could not be loaded for a job. The message goes to the client, in a 503."""


@dataclass(eq=False)
class _Slot:
    """A handle on a slot that lives in the model's process."""

    process: ModelProcess
    number: int


class OnDemandRunner(Runner[_Slot]):
    """Stands for a runner in a `ModelProcess`. A job calls `pin` before `prepare`, and `unpin` when it has ended."""

    def __init__(
        self,
        loader: ModelLoader,
        info: ModelInfo,
        size_bytes: int,
        random_weights: RandomWeights,
        memory: "SharedMemory",
    ) -> None:
        self.name = loader.name
        self.info = info
        self.size_bytes = size_bytes
        self.jobs: set[str] = set()
        self.used_at = self._expected_at = 0.0
        self.is_leaving = False
        """Whether another model waits for its memory, so that its new jobs wait for its next turn."""
        self.process: ModelProcess | None = None
        self._loader = loader
        self._random_weights = random_weights
        self._memory = memory
        self._loading: asyncio.Task[str] | None = None
        self._waiting: set[str] = set()
        self._turn: asyncio.Task[str] | None = None
        self._loading_ahead: asyncio.Task[None] | None = None
        self._failure, self._failed_at = "", 0.0
        self._numbers = itertools.count()
        self._dropped: deque[int] = deque()
        self._steppable: set[int] = set()
        self._may_have_changed = self._was_woken = False
        self._stats = RunnerStats()
        memory.models.append(self)

    @property
    def state(self) -> ModelState:
        if not (self.process and self._loading):
            return "asleep"
        return "awake" if self._loading.done() else "loading"

    async def pin(self, job: str) -> None:
        """Returns once the model is loaded, and keeps it so. Raises `LoadError`."""
        if self.process and self.process.ended.done():
            self.unload("its process has ended")
        if self.process and not self.is_leaving:
            self.jobs.add(job)
        else:
            self._waiting.add(job)
            self._turn = self._turn or asyncio.create_task(self._load_when_room())
            if failure := await asyncio.shield(self._turn):
                raise LoadError(failure)
        assert self._loading
        if failure := await asyncio.shield(self._loading):
            raise LoadError(failure)

    def unpin(self, job: str) -> None:
        """Notes that a job has ended or stopped waiting, so that it no longer keeps the model loaded."""
        self._waiting.discard(job)
        if self._turn and not self._waiting:
            self._turn.cancel()
            self._turn = None
        if job in self.jobs:
            self.jobs.remove(job)
            self.used_at = time.monotonic()
            self._memory.changed.set()

    def expect_job(self) -> None:
        """Keeps the model loaded, or starts to load it, because a job is likely to come."""
        self.used_at = self._expected_at = time.monotonic()
        if not (self.process or self.problem or self._loading_ahead):
            self._loading_ahead = asyncio.create_task(self._load_ahead())

    def unload(self, reason: str) -> None:
        if process := self.process:
            self.process, self.is_leaving, self._stats = None, False, RunnerStats()
            self._memory.free(process)
            logger.info("Unloaded %s: %s.", self.name, reason)

    def tidy(self) -> None:
        """Unloads the model if it is idle or its process has ended, or else fetches its figures.

        Called every second or so.
        """
        now = time.monotonic()
        self.problem = self._failure if now - self._failed_at < _DOWN_S else ""
        if self.state != "awake" or not self.process:
            return
        if self.process.ended.done():
            self.unload("its process has ended")
        elif not self.jobs and now - self.used_at > self._loader.idle_s and now - self._expected_at > _RECENT_S:
            self.unload(f"it has been idle for {self._loader.idle_s:g} s")
        else:
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            self.process.call("stats", dropped).add_done_callback(self._store_stats)

    def prepare(self, task: Task, tenant: str) -> _Slot:
        if not (process := self.process):
            raise ProcessEnded("Its process has ended.")
        slot = _Slot(process, next(self._numbers))
        weakref.finalize(slot, self._dropped.append, slot.number)
        process.call("prepare", slot.number, task, tenant).result()
        return slot

    def admit(self, slot: _Slot) -> bool:
        return bool(self._call_on_slot(slot, "admit"))

    def feed(self, slot: _Slot, pcm: bytes) -> None:
        with suppress(ProcessEnded):
            self._call_on_slot(slot, "feed", pcm)

    def release(self, slot: _Slot) -> None:
        with suppress(ProcessEnded):
            self._call_on_slot(slot, "release")

    def can_step(self, slot: _Slot) -> bool:
        """Whether the slot can step. One whose process has ended can, so that the step fails it."""
        if not slot.process.ended.done() and (self._may_have_changed or self._was_woken):
            self._may_have_changed = self._was_woken = False
            with suppress(ProcessEnded):
                self._steppable = slot.process.call("steppable").result()
        return slot.number in self._steppable or slot.process.ended.done()

    def step(self, slots: Sequence[_Slot]) -> dict[_Slot, list[Event]]:
        process = slots[0].process
        own = {slot.number: slot for slot in slots if slot.process is process}
        self._may_have_changed = True
        made, self._steppable = process.call("step", list(own)).result()
        self._may_have_changed = False
        return {own[number]: events for number, events in made.items()}

    def stats(self) -> RunnerStats:
        return self._stats

    def close(self) -> None:
        if self._loading_ahead:
            self._loading_ahead.cancel()
        self.unload("it is no longer served")

    def _call_on_slot(self, slot: _Slot, method: str, *arguments: object) -> Any:
        """Calls the runner's `method` on a slot, which may change the slots that can step."""
        self._may_have_changed = True
        return slot.process.call(method, slot.number, *arguments).result()

    def _woken(self) -> None:
        """Passes on the child runner's news that a slot may be able to step."""
        self._was_woken = True
        self.wake()

    def _store_stats(self, result: Future[tuple[RunnerStats, list[str]]]) -> None:
        if not result.exception() and self.process:
            self._stats, fallbacks = result.result()
            FALLBACKS.update(fallbacks)

    async def _load_when_room(self) -> str:
        """Starts the load once there is room, for all the jobs that then wait. Returns why it could not."""
        try:
            await self._memory.wait_for_room(self)
        except TimeoutError:
            self._turn = None
            return f"Model {self.name!r} does not fit beside the others, which stayed busy for all of `queue.wait_s`."
        self.jobs, self._waiting, self._turn = self.jobs | self._waiting, set(), None
        if not self.process:
            self.process = ModelProcess(self._memory.device, self._woken)
            self._loading = asyncio.create_task(self._load(self.process))
        return ""

    async def _load_ahead(self) -> None:
        """Loads the model before any job needs it, if that pushes out nothing in use."""
        try:
            with suppress(LoadError):
                if self._memory.fits_without_disruption(self):
                    await self.pin("")
        finally:
            self.unpin("")
            self._loading_ahead = None

    async def _load(self, process: ModelProcess) -> str:
        """Loads the model in its process. Returns why that failed, if it did."""
        try:
            loaded = process.call("load", self._loader, self._random_weights)
            self.info, self.batches = await asyncio.wrap_future(loaded)
        except Exception as error:
            if process is not self.process:
                return f"Model {self.name!r} was unloaded."
            cause = str(error) if isinstance(error, SetupError | ProcessEnded) else "The server's log has more."
            logger.error("%s did not load. %s", self.name, cause)
            self.problem = self._failure = "it did not load when it was last needed"
            self._failed_at = time.monotonic()
            self.unload("it did not load")
            return f"Model {self.name!r} did not load. {cause}"
        process.ended.add_done_callback(lambda _: process is self.process and self.wake())
        self.problem, self._failure, self.used_at = "", "", time.monotonic()
        return ""


class SharedMemory:
    """The part of a device's memory that its on-demand models share."""

    def __init__(self, device: str, size_bytes: int, wait_s: float) -> None:
        self.device = device
        self.models: list[OnDemandRunner] = []
        self.changed = asyncio.Event()
        self._size_bytes = size_bytes
        self._wait_s = wait_s
        self._turn = asyncio.Lock()
        self._ending: set[ModelProcess] = set()

    async def wait_for_room(self, model: OnDemandRunner) -> None:
        """Unloads other models as they fall idle, until `model` fits.

        Those who ask first go first. The caller must take the room before it next awaits anything.
        """
        async with asyncio.timeout(self._wait_s), self._turn:
            try:
                await self._make_room(model)
            finally:
                for each in self.models:
                    each.is_leaving = False

    def fits_without_disruption(self, model: OnDemandRunner) -> bool:
        """Whether loading it would push out nothing that is in use."""
        now, leaving = time.monotonic(), self._to_evict_for(model)
        return not self._turn.locked() and all(not each.jobs and now - each.used_at > _RECENT_S for each in leaving)

    def free(self, process: ModelProcess) -> None:
        """Kills a model's process. Its memory counts as taken until it has ended."""
        self._ending.add(process)
        asyncio.wrap_future(process.kill()).add_done_callback(lambda _: self._freed(process))

    def _freed(self, process: ModelProcess) -> None:
        self._ending.remove(process)
        self.changed.set()

    async def _make_room(self, model: OnDemandRunner) -> None:
        """Unloads the models that are in the way, each as soon as it has no job."""
        while not model.process and ((leaving := self._to_evict_for(model)) or self._ending):
            self.changed.clear()
            for each in self.models:
                each.is_leaving = each in leaving
            if idle := next((each for each in leaving if not each.jobs), None):
                idle.unload(f"{model.name} needs its memory")
            else:
                await self.changed.wait()

    def _to_evict_for(self, model: OnDemandRunner) -> list[OnDemandRunner]:
        """The models that would have to leave: idle ones before busy ones, and the least recently used first."""
        staying = [each for each in self.models if each.process and each.size_bytes]
        staying.sort(key=lambda each: (bool(each.jobs), each.used_at))
        leaving = []
        while staying and sum(each.size_bytes for each in [model, *staying]) > self._size_bytes:
            leaving.append(staying.pop(0))
        return leaving
