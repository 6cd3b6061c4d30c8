"""An API process's side of the broker: submits jobs, and hands each its events or the news that it was lost."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import msgspec

from gateway.broker.admission import priority_of, queue_name
from gateway.broker.base import Broker, BrokerError
from gateway.broker.client import BrokerClient
from gateway.broker.inputs import LARGE_BYTES, StoredInput, input_size
from gateway.broker.messages import (
    Cancel,
    Chat,
    Claimed,
    Credit,
    Done,
    Event,
    Failed,
    Feed,
    Hosted,
    Job,
    Lease,
    Results,
)
from gateway.config import Queue
from gateway.telemetry.metrics import ApiMetrics

# How long a job waits for the worker that holds its prefix before any other may take it.
_AFFINITY_S = 0.1
# A caller hears only silence while a job waits for a worker to come back.
_LIVE_FAILOVER_S = 15


class QueueFull(Exception):
    """A model's queue has no room for another request."""


class Attempt:
    """One submitted job, as a stream of its events.

    The last is `Done` or `Failed`, whatever happens to the worker or the broker.
    """

    def __init__(self, dispatcher: "Dispatcher", job: Job, queue: str) -> None:
        self.id = job.id
        self.model = job.model
        self.live = job.live
        self.owner = job.owner
        self.queue = queue
        self.worker: str | None = None
        self.claimed = asyncio.Event()
        self.submitted = time.monotonic()
        self.seen_waiting = self.seen_served = self.submitted
        self.next_sequence = 0
        self._dispatcher = dispatcher
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._window = self._credit = job.credit
        self._taken = 0

    async def next(self) -> Event:
        """The job's next event. It gives the worker more credit once half is used."""
        event = await self._events.get()
        self._taken += 1
        if self.worker and self._credit - self._taken <= self._window // 2:
            self._credit = self._taken + self._window
            self._dispatcher.send(self.worker, Credit(self.id, self._credit))
        return event

    def feed(self, pcm: bytes) -> None:
        """Sends the job more input, once it has been claimed."""
        assert self.worker
        self._dispatcher.send(self.worker, Feed(self.id, pcm))

    def deliver(self, event: Event) -> None:
        self._events.put_nowait(event)

    def close(self) -> None:
        """Cancels the job if it has not ended. It does not wait, so it is safe in a task that is being cancelled."""
        self._dispatcher.cancel(self)


