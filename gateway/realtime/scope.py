"""The owner of a call's background tasks."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from gateway.broker.base import BrokerError
from gateway.errors import ApiError
from gateway.pipelines.context import DeferredTimings, RequestContext
from gateway.pipelines.retries import broker_unavailable

logger = logging.getLogger(__name__)


class Scope:
    """No task outlives the call, and one that fails does not end it."""

    def __init__(self, context: RequestContext) -> None:
        self.context = replace(context, live=True)
        self._tasks: set[asyncio.Task[None]] = set()

    def turn(self, timings: DeferredTimings | None = None) -> RequestContext:
        """The caller, for work whose timings count from now."""
        return replace(self.context, started=time.monotonic(), timings=timings)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    async def close(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def explain(self, error: BaseException) -> ApiError:
        """What the client may know of an error."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, BrokerError):
            return broker_unavailable()
        logger.error("Call %s met an unexpected error", self.context.request_id, exc_info=error)
        message = f"The server failed unexpectedly. Its log has the details, under {self.context.request_id}."
        return ApiError(message, "internal_error", status=500)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.explain(error)
