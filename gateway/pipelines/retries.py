"""Runs one task to its end, starting it again when a worker or the broker fails."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from gateway.broker.base import UNREACHABLE, BrokerError
from gateway.broker.client import RECONNECT_S
from gateway.broker.dispatcher import Attempt, QueueFull
from gateway.broker.messages import Chat, Converse, Done, Event, Failed, Job, Speak, Task, Transcribe
from gateway.config.keys import ANONYMOUS
from gateway.errors import ApiError
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ServedModel
from gateway.pipelines.usage import UsageMeter
from gateway.telemetry.traces import Span

# Bounded so that one job which kills its worker cannot take down a fleet.
MAX_RETRIES = 2
DEFAULT_CREDIT = 64

_OPERATIONS = {Chat: "chat", Speak: "speech", Transcribe: "transcription", Converse: "generate_content"}

_numbers = itertools.count()
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Restarted:
    """Marks a retry in a task's stream: the events that follow come from a new attempt."""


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
        self._ended = self._delivered = False
        self._fallback = _fallback_for(context, model)
        self._span = Span(f"task {model}", "PRODUCER")
        self._span.describe({"gen_ai.provider.name": "omni-gateway", "gen_ai.request.model": model})
        self._usage = UsageMeter(context, model)

    async def start(self) -> Attempt:
        """Submits the task now, rather than when its first event is awaited."""
        if self._attempt is None:
            self._context.check_model(self._model)
            if self._fallback and not self._context.services.registry.is_ready(self._model):
                self._fall_back()
            try:
                self._attempt = await (self._submit_patiently() if self._follow_up else self._submit_or_refuse())
            except ApiError as error:
                if not self._fall_back(error.status):
                    raise
                return await self.start()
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
        self._span.end("cancelled", retries=self._retries)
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
            try:
                self._prepare_retry(event)
            except ApiError as error:
                if not self._fall_back(error.status):
                    self._span.end(error.outcome, code=error.code, retries=self._retries)
                    raise
            return Restarted()
        if not self._delivered:
            self._span.mark("first output")
        self._delivered = True
        if isinstance(event, Done):
            self._ended = True
            self._span.describe(
                {
                    "gen_ai.response.model": self._model,
                    "gen_ai.response.finish_reasons": [event.reason],
                    "gen_ai.usage.input_tokens": event.input_tokens,
                    "gen_ai.usage.output_tokens": event.output_tokens,
                }
            )
            self._span.end("ok", model=self._model, retries=self._retries)
            if self._context.live and attempt.worker:
                self._context.last_workers[self._model] = attempt.worker
        return event

    def _fall_back(self, status: int = 503) -> bool:
        """Gives the task to the model's fallback, if the model is at fault and the client has had nothing from it."""
        fallback, task = self._fallback, self._task
        if not fallback or self._delivered or (status < 500 and status != 429) or not fallback.adapted(task()):
            return False
        self._context.services.metrics.fallbacks.labels(self._model).inc()
        self._task = lambda: fallback.adapted(task()) or task()
        self._model = self._usage.model = fallback.name
        self._fallback, self._attempt, self._number, self._retries = None, None, next(_numbers), 0
        return True

    def _prepare_retry(self, failure: Failed) -> None:
        """Sets up the next attempt, or raises if the failure is final."""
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
        """Submits a request's first job, or raises a 429 or 503 at once."""
        if not self._dispatcher.connected:
            raise broker_unavailable(self._dispatcher.failure)
        if not self._dispatcher.hosts(self._model):
            await self._dispatcher.refresh()
        if not self._dispatcher.hosts(self._model):
            raise self._context.services.registry.unavailable(self._model)
        try:
            return await self._submit()
        except BrokerError as error:
            raise broker_unavailable(error) from None
        except QueueFull:
            limit = self._context.services.config.queue.max_waiting
            message = f"Model {self._model!r} is busy: its queue is at the limit of {limit} requests."
            raise ApiError(message, "rate_limit_exceeded", status=429, retry_after_s=1) from None

    async def _submit_patiently(self) -> Attempt:
        """Submits a later job. The client already has part of its reply, so this waits for the broker to come back."""
        deadline = time.monotonic() + self._context.services.config.queue.failover_s
        while time.monotonic() < deadline:
            if self._dispatcher.connected:
                try:
                    return await self._submit()
                except BrokerError:
                    # The job may have been queued all the same, so its id is not used again.
                    self._number = next(_numbers)
            await asyncio.sleep(RECONNECT_S)
        raise broker_unavailable(self._dispatcher.failure)

    async def _submit(self) -> Attempt:
        context = self._context
        job = Job(
            id=f"{context.request_id}.{self._number}.{self._retries}",
            api=self._dispatcher.id,
            model=self._model,
            task=self._task(),
            credit=self._credit,
            tenant=context.tenant,
            owner="" if context.key is ANONYMOUS else context.key.name,
            live=context.live,
            lead_s=self._lead_s,
            alone=self._alone,
            speed=self._speed,
            trace=self._span.headers,
        )
        self._usage.task = job.task
        self._span.describe({"gen_ai.operation.name": _OPERATIONS[type(job.task)]})
        prefer = context.last_workers.get(self._model)
        return await self._dispatcher.submit(job, follow_up=self._follow_up, prefer=prefer)


def _fallback_for(context: RequestContext, model: str) -> ServedModel | None:
    """The model's fallback, if the API key may use it."""
    fallback = context.services.registry.fallback(model)
    return fallback if fallback and context.may_use(fallback.name) else None


def broker_unavailable(cause: BrokerError | None = None) -> ApiError:
    return ApiError.from_broker(cause.problem if cause else UNREACHABLE)


def speech_lost(model: str) -> ApiError:
    """The error for a model's own speech that broke off, which no retry can resume."""
    message = f"The worker for model {model!r} failed in mid-reply, and its speech cannot be resumed."
    return ApiError(message, "worker_lost", status=503)