class Dispatcher(BrokerClient):
    """Submits an API process's jobs, and routes the workers' events to each job's `Attempt`."""

    def __init__(self, broker: Broker, settings: Queue, metrics: ApiMetrics) -> None:
        super().__init__(broker, "api", settings.lease_s, Results)
        self._settings = settings
        self._metrics = metrics
        self._attempts: dict[str, Attempt] = {}
        self._inputs: list[StoredInput] = []
        self._background: set[asyncio.Task[None]] = set()
        self._refreshing: asyncio.Task[None] | None = None

    async def run(self) -> None:
        await self._stay_connected()

    def hosts(self, model: str) -> dict[str, Hosted]:
        """The workers that announce `model`."""
        return {worker: lease.models[model] for worker, lease in self.leases.items() if model in lease.models}

    async def refresh(self) -> None:
        """Reads the leases now rather than at the next renewal. All who ask at once share one reading."""
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = self._in_background(self.renew(Lease()))
        await asyncio.wait([self._refreshing])

    async def submit(self, job: Job, *, follow_up: bool, prefer: str | None = None) -> Attempt:
        """Queues a job, or raises `QueueFull`. A follow-up's request was already admitted, so it is never refused."""
        host = self.hosts(job.model).get(prefer or "")
        worker = prefer if prefer and host and host.jobs < host.info.max_jobs else ""
        priority = priority_of(live=job.live, follow_up=follow_up)
        try:
            job = await self._with_input_stored(job)
        except BaseException:
            self._forget(job.id)
            raise
        attempt = self._attempts[job.id] = Attempt(self, job, queue_name(job.model, priority, worker))
        body = msgspec.msgpack.encode(job)
        try:
            await self._enqueue(attempt, body, None if follow_up else self._settings.max_waiting)
        except BaseException:
            attempt.close()
            raise
        if worker:
            self._in_background(self._share_if_unclaimed(attempt, body, queue_name(job.model, priority)))
        return attempt

    def cancel(self, attempt: Attempt) -> None:
        """Stops a job, whether it is running or still in its queue."""
        if not self._forget(attempt.id):
            return
        if attempt.worker:
            self.send(attempt.worker, Cancel(attempt.id))
        else:
            # If a worker takes it first, the claim arrives for an unknown job and is answered with a cancel.
            self._in_background(self.broker.withdraw(attempt.queue, attempt.id))

    async def _with_input_stored(self, job: Job) -> Job:
        """Moves a large conversation out of its job. The choices of one request share one copy."""
        if not isinstance(task := job.task, Chat):
            return job
        if not (stored := next((each for each in self._inputs if each.holds(task)), None)):
            if input_size(task) < LARGE_BYTES:
                return job
            stored = StoredInput(self.broker, task, self._settings.wait_s + self._settings.failover_s)
            self._inputs.append(stored)
        stored.users.add(job.id)
        return msgspec.structs.replace(job, task=await stored.strip_from(task), input_key=stored.key)

    def _forget(self, job: str) -> bool:
        """Drops all that is kept for a job. Returns whether its attempt was still open."""
        for stored in [each for each in self._inputs if job in each.users]:
            stored.users.remove(job)
            if not stored.users:
                self._inputs.remove(stored)
                self._in_background(stored.delete())
        return self._attempts.pop(job, None) is not None

    async def _enqueue(self, attempt: Attempt, body: bytes, limit: int | None) -> None:
        ttl_s = self._settings.wait_s + self._settings.lease_s
        if not await self.broker.enqueue(
            attempt.queue, attempt.id, body, owner=attempt.owner, limit=limit, ttl_s=ttl_s
        ):
            self._forget(attempt.id)
            raise QueueFull

    async def _share_if_unclaimed(self, attempt: Attempt, body: bytes, shared: str) -> None:
        """Moves a job from its preferred worker's queue to the shared one, unless it is claimed soon."""
        await asyncio.sleep(_AFFINITY_S)
        if not attempt.worker and await self.broker.withdraw(attempt.queue, attempt.id):
            attempt.queue = shared
            await self._enqueue(attempt, body, None)

    def _in_background(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[None]:
        """Runs a broker command as a task, ignoring its failure."""

        async def run() -> None:
            with suppress(BrokerError):
                await work

        task = asyncio.create_task(run())
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    def _received(self, message: Results) -> None:
        """Hands each chunk to its attempt in order. A gap loses the attempt, and an unknown job is cancelled."""
        unknown = set()
        for chunk in message.chunks:
            attempt = self._attempts.get(chunk.job)
            ends = isinstance(chunk.event, (Done, Failed))
            if attempt is None:
                if not ends:
                    unknown.add(chunk.job)
            elif chunk.sequence > attempt.next_sequence:
                attempt.worker = message.worker
                self._lose(attempt, "Part of the worker's output was lost.")
            elif chunk.sequence == attempt.next_sequence:
                attempt.next_sequence += 1
                if isinstance(chunk.event, Claimed):
                    attempt.worker = message.worker
                    attempt.claimed.set()
                    self._metrics.queue_wait.labels(attempt.model).observe(time.monotonic() - attempt.submitted)
                    continue
                attempt.deliver(chunk.event)
                if ends:
                    self._forget(attempt.id)
        for job in unknown:
            self.send(message.worker, Cancel(job))

    def _interrupted(self) -> None:
        for attempt in list(self._attempts.values()):
            self._lose(attempt, "The connection to the broker was interrupted.")
        self._inputs.clear()  # The broker may have lost them.

    async def _tick(self) -> None:
        """Renews the lease, and fails the attempts whose worker has gone or that have waited too long."""
        # A worker announces itself before it claims, so only leases read after the claim can be trusted to list it.
        claimed = [attempt for attempt in self._attempts.values() if attempt.worker]
        await self.renew(Lease())
        for attempt in claimed:
            if attempt.worker not in self.leases:
                self._lose(attempt, "The worker stopped responding.")

        unclaimed = [attempt for attempt in self._attempts.values() if not attempt.worker]
        queues = {attempt.queue for attempt in unclaimed}
        waiting = {job for queue in queues for job in await self.broker.waiting(queue)}
        for attempt in unclaimed:
            if not attempt.worker:
                self._check_unclaimed(attempt, attempt.id in waiting)

    def _check_unclaimed(self, attempt: Attempt, is_waiting: bool) -> None:
        """Fails an unclaimed attempt that has vanished from its queue or waited too long."""
        now, settings = time.monotonic(), self._settings
        failover_s = min(settings.failover_s, _LIVE_FAILOVER_S) if attempt.live else settings.failover_s
        if is_waiting:
            attempt.seen_waiting = now
        if self.hosts(attempt.model):
            attempt.seen_served = now
        if now - attempt.seen_waiting > settings.lease_s:
            self._lose(attempt, "The job left the queue, but no worker announced it.")
        elif now - attempt.seen_served > failover_s:
            self._lose(attempt, f"No worker came back within {failover_s:g} s.", "queue_timeout")
        elif now - attempt.submitted > settings.wait_s:
            self._lose(attempt, f"No worker had room within {settings.wait_s:g} s.", "queue_timeout")

    def _lose(self, attempt: Attempt, reason: str, code: str = "worker_lost") -> None:
        """Ends an attempt with a failure that is the worker's fault, and cancels its job."""
        if attempt.id in self._attempts:
            attempt.deliver(Failed(reason, code, "worker"))
            self.cancel(attempt)
