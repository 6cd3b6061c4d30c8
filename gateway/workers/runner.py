"""Takes jobs through their models: prepares them on side threads, then admits, steps and releases them."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn

from gateway.broker.base import Priority
from gateway.broker.messages import Audio, Chunk, Claimed, Done, Event, Failed, Job, Speak, Token
from gateway.errors import MediaError
from gateway.media.pcm import seconds_of
from gateway.models.base import Model, TaskError
from gateway.telemetry.logs import fields
from gateway.telemetry.metrics import WorkerMetrics
from gateway.workers.calls import Calls
from gateway.workers.device import Device
from gateway.workers.held import Held
from gateway.workers.scheduler import Scheduler, Ticket, standard_places

# For each model, so that a few long videos do not hold up another model's short jobs.
_PREPARE_THREADS = 4

logger = logging.getLogger(__name__)
job_logger = logging.getLogger("gateway.jobs")


class Runner:
    """Lives on the event loop, and touches a model's slots only between its steps."""

    def __init__(
        self,
        models: dict[str, Model[Any]],
        device: Device,
        metrics: WorkerMetrics,
        report: Callable[[str, list[Chunk]], None],
    ) -> None:
        """`report` takes an API process's id, and all that is new for it."""
        self.scheduler = Scheduler({name: model.info.max_jobs for name, model in models.items()})
        self.changed = asyncio.Event()
        """Set whenever the scheduler may have room that it did not have."""
        self.step_started: float | None = None
        self._models = models
        self._device = device
        self._metrics = metrics
        self._report = report
        self._side_threads = {name: device.threads(_PREPARE_THREADS, "prepare") for name in models}
        self._jobs: dict[str, Held] = {}
        self._to_release: list[Held] = []
        self._unreported: defaultdict[str, list[Chunk]] = defaultdict(list)
        self._work = asyncio.Event()
        self._calls = Calls(metrics, self._fail)

    def jobs(self) -> list[Job]:
        return [held.job for held in self._jobs.values()]

    def calls(self, model: str) -> int:
        return sum(held.is_call and held.job.model == model for held in self._jobs.values())

    def start(self, job: Job, lane: Priority) -> None:
        ticket = Ticket(job.model, lane, job.credit, isinstance(job.task, Speak), job.alone)
        held = self._jobs[job.id] = Held(job, self._models[job.model], ticket, job.credit)
        self.scheduler.add(ticket, job.lead_s, time.monotonic())
        held.preparing = self._side_threads[job.model].submit(held.model.prepare, job.task, job.tenant)
        asyncio.wrap_future(held.preparing).add_done_callback(lambda future: self._prepared(held, future))
        self._emit(held, [Claimed()])
        self._flush()

    def cancel(self, job: str) -> None:
        if held := self._jobs.get(job):
            self._end(held, "cancelled")

    def abandon(self, reason: str) -> None:
        """Fails every job in a way that lets another worker take it over."""
        for held in list(self._jobs.values()):
            self._emit(held, [Failed(reason, "worker_lost", "worker")])
        self._flush()

    def grant(self, job: str, total: int) -> None:
        if (held := self._jobs.get(job)) and total > held.credit:
            held.ticket.credit += total - held.credit
            held.credit = total
            self._work.set()

    def feed(self, job: str, pcm: bytes) -> None:
        if (held := self._jobs.get(job)) and self._calls.hear(held, pcm, time.monotonic()):
            self._work.set()

    async def run(self, step_thread: ThreadPoolExecutor) -> NoReturn:
        loop = asyncio.get_running_loop()
        for model in self._models.values():
            model.wake = lambda: loop.call_soon_threadsafe(self._work.set)
        try:
            while True:
                self._work.clear()
                batch = self._next_batch()
                self._flush()
                if batch:
                    await self._step(batch, step_thread)
                elif not self._to_release:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(self._calls.until_tick_s(time.monotonic())):
                            await self._work.wait()
        finally:
            for threads in self._side_threads.values():
                threads.shutdown(wait=False, cancel_futures=True)

    def _prepared(self, held: Held, future: asyncio.Future[Any]) -> None:
        if future.cancelled():
            return
        if error := future.exception():
            self._fail([held], error)
            self._flush()
        else:
            held.slot, held.preparing = future.result(), None
            self._work.set()

    def _next_batch(self) -> list[Held]:
        while self._to_release:
            held = self._to_release.pop()
            held.model.release(held.slot)
        self._admit()
        now = time.monotonic()
        self._calls.keep_time(now)
        ready = {held.ticket: held for held in self._jobs.values() if held.admitted and held.model.can_step(held.slot)}
        batch = [ready[ticket] for ticket in self.scheduler.pick(ready.__contains__, now)]
        if not self._calls.allow(batch, now):
            return []
        return batch if batch and batch[0].model.batches else batch[:1]

    def _admit(self) -> None:
        """In order of urgency. None passes a job that has to wait, or a large one might wait for ever."""
        waiting = [held for held in self._jobs.values() if not held.admitted and not held.preparing]
        if not waiting:
            return
        running = Counter(held.model for held in self._jobs.values() if held.admitted)
        standard = Counter(held.model for held in self._jobs.values() if held.admitted and not held.job.live)
        full: set[Model[Any]] = set()
        for held in sorted(waiting, key=lambda held: held.ticket.deadline):
            model = held.model
            if model in full and not held.is_call:
                continue
            # The lanes claim at the same time, so together they can take a job or two too many.
            if not held.job.live and standard[model] >= standard_places(model.info.max_jobs):
                continue
            try:
                held.admitted = running[model] < model.info.max_jobs and model.admit(held.slot)
                if held.admitted:
                    running[model] += 1
                    standard[model] += not held.job.live
                else:
                    full.add(model)
                    if held.is_call:
                        self._emit(held, [Failed("The worker has no free seat.", "rate_limit_exceeded", "worker")])
            except Exception as error:
                self._fail([held], error)

    async def _step(self, batch: list[Held], thread: ThreadPoolExecutor) -> None:
        model, name = batch[0].model, batch[0].job.model
        started = self.step_started = time.monotonic()
        try:
            made = await asyncio.get_running_loop().run_in_executor(thread, model.step, [held.slot for held in batch])
        except Exception as error:
            self._fail(batch, error)
            self._device.check()
            return
        finally:
            self.step_started = None
        now = time.monotonic()
        stepped = {held: events for held in batch if (events := made.get(held.slot)) is not None}
        for held, events in stepped.items():
            self._emit(held, events)
        # The results leave before the books are done, which takes a while for many streams.
        self._flush()
        await asyncio.sleep(0)
        self._metrics.step_time.labels(name).observe(now - started)
        self._metrics.batch_size.labels(name).observe(len(made))
        self._calls.stepped(batch, now - started, now)
        for held, events in stepped.items():
            self._record(held, events, now)

    def _record(self, held: Held, events: list[Event], now: float) -> None:
        if not held.ticket.started:
            self.changed.set()
        audio_s, tokens = 0.0, 0
        for event in events:
            if isinstance(event, Audio):
                audio_s += seconds_of(event.pcm) / held.job.speed
            tokens += isinstance(event, Token)
        self.scheduler.record(held.ticket, events=len(events), tokens=tokens, audio_s=audio_s, now=now)

    def _fail(self, batch: list[Held], error: BaseException) -> None:
        if len(batch) == 1 and isinstance(error, TaskError | MediaError):
            failure = Failed(error.message, error.code, "request", getattr(error, "param", None))
        else:
            logger.error("Jobs failed: %s", ", ".join(held.job.id for held in batch), exc_info=error)
            message = f"Model {batch[0].job.model!r} failed with {type(error).__name__}. The server's log has more."
            failure = Failed(message, "model_error", "step")
        for held in batch:
            self._emit(held, [failure])

    def _emit(self, held: Held, events: Iterable[Event]) -> None:
        for event in events:
            if self._jobs.get(held.job.id) is not held:
                return
            self._unreported[held.job.api].append(Chunk(held.job.id, held.sequence, event))
            held.sequence += 1
            if isinstance(event, (Done, Failed)):
                self._end(held, "done" if isinstance(event, Done) else "failed")

    def _end(self, held: Held, outcome: str) -> None:
        del self._jobs[held.job.id]
        self.scheduler.remove(held.ticket)
        self._calls.forget(held)
        self._metrics.ended.labels(held.job.model, outcome).inc()
        details = fields(request_id=held.job.id.partition(".")[0], model=held.job.model, outcome=outcome)
        job_logger.info("Job %s ended.", held.job.id, extra=details)
        if held.preparing:
            held.preparing.cancel()
        if held.admitted:
            self._to_release.append(held)
        self._work.set()
        self.changed.set()

    def _flush(self) -> None:
        while self._unreported:
            self._report(*self._unreported.popitem())
