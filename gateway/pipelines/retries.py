"""Runs one task to its end, starting it again when a worker or the broker fails."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from gateway.broker.base import BrokerError
from gateway.broker.client import RECONNECT_S
from gateway.broker.dispatcher import Attempt, QueueFull
from gateway.broker.messages import Audio, Converse, Done, Event, Failed, Job, Task, Token, Transcribe
from gateway.errors import ApiError
from gateway.media.pcm import OUTPUT_RATE
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import unavailable

# Bounded so that one job which kills its worker cannot take down a fleet.
MAX_RETRIES = 2
DEFAULT_CREDIT = 64

_numbers = itertools.count()
logger = logging.getLogger(__name__)
_TRANSCRIBED_RATE = 16_000
# Often enough that a long call shows while it lasts, and seldom enough to cost nothing for each chunk.
_REPORT_BYTES = 10 * 2 * OUTPUT_RATE


@dataclass(frozen=True)
class Restarted:
    """The events that follow come from a new attempt."""


class TaskStream:
    """Iterates over a task's events, up to and including `Done`. Whoever makes one must close it.

    `task` is called for each attempt, so it can leave out what was delivered, or raise if it cannot go on.
    """

    def __init__(
        self,
        context: RequestContext,
        model: str,
        task: Callable[[], Task],
        *,
        follow_up: bool = False,
        lead_s: float = 0.0,
        speed: float = 1.0,
        credit: int = DEFAULT_CREDIT,
    ) -> None:
        self.waited_s = 0.0
        """How long its reader has waited for events. Time that the reader took itself does not count."""
        self._context = context
        self._dispatcher = context.services.dispatcher
        self._model = model
        self._task = task
        self._follow_up = follow_up
        self._lead_s = lead_s
        self._speed = speed
        self._credit = credit
        self._number = next(_numbers)
        self._retries = 0
        self._alone = False
        self._attempt: Attempt | None = None
        self._ended = False
        self._usage = UsageMeter(context, model)

    async def start(self) -> Attempt:
        """Submits the task now, rather than when its first event is awaited."""
        if self._attempt is None:
            self._context.check_model(self._model)
            self._attempt = await (self._submit_patiently() if self._follow_up else self._submit_or_refuse())
        return self._attempt

    async def receive(self) -> Event:
        """The present attempt's next event, even if that is its failure."""
        asked = time.monotonic()
        event = await (self._attempt or await self.start()).next()
        self.waited_s += time.monotonic() - asked
        self._usage.add(event)
        return event

    def close(self) -> None:
        self._usage.report()
        if self._attempt:
            self._attempt.close()

    def __aiter__(self) -> "TaskStream":
        return self

    async def __anext__(self) -> Event | Restarted:
        if self._ended:
            raise StopAsyncIteration
        attempt = self._attempt or await self.start()
        event = await self.receive()
        if isinstance(event, Failed):
            self._allow_retry(event)
            return Restarted()
        if isinstance(event, Done):
            self._ended = True
            if self._context.live and attempt.worker:
                self._context.last_workers[self._model] = attempt.worker
        return event

    def _allow_retry(self, failure: Failed) -> None:
        if failure.blame == "request":
            raise ApiError(
                failure.message,
                failure.code,
                status=failure.status,
                param=failure.param,
                retry_after_s=failure.retry_after_s,
            )
        logger.warning("Request %s lost an attempt: %s", self._context.request_id, failure.message)
        if failure.blame == "step" and (self._alone or self._retries == MAX_RETRIES):
            raise ApiError(failure.message, failure.code, status=500)
        if failure.code == "queue_timeout" or self._retries == MAX_RETRIES:
            raise ApiError(f"Model {self._model!r}: {failure.message}", failure.code, status=503, retry_after_s=2)
        self._context.services.metrics.retries.labels(self._model).inc()
        self._context.last_workers.pop(self._model, None)
        self._retries += 1
        self._alone |= failure.blame == "step"
        self._follow_up, self._lead_s, self._attempt = True, 0.0, None

    async def _submit_or_refuse(self) -> Attempt:
        if not self._dispatcher.connected:
            raise broker_unavailable()
        if not self._dispatcher.hosts(self._model):
            await self._dispatcher.refresh()
        if not self._dispatcher.hosts(self._model):
            raise unavailable(self._model)
        try:
            return await self._submit()
        except BrokerError:
            raise broker_unavailable() from None
        except QueueFull:
            limit = self._context.services.config.queue.max_waiting
            message = f"Model {self._model!r} is busy: its queue is at the limit of {limit} requests."
            raise ApiError(message, "rate_limit_exceeded", status=429, retry_after_s=1) from None

    async def _submit_patiently(self) -> Attempt:
        """The client already has part of its reply, so this waits for the broker to come back."""
        deadline = time.monotonic() + self._context.services.config.queue.failover_s
        while time.monotonic() < deadline:
            if self._dispatcher.connected:
                try:
                    return await self._submit()
                except BrokerError:
                    # The job may have been queued all the same, so its id is not used again.
                    self._number = next(_numbers)
            await asyncio.sleep(RECONNECT_S)
        raise broker_unavailable()

    async def _submit(self) -> Attempt:
        context = self._context
        job = Job(
            id=f"{context.request_id}.{self._number}.{self._retries}",
            api=self._dispatcher.id,
            model=self._model,
            task=self._task(),
            credit=self._credit,
            tenant=context.tenant,
            live=context.live,
            lead_s=self._lead_s,
            alone=self._alone,
            speed=self._speed,
        )
        self._usage.task = job.task
        prefer = context.last_workers.get(self._model)
        return await self._dispatcher.submit(job, follow_up=self._follow_up, prefer=prefer)


