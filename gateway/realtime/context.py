"""What a call lends to the parts that work for it in the background."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from gateway.broker.base import BrokerError
from gateway.errors import ApiError
from gateway.pipelines.context import DeferredMetrics, RequestContext
from gateway.pipelines.retries import broker_unavailable
from gateway.realtime.core.commands import Command

T = TypeVar("T")

logger = logging.getLogger(__name__)


class CallContext:
    """What a call's background parts use: its services, its tasks, and a way to give it commands."""

    def __init__(
        self, request: RequestContext, submit: Callable[[Command], None], drain: Callable[[], Awaitable[None]]
    ) -> None:
        """`submit` gives the call a command, and `drain` waits until its client can take more."""
        self.request, self.services = replace(request, live=True), request.services
        self.submit, self.drain = submit, drain
        self._tasks: set[asyncio.Task[Any]] = set()

    def new_request(self, timings: DeferredMetrics | None = None) -> RequestContext:
        """The context for one piece of work, whose timings count from now."""
        return replace(self.request, started=time.monotonic(), timings=timings)

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Starts a task that does not outlive the call, and does not end it by failing."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def cancel_tasks(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def explain(self, error: BaseException) -> ApiError:
        """The error to give the client for an exception.

        An unexpected one is logged, and its details stay in the log.
        """
        if isinstance(error, ApiError):
            return error
        if isinstance(error, BrokerError):
            return broker_unavailable(error)
        logger.error("Call %s met an unexpected error", self.request.request_id, exc_info=error)
        message = f"The server failed unexpectedly. Its log has the details, under {self.request.request_id}."
        return ApiError(message, "internal_error", status=500)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        """Drops a finished task, and logs its error if that was unexpected."""
        self._tasks.discard(task)
        # Until it is asked, a cancelled task keeps its frames and all that they refer to.
        with suppress(asyncio.CancelledError):
            if error := task.exception():
                self.explain(error)
