"""A worker's side of the broker: announces its models, claims what it has room for, and sends back the results."""

import asyncio
import gc
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import msgspec
from prometheus_client import generate_latest

from gateway.broker.admission import PRIORITIES, Priority, queue_name
from gateway.broker.base import Broker, BrokerError
from gateway.broker.client import BLOCK_S, RECONNECT_S, BrokerClient
from gateway.broker.inputs import read_input, with_input
from gateway.broker.messages import Cancel, Chat, Chunk, Control, Credit, Hosted, Job, Lease, Results, Retire, Wake
from gateway.config import Queue
from gateway.engine.fallbacks import FALLBACKS
from gateway.engine.memory import trim_heap
from gateway.runners.base import Runner, RunnerStats
from gateway.telemetry.metrics import WorkerMetrics
from gateway.workers.device import Device
from gateway.workers.executor import Executor
from gateway.workers.on_demand import OnDemandRunner
from gateway.workers.scheduler import standard_slots

# An API process can pause its reading only between messages, to pass on what it has.
_CHUNKS_PER_MESSAGE = 16
_LOOK_FOR_OTHERS_S = 0.1

logger = logging.getLogger(__name__)


class Worker(BrokerClient):
    """Claims jobs from the broker for its models, runs them, and sends back their events."""

    def __init__(
        self,
        broker: Broker,
        runners: dict[str, Runner[Any]],
        device: Device,
        settings: Queue,
        metrics: WorkerMetrics,
        *,
        announce_metrics: bool,
        tag: str = "",
    ) -> None:
        super().__init__(broker, "worker", settings.lease_s, Control)
        self._runners = runners
        self._device = device
        self._settings = settings
        self._metrics = metrics
        self._announce_metrics = announce_metrics
        self._executor = Executor(runners, device, metrics, self._report)
        self._counted = {name: RunnerStats() for name in runners}
        self._draining = False
        self.announced = threading.Event()
        """Set once APIs can see its models."""
        self._tag = tag
        self._claims: dict[str, list[asyncio.Task[None]]] = {}
        self._retiring: set[str] = set()
        self._on_demand = {name: runner for name, runner in runners.items() if isinstance(runner, OnDemandRunner)}

    async def run(self, step_thread: ThreadPoolExecutor, drain: asyncio.Event) -> None:
        """Serves until `drain` is set, then takes no more jobs and finishes those it has."""
        async with asyncio.TaskGroup() as group:
            loops = (self._stay_connected(), self._executor.run(step_thread), self._metrics.watch_loop_lag())
            background = [group.create_task(loop) for loop in loops]
            for model in self._runners:
                self._claims[model] = [group.create_task(self._claim(model, lane)) for lane in PRIORITIES]
            await drain.wait()
            self._draining = True
            self._executor.changed.set()
            await asyncio.wait([claim for claims in self._claims.values() for claim in claims])
            await self._finish()
            for task in background:
                task.cancel()

    async def _claim(self, model: str, lane: Priority) -> None:
        """Takes jobs from one of a model's queues whenever there is room, until the worker drains."""
        queues = [queue_name(model, lane, self.id), queue_name(model, lane)]
        while not self._draining and model not in self._retiring:
            if not self.connected or self._leaves_to_others(model):
                await asyncio.sleep(RECONNECT_S / 10)
                continue
            try:
                if body := await self._next_job(model, lane, queues):
                    await self._start(msgspec.msgpack.decode(body, type=Job), lane)
            except BrokerError:
                await asyncio.sleep(RECONNECT_S)
            except msgspec.DecodeError as error:
                logger.error("Dropped a job that this release cannot read: %s", error)

    def _leaves_to_others(self, model: str) -> bool:
        """Whether to let another worker take the model's jobs.

        A sleeping model is woken only if no other worker has it loaded with room, or is a better one to load it.
        """
        if not (own := self._on_demand.get(model)) or own.state != "asleep":
            return False
        others = [lease.models[model] for id, lease in self.leases.items() if id != self.id and model in lease.models]
        able = [host for host in others if not host.problem and host.jobs < standard_slots(host.info.max_jobs)]
        return any(own.problem or host.state != "asleep" for host in able)

    async def _next_job(self, model: str, lane: Priority, queues: list[str]) -> bytes | None:
        """Claims a job if there is room, or waits for a change and returns None.

        A worker that some keys have filled still looks for a job of any other key.
        """
        scheduler, changed = self._executor.scheduler, self._executor.changed
        if scheduler.has_room(model, lane):
            return await self.broker.claim(queues, BLOCK_S)
        changed.clear()
        if lane == "live" or not scheduler.crowding_owners(model):
            await changed.wait()
            return None
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_FOR_OTHERS_S):
                await changed.wait()
        owners = None if scheduler.has_room(model, lane) else scheduler.crowding_owners(model)
        return await self.broker.claim_for_others(queues[-1], owners) if owners else None

    async def _start(self, job: Job, lane: Priority) -> None:
        """Fetches the job's stored input, if it has one, and runs it.

        A job whose input is gone is dropped. If anyone still waits for it, its API will find it lost.
        """
        if job.input_key and isinstance(job.task, Chat):
            # Jobs that share an input share one copy of it here too.
            held = (other.task for other in self._executor.jobs() if other.input_key == job.input_key)
            if not isinstance(stored := next(held, None) or await read_input(self.broker, job.input_key), Chat):
                return
            job.task = with_input(job.task, stored)
        self._executor.start(job, lane)

    async def _finish(self) -> None:
        """Lets the jobs end within `drain_s`, gives up the rest, and sends what is still unsent."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_s):
                while self._executor.jobs():
                    self._executor.changed.clear()
                    await self._executor.changed.wait()
        self._executor.abandon("The worker was shut down.")
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.lease_s):
                await self._outbox.join()

    def _report(self, api: str, chunks: list[Chunk]) -> None:
        for start in range(0, len(chunks), _CHUNKS_PER_MESSAGE):
            self.send(api, Results(self.id, chunks[start : start + _CHUNKS_PER_MESSAGE]))

    def _received(self, message: Control) -> None:
        if isinstance(message, Cancel):
            self._executor.cancel(message.job)
        elif isinstance(message, Retire):
            self._retiring.add(message.model)
            self._executor.changed.set()
        elif isinstance(message, Wake):
            if runner := self._on_demand.get(message.model):
                runner.expect_job()
        elif isinstance(message, Credit):
            self._executor.grant(message.job, message.total)
        else:
            self._executor.feed(message.job, message.pcm)

    def _interrupted(self) -> None:
        self._executor.abandon("The worker lost its lease.")

    async def _tick(self) -> None:
        """Renews the lease, unloads retired and idle models, updates the metrics, and cancels dead APIs' jobs."""
        limit_s = self._settings.step_timeout_s
        if (started := self._executor.step_started) and time.monotonic() - started > limit_s:
            raise TimeoutError(f"A step has run for over {limit_s:g} s (queue.step_timeout_s), so the worker stops.")
        for name in self._retiring & self._runners.keys():
            if all(claim.done() for claim in self._claims[name]) and not self._executor.scheduler.held(name):
                self._unload(name)
        for runner in self._on_demand.values():
            runner.tidy()
        held = {name: self._executor.scheduler.held(name) for name in self._runners}
        for name, count in held.items():
            self._update_metrics(name, count)
        for path in list(FALLBACKS):
            self._metrics.fallbacks.labels(path).set(1)
        if memory := self._device.gpu_memory_bytes():
            for gauge, size in zip((self._metrics.gpu_used, self._metrics.gpu_total), memory, strict=True):
                gauge.labels(self._device.name).set(size)
        serving = {} if self._draining else self._runners
        hosted = {name: Hosted(runner.info, held[name], runner.problem) for name, runner in serving.items()}
        for name in hosted.keys() & self._on_demand.keys():
            hosted[name].on_demand, hosted[name].state = True, self._on_demand[name].state
        metrics = generate_latest(self._metrics.registry) if self._announce_metrics else b""
        # An API process announces itself before it submits, so only a roster read after a claim must list it.
        claimed = self._executor.jobs()
        await self.renew(Lease(hosted, self._device.name, metrics, self._tag))
        if not self.announced.is_set():
            self.announced.set()
            logger.info("Serving %s.", ", ".join(self._runners))
        for job in claimed:
            if job.api not in self.leases:
                self._executor.cancel(job.id)

    def _unload(self, name: str) -> None:
        self._runners.pop(name).close()
        self._on_demand.pop(name, None)
        for gauge in (self._metrics.jobs, self._metrics.max_jobs, self._metrics.kv_used, self._metrics.kv_total):
            gauge.remove(name)
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        self._device.check()  # Gives a GPU's cached blocks back.
        trim_heap()
        logger.info("Unloaded %s.", name)

    def _update_metrics(self, name: str, held: int) -> None:
        metrics, runner = self._metrics, self._runners[name]
        stats, counted = runner.stats(), self._counted[name]
        metrics.jobs.labels(name).set(held)
        max_jobs = self._executor.scheduler.max_jobs[name]
        metrics.max_jobs.labels(name).set(max_jobs)
        if runner.info.task == "duplex":
            metrics.calls.labels(name).set(self._executor.calls(name))
            metrics.free_slots.labels(name).set(max(0, max_jobs - held))
        metrics.kv_used.labels(name).set(stats.kv_used_bytes)
        metrics.kv_total.labels(name).set(stats.kv_total_bytes)
        for counter, totals, before in (
            (metrics.cache_hits, stats.cache_hits, counted.cache_hits),
            (metrics.cache_misses, stats.cache_misses, counted.cache_misses),
        ):
            for cache, total in list(totals.items()):
                # A model that was loaded again counts from zero.
                counter.labels(name, cache).inc(total if total < before.get(cache, 0) else total - before.get(cache, 0))
                before[cache] = total