def broker_unavailable() -> ApiError:
    return ApiError("The server cannot reach its Redis.", "broker_unavailable", status=503, retry_after_s=2)


def speech_lost(model: str) -> ApiError:
    message = f"The worker for model {model!r} failed in mid-reply, and its speech cannot be resumed."
    return ApiError(message, "worker_lost", status=503)


class UsageMeter:
    """Counts what a task uses, under its key. Output is counted as it comes, so a cancelled task's counts too."""

    def __init__(self, context: RequestContext, model: str) -> None:
        self.task: Task | None = None
        self._metrics = context.services.metrics
        self._labels = context.key.name, model
        self._tokens = self._reported_tokens = self._audio_bytes = 0

    def add(self, event: Event) -> None:
        if isinstance(self.task, Transcribe) and self.task.tentative:
            return  # A caption's pass hears the same audio again and again.
        if isinstance(event, Token):
            self._tokens += 1
        elif isinstance(event, Audio):
            self._audio_bytes += len(event.pcm)
            if self._audio_bytes >= _REPORT_BYTES:
                self.report()
        elif isinstance(event, Done):
            self._tokens = max(self._tokens, event.output_tokens)
            self._metrics.key_tokens.labels(*self._labels, "input").inc(event.input_tokens)
            if isinstance(self.task, Transcribe):
                self._add_audio("input", len(self.task.pcm) / (2 * _TRANSCRIBED_RATE))
            self.report()

    def report(self) -> None:
        if self._tokens > self._reported_tokens:
            self._metrics.key_tokens.labels(*self._labels, "output").inc(self._tokens - self._reported_tokens)
        if self._audio_bytes:
            # A duplex model hears one frame for each that it says.
            for direction in ("input", "output") if isinstance(self.task, Converse) else ("output",):
                self._add_audio(direction, self._audio_bytes / (2 * OUTPUT_RATE))
        self._reported_tokens, self._audio_bytes = self._tokens, 0

    def _add_audio(self, direction: str, seconds: float) -> None:
        self._metrics.key_audio.labels(*self._labels, direction).inc(seconds)
