"""One response: generated ahead of its listener, then streamed to the client."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing

from gateway.broker.messages import Audio, Done, Token
from gateway.errors import ApiError
from gateway.media.pcm import seconds_of
from gateway.pipelines.cascade import ReplyEvent
from gateway.pipelines.context import DeferredTimings
from gateway.realtime.context import CallContext
from gateway.realtime.prompts import Prompt, generate
from gateway.realtime.writer import CancelReason, ResponseWriter

# Enough to play while the work resumes. Beyond these it pauses, and so do its jobs.
_MAX_BUFFERED_S = 3
_MAX_BUFFERED_EVENTS = 512


class SpeculativeResponse:
    """A reply that is generated into a buffer. The client knows nothing of it until a `Response` streams it."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self._events: asyncio.Queue[ReplyEvent | ApiError] = asyncio.Queue(_MAX_BUFFERED_EVENTS)
        self._buffered_s = 0.0
        self._taken = asyncio.Event()
        self._timings = DeferredTimings()

    def start(self, context: CallContext, after: "SpeculativeResponse | None") -> None:
        """`after` is a prefill, whose work this would repeat if it did not wait for it."""
        self._task = context.start(self._fill(context, after))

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
                self._buffered_s -= seconds_of(event.pcm)
                self._taken.set()
            yield event

    async def _fill(self, context: CallContext, after: "SpeculativeResponse | None") -> None:
        if after:
            await asyncio.wait([after._task])
        try:
            async with aclosing(generate(context.new_request(self._timings), self.prompt)) as events:
                async for event in events:
                    self._buffered_s += seconds_of(event.pcm) if isinstance(event, Audio) else 0
                    await self._events.put(event)
                    while self._buffered_s > _MAX_BUFFERED_S:
                        self._taken.clear()
                        await self._taken.wait()
        except Exception as error:
            await self._events.put(context.explain(error))


class Response:
    def __init__(
        self, context: CallContext, reply: SpeculativeResponse, writer: ResponseWriter, speech_ended: float | None
    ) -> None:
        """`speech_ended` is when the caller finished the turn that this answers."""
        self.id = writer.id
        self.plays_until = 0.0
        """When a client that plays it as it comes falls silent."""
        self._context = context
        self._reply = reply
        self._writer = writer
        self._speech_ended = speech_ended

    def begin(self) -> None:
        self._writer.begin()
        if self._reply.prompt.read_aloud:
            # The item marks its text as read, even if the response is cancelled before any audio.
            self._writer.open_message()

    async def stream(self) -> None:
        try:
            async for event in self._reply.events():
                await self._context.sink.drain()
                self._write(event)
            self._finish("ok")
        except Exception as error:
            failure = self._context.explain(error)
            self._writer.fail(failure)
            self._finish(failure.outcome)

    def cancel(self, reason: CancelReason | None) -> None:
        self.plays_until = 0.0
        self._writer.cancel(reason)
        self._finish("cancelled")

    def _write(self, event: ReplyEvent) -> None:
        if isinstance(event, Token):
            self._writer.add_text(event.text)
            for delta in event.calls:
                self._writer.add_tool_call(delta)
        elif isinstance(event, Audio):
            self._play(event.pcm)
        elif isinstance(event, Done):
            self._writer.complete(event)
        else:
            self._writer.add_timing(event.words)

    def _play(self, pcm: bytes) -> None:
        now = time.monotonic()
        self._writer.add_audio(pcm)
        self.plays_until = max(self.plays_until, now) + seconds_of(pcm)
        if pcm and self._speech_ended is not None:
            latency = self._context.services.metrics.turn_latency
            latency.labels(self._reply.prompt.session.model).observe(now - self._speech_ended)
            self._speech_ended = None

    def _finish(self, outcome: str) -> None:
        self._reply.discard()
        requests = self._context.services.metrics.requests
        requests.labels(self._reply.prompt.session.model, "realtime_response", outcome).inc()
