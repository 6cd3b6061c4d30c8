"""Takes jobs through their runners: prepares them on side threads, then admits, steps and releases them."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from gateway.broker.admission import Priority
from gateway.broker.messages import Audio, Chunk, Claimed, Done, Event, Failed, Job, Token
from gateway.errors import MediaError
from gateway.media.pcm import seconds_of
from gateway.runners.base import Runner, TaskError
from gateway.telemetry.logs import fields
from gateway.telemetry.metrics import WorkerMetrics
from gateway.threads import Owner
from gateway.workers.device import Device
from gateway.workers.model_process import ProcessEnded
from gateway.workers.on_demand import LoadError, OnDemandRunner
from gateway.workers.running_job import RunningJob
from gateway.workers.scheduler import Scheduler
from gateway.workers.ticker import Ticker

# For each model and key, so that a few long videos do not hold up another's short jobs.
_PREPARE_THREADS = 4
# After running out of memory, a model's limit on jobs doubles this often until it is back.
_RECOVERY_S = 60

logger = logging.getLogger(__name__)
job_logger = logging.getLogger("gateway.jobs")


class Executor:
    """Runs a worker's jobs on their models, one step at a time.

    It lives on the event loop, and touches a runner's slots only between its steps.
    """

    def __init__(
        self,
        runners: dict[str, Runner[Any]],
        device: Device,
        metrics: WorkerMetrics,
        report: Callable[[str, list[Chunk]], None],
    ) -> None:
        """`report` takes an API process's id, and all that is new for it."""
        self.scheduler = Scheduler[RunningJob]({name: runner.info.max_jobs for name, runner in runners.items()})
        self.changed = asyncio.Event()
        """Set whenever the scheduler may have room that it did not have."""
        self.step_started: float | None = None
        self._runners = runners
        self._device = device
        self._metrics = metrics
        self._report = report
        self._side_threads = {name: device.fair_threads(_PREPARE_THREADS, "prepare") for name in runners}
        self._jobs: dict[str, RunningJob] = {}
        self._to_release: list[RunningJob] = []
        self._unreported: defaultdict[str, list[Chunk]] = defaultdict(list)
        self._work = asyncio.Event()
        self._recoveries: dict[str, asyncio.TimerHandle] = {}
        self._ticker = Ticker(metrics, self._fail)

    def jobs(self) -> list[Job]:
        return [running.job for running in self._jobs.values()]

    def calls(self, model: str) -> int:
        """How many duplex calls the model holds."""
        return sum(running.is_call and running.model == model for running in self._jobs.values())

    def start(self, job: Job, lane: Priority) -> None:
        """Takes on a job that was claimed from the queue of priority `lane`, and tells its API process."""
        running = self._jobs[job.id] = RunningJob(job, self._runners[job.model], lane)
        self.scheduler.add(running, job.lead_s, time.monotonic())
        running.preparing = asyncio.create_task(self._prepare(running))
        self._emit(running, [Claimed()])
        self._flush()

    def cancel(self, job: str) -> None:
        if running := self._jobs.get(job):
            self._end(running, "cancelled")

    def abandon(self, reason: str) -> None:
        """Fails every job in a way that lets another worker take it over."""
        for running in list(self._jobs.values()):
            self._emit(running, [Failed(reason, "worker_lost", "worker")])
        self._flush()

    def grant(self, job: str, total: int) -> None:
        """Raises to `total` the number of events that the job may send."""
        if (running := self._jobs.get(job)) and total > running.job.credit:
            running.credit += total - running.job.credit
            running.job.credit = total
            self._work.set()

    def feed(self, job: str, pcm: bytes) -> None:
        """Buffers a duplex call's input audio for its next ticks."""
        if (running := self._jobs.get(job)) and self._ticker.feed(running, pcm, time.monotonic()):
            self._work.set()

    async def run(self, step_thread: ThreadPoolExecutor) -> NoReturn:
        """Steps the most urgent batch again and again, and sleeps while there is none."""
        loop = asyncio.get_running_loop()
        for runner in self._runners.values():
            runner.wake = lambda: loop.call_soon_threadsafe(self._work.set)
        try:
            while True:
                self._work.clear()
                batch = self._next_batch()
                self._flush()
                if batch:
                    await self._step(batch, step_thread)
                elif not self._to_release:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(self._ticker.until_tick_s(time.monotonic())):
                            await self._work.wait()
        finally:
            for threads in self._side_threads.values():
                threads.close()

    async def _prepare(self, running: RunningJob) -> None:
        """Makes the job's slot on a side thread, after loading its model if that is on demand."""
        job, runner = running.job, running.runner
        try:
            if isinstance(runner, OnDemandRunner):
                await runner.pin(job.id)
                if job.model not in self._recoveries:
                    self.scheduler.max_jobs[job.model] = runner.info.max_jobs
            prepare = partial(runner.prepare, job.task, job.tenant)
            prepared = self._side_threads[job.model].submit(Owner(job.owner, job.live), prepare)
            running.slot, running.preparing = await asyncio.wrap_future(prepared), None
            self._work.set()
        except Exception as error:
            running.preparing = None
            self._fail([running], error)
            self._flush()

    def _next_batch(self) -> list[RunningJob]:
        """Releases ended jobs, admits waiting ones, and returns those to step next."""
        while self._to_release:
            running = self._to_release.pop()
            running.runner.release(running.slot)
            _unpin_model(running)
        self._admit()
        now = time.monotonic()
        self._ticker.tick_if_due(now)
        batch = self.scheduler.pick(lambda each: each.admitted and each.runner.can_step(each.slot), now)
        if not self._ticker.allows_step(batch, now):
            return []
        return batch if batch and batch[0].runner.batches else batch[:1]

    def _admit(self) -> None:
        """Gives slots to prepared jobs. A call that does not fit is refused, since it cannot wait."""
        waiting = [running for running in self._jobs.values() if not running.admitted and not running.preparing]
        for refused in self.scheduler.admit(waiting, self._reserve):
            if refused.is_call:
                self._emit(refused, [Failed("The worker has no free seat.", "rate_limit_exceeded", "worker")])

    def _reserve(self, running: RunningJob) -> bool:
        """Asks the runner for the job's memory. False if there is none."""
        try:
            return running.runner.admit(running.slot)
        except Exception as error:
            self._fail([running], error)
            return False

    async def _step(self, batch: list[RunningJob], thread: ThreadPoolExecutor) -> None:
        """Runs one step of the batch on `thread`, and reports its events or its failure."""
        runner, name = batch[0].runner, batch[0].model
        started = self.step_started = time.monotonic()
        try:
            made = await asyncio.get_running_loop().run_in_executor(thread, runner.step, [each.slot for each in batch])
        except Exception as error:
            if _is_out_of_memory(error):
                self._back_off_after_oom(batch)
            else:
                self._fail(batch, error)
            error.__traceback__ = None  # Its frames hold the step's tensors.
            self._device.check()
            return
        finally:
            self.step_started = None
        now = time.monotonic()
        stepped = {running: events for running in batch if (events := made.get(running.slot)) is not None}
        for running, events in stepped.items():
            self._emit(running, events)
        # The results leave before the books are done, which takes a while for many streams.
        self._flush()
        await asyncio.sleep(0)
        self._metrics.step_time.labels(name).observe(now - started)
        self._metrics.batch_size.labels(name).observe(len(made))
        self._ticker.record_step(batch, now - started, now)
        for running, events in stepped.items():
            self._record(running, events, now)

    def _back_off_after_oom(self, batch: list[RunningJob]) -> None:
        """Halves the model's limit on jobs for a while, and has the step's spoilt jobs start again."""
        name, limits = batch[0].model, self.scheduler.max_jobs
        limits[name] = max(1, min(limits[name], len(batch)) // 2)
        logger.warning("A step of %s ran out of memory with %d jobs. It now takes %d.", name, len(batch), limits[name])
        self._metrics.out_of_memory.labels(name).inc()
        if earlier := self._recoveries.get(name):
            earlier.cancel()
        self._recoveries[name] = asyncio.get_running_loop().call_later(_RECOVERY_S, self._raise_job_limit, name)
        for running in batch:
            self._emit(running, [Failed("The worker ran out of memory.", "out_of_memory", "worker")])

    def _raise_job_limit(self, name: str) -> None:
        """Doubles a limit that was lowered for lack of memory, and does so again later until it is back."""
        if name not in self._runners:
            return
        limits, most = self.scheduler.max_jobs, self._runners[name].info.max_jobs
        limits[name] = min(most, 2 * limits[name])
        if limits[name] < most:
            self._recoveries[name] = asyncio.get_running_loop().call_later(_RECOVERY_S, self._raise_job_limit, name)
        self.changed.set()
        self._work.set()

    def _record(self, running: RunningJob, events: list[Event], now: float) -> None:
        """Tells the scheduler how much a step made for the job."""
        if not running.started:
            running.span.mark("first step")
            self.changed.set()
        audio_s, tokens = 0.0, 0
        for event in events:
            if isinstance(event, Audio):
                audio_s += seconds_of(event.pcm) / running.job.speed
            tokens += isinstance(event, Token)
        self.scheduler.record(running, events=len(events), tokens=tokens, audio_s=audio_s, now=now)

    def _fail(self, batch: list[RunningJob], error: BaseException) -> None:
        """Ends the jobs with a `Failed` that says whether the request, the step or the worker is to blame."""
        if len(batch) == 1 and isinstance(error, TaskError | MediaError):
            failure = Failed(error.message, error.code, "request", getattr(error, "param", None))
        elif isinstance(error, LoadError):
            failure = Failed(str(error), "model_unavailable", "request", status=503)
        elif isinstance(error, ProcessEnded):
            logger.error("%s is lost. %s", batch[0].model, error)
            failure = Failed(str(error), "worker_lost", "worker")
        else:
            logger.error("Jobs failed: %s", ", ".join(running.job.id for running in batch), exc_info=error)
            message = f"Model {batch[0].model!r} failed with {type(error).__name__}. The server's log has more."
            failure = Failed(message, "model_error", "step")
        for running in batch:
            self._emit(running, [failure])

    def _emit(self, running: RunningJob, events: Iterable[Event]) -> None:
        """Numbers a job's events and holds them for the next `_flush`. `Done` or `Failed` ends the job."""
        for event in events:
            if self._jobs.get(running.job.id) is not running:
                return
            self._unreported[running.job.api].append(Chunk(running.job.id, running.sequence, event))
            running.sequence += 1
            if isinstance(event, (Done, Failed)):
                self._end(running, "done" if isinstance(event, Done) else "failed")

    def _end(self, running: RunningJob, outcome: str) -> None:
        """Forgets a job, records its outcome, and has its slot released before the next step."""
        del self._jobs[running.job.id]
        self.scheduler.remove(running)
        self._ticker.forget(running)
        self._metrics.ended.labels(running.model, outcome).inc()
        running.span.end(outcome, device=self._device.name)
        details = fields(request_id=running.job.id.partition(".")[0], model=running.model, outcome=outcome)
        job_logger.info("Job %s ended.", running.job.id, extra=details)
        if running.preparing:
            running.preparing.cancel()
        if running.admitted:
            self._to_release.append(running)
        else:
            _unpin_model(running)
        self._work.set()
        self.changed.set()

    def _flush(self) -> None:
        """Sends each API process the events that are waiting for it."""
        while self._unreported:
            self._report(*self._unreported.popitem())


def _unpin_model(running: RunningJob) -> None:
    """Lets the job's model be unloaded again, if it is an on-demand one."""
    if isinstance(running.runner, OnDemandRunner):
        running.runner.unpin(running.job.id)


def _is_out_of_memory(error: Exception) -> bool:
    """Whether a step ran out of memory. It goes by the message, since torch has a class for only one such error."""
    signs = "can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
    is_torchs = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_torchs or isinstance(error, MemoryError)
