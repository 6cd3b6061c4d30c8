"""A reply that is under way, whether or not anyone is listening yet."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing

from gateway.broker.messages import Audio, Done
from gateway.errors import ApiError
from gateway.media.pcm import seconds_of
from gateway.pipelines.cascade import ReplyEvent
from gateway.pipelines.context import DeferredTimings
from gateway.realtime.plans import Plan, carry_out
from gateway.realtime.scope import Scope

# Enough to play while the work resumes. Beyond these it pauses, and so do its jobs.
_MAX_HELD_S = 3
_MAX_HELD_EVENTS = 512


class Draft:
    def __init__(self, scope: Scope, plan: Plan, after: "Draft | None" = None) -> None:
        """`after` is a rehearsal, whose work this would repeat if it did not wait for it."""
        self.plan = plan
        self._events: asyncio.Queue[ReplyEvent | ApiError] = asyncio.Queue(_MAX_HELD_EVENTS)
        self._held_s = 0.0
        self._taken = asyncio.Event()
        self._timings = DeferredTimings()
        self._task = scope.start(self._make(scope, after))

    def discard(self) -> None:
        """Frees its slots."""
        self._task.cancel()

    async def events(self) -> AsyncIterator[ReplyEvent]:
        """From the start, up to and including `Done`."""
        self._timings.release()
        event: ReplyEvent | ApiError | None = None
        while not isinstance(event, Done):
            event = await self._events.get()
            if isinstance(event, ApiError):
                raise event
            if isinstance(event, Audio):
                self._held_s -= seconds_of(event.pcm)
                self._taken.set()
            yield event

    async def _make(self, scope: Scope, after: "Draft | None") -> None:
        if after:
            await asyncio.wait([after._task])
        try:
            async with aclosing(carry_out(scope.turn(self._timings), self.plan)) as events:
                async for event in events:
                    self._held_s += seconds_of(event.pcm) if isinstance(event, Audio) else 0
                    await self._events.put(event)
                    while self._held_s > _MAX_HELD_S:
                        self._taken.clear()
                        await self._taken.wait()
        except Exception as error:
            await self._events.put(scope.explain(error))
