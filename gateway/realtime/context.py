"""What all the parts of a call share: its settings, its sink and its background tasks."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gateway.broker.base import BrokerError
from gateway.errors import ApiError
from gateway.pipelines.context import DeferredMetrics, RequestContext
from gateway.pipelines.retries import broker_unavailable
from gateway.realtime.senders import Sender
from gateway.realtime.session import Session
from gateway.realtime.sink import Sink

logger = logging.getLogger(__name__)


class CallContext:
    def __init__(self, request: RequestContext, session: Session, sink: Sink) -> None:
        self.request = replace(request, live=True)
        self.services = request.services
        self.session = session
        self.sink = sink
        self.sender = Sender()
        """That of the message being handled."""
        self.deadline = asyncio.Timeout(None)
        self.failure: ApiError | None = None
        """Why the server ended the call before its time, if it did."""
        self.response_outcomes: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def outcome(self) -> str:
        """A call whose every reply failed has failed too."""
        if self.failure:
            return self.failure.outcome
        return "ok" if "ok" in self.response_outcomes else min(self.response_outcomes - {"cancelled"}, default="ok")

    def new_request(self, timings: DeferredMetrics | None = None) -> RequestContext:
        """For work whose timings count from now."""
        return replace(self.request, started=time.monotonic(), timings=timings)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """The task does not outlive the call, and does not end it by failing."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def cancel_tasks(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def fail(self, error: ApiError) -> None:
        """Ends the call."""
        if not self.deadline.expired():
            self.failure = error
            self.deadline.reschedule(0)

    def explain(self, error: BaseException) -> ApiError:
        """What the client may know of an error."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, BrokerError):
            return broker_unavailable(error)
        logger.error("Call %s met an unexpected error", self.request.request_id, exc_info=error)
        message = f"The server failed unexpectedly. Its log has the details, under {self.request.request_id}."
        return ApiError(message, "internal_error", status=500)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        # Until it is asked, a cancelled task keeps its frames and all that they refer to.
        with suppress(asyncio.CancelledError):
            if error := task.exception():
                self.explain(error)
