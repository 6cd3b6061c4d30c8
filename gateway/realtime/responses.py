"""One response: generated ahead of its listener, then streamed to the client."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import aclosing

from gateway.broker.messages import Audio, Done, Token
from gateway.errors import ApiError
from gateway.media.pcm import seconds_of
from gateway.pipelines.chat.cascade import ReplyEvent
from gateway.pipelines.context import DeferredMetrics
from gateway.realtime.context import CallContext
from gateway.realtime.items import Turn
from gateway.realtime.prompts import Prompt, generate
from gateway.realtime.writer import CancelReason, ResponseWriter
from gateway.telemetry.logs import fields
from gateway.telemetry.traces import Span, current_span

# Enough to play while the work resumes. Beyond these it pauses, and so do its jobs.
_MAX_BUFFERED_S = 3
_MAX_BUFFERED_EVENTS = 512

logger = logging.getLogger("gateway.turns")


class SpeculativeResponse:
    """A reply that is generated into a buffer. The client knows nothing of it until a `Response` streams it."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.started_at = time.monotonic()
        self.first_at: dict[type, float] = {}
        """When the first event of each kind was ready."""
        self._events: asyncio.Queue[ReplyEvent | ApiError] = asyncio.Queue(_MAX_BUFFERED_EVENTS)
        self._buffered_s = 0.0
        self._taken = asyncio.Event()
        self._timings = DeferredMetrics()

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
        span, outcome = Span("reply"), "cancelled"
        current_span.set(span)
        try:
            if after:
                await asyncio.wait([after._task])
            async with aclosing(generate(context.new_request(self._timings), self.prompt)) as events:
                async for event in events:
                    self.first_at.setdefault(type(event), time.monotonic())
                    self._buffered_s += seconds_of(event.pcm) if isinstance(event, Audio) else 0
                    await self._events.put(event)
                    while self._buffered_s > _MAX_BUFFERED_S:
                        self._taken.clear()
                        await self._taken.wait()
            outcome = "ok"
        except Exception as error:
            failure = context.explain(error)
            outcome = failure.outcome
            await self._events.put(failure)
        finally:
            span.end(outcome)


class Response:
    def __init__(
        self, context: CallContext, reply: SpeculativeResponse, writer: ResponseWriter, turn: Turn | None
    ) -> None:
        """`turn` is the one that this answers."""
        self.id = writer.id
        self.plays_until = 0.0
        """When a client that plays it as it comes falls silent."""
        self._context = context
        self._reply = reply
        self._writer = writer
        self._turn = turn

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
            self._writer.add_text(event.text or event.refusal)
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
        if pcm and self._turn:
            self._report_timings(self._turn, now)
            self._turn = None

    def _report_timings(self, turn: Turn, now: float) -> None:
        """The other stages begin during detection, so they add up to more than the total."""
        session, metrics = self._reply.prompt.session, self._context.services.metrics
        audio_at, transcribed_at = self._reply.first_at[Audio], turn.utterance.transcribed_at
        token_at = min(audio_at, self._reply.first_at.get(Token, audio_at))
        stages_s = {"detection": turn.ended_at - turn.spoke_at}
        asked_at = self._reply.started_at
        if transcribed_at and not session.hears:
            stages_s["transcription"] = transcribed_at - turn.utterance.started_at
            asked_at = min(token_at, max(asked_at, transcribed_at))
        stages_s |= {"first_token": token_at - asked_at, "first_audio": audio_at - token_at}
        for stage, seconds in stages_s.items():
            metrics.turn_stages.labels(session.model, stage).observe(seconds)
        stages_s["total"] = now - turn.spoke_at
        metrics.turn_latency.labels(session.model).observe(stages_s["total"])
        timings = {f"{stage}_ms": round(1000 * seconds) for stage, seconds in stages_s.items()}
        logger.info("Turn answered", extra=fields(model=session.model, **timings))
        if session.settings.report_timings:
            self._writer.fields["timings"] = timings

    def _finish(self, outcome: str) -> None:
        self._reply.discard()
        self._context.response_outcomes.add(outcome)
        requests = self._context.services.metrics.requests
        requests.labels(self._reply.prompt.session.model, "realtime_response", outcome).inc()
