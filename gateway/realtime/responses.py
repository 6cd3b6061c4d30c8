"""The responses that are under way: at most one in the conversation, and a few beside it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.broker.messages import Audio, Done, Token
from gateway.errors import ApiError
from gateway.realtime.conversation import Conversation
from gateway.realtime.draft import Draft
from gateway.realtime.outbox import Outbox
from gateway.realtime.scope import Scope
from gateway.realtime.writer import CancelReason, ResponseWriter

MAX_OUT_OF_BAND = 8

# What waits here when the caller interrupts still has to cross a slow link before the news does.
_MAX_WAITING_BYTES = 64_000


@dataclass(eq=False)
class _Response:
    writer: ResponseWriter
    draft: Draft
    speech_ended: float | None
    task: asyncio.Task[None] = field(init=False)


class Responses:
    """`on_quiet` is called whenever the response in the conversation ends of its own accord."""

    def __init__(self, scope: Scope, outbox: Outbox, conversation: Conversation, on_quiet: Callable[[], None]) -> None:
        self.latest_id = ""
        """That of the latest response in the conversation, even if it has ended."""
        self.plays_until: float | None = None
        """When a client that plays that response as it comes falls silent."""
        self._scope = scope
        self._outbox = outbox
        self._conversation = conversation
        self._on_quiet = on_quiet
        self._running: dict[str, _Response] = {}

    @property
    def active(self) -> bool:
        """Whether a response in the conversation is under way."""
        return self.latest_id in self._running

    def check_room(self, *, in_band: bool) -> None:
        if in_band and self.active:
            message = f"The conversation already has an active response, {self.latest_id}. Wait for it or cancel it."
            raise ApiError(message, "conversation_already_has_active_response")
        if not in_band and len(self._running) - self.active >= MAX_OUT_OF_BAND:
            message = f"The call is at its limit of {MAX_OUT_OF_BAND} out-of-band responses at once."
            raise ApiError(message, "rate_limit_exceeded", status=429)

    def start(
        self, draft: Draft, *, in_band: bool, metadata: dict[str, str] | None = None, speech_ended: float | None = None
    ) -> None:
        """`speech_ended` is when the caller finished the turn that this answers."""
        writer = ResponseWriter(self._outbox, draft.plan.session, self._conversation if in_band else None, metadata)
        if draft.plan.reads:
            # The item marks its text as read, even if the response is cancelled before any audio.
            writer.open_message()
        response = self._running[writer.id] = _Response(writer, draft, speech_ended)
        response.task = self._scope.start(self._run(response))
        if in_band:
            self.latest_id, self.plays_until = writer.id, None

    def cancel(self, reason: CancelReason | None, response_id: str | None = None) -> bool:
        """The one in the conversation, unless another is named. False if it was not under way."""
        response = self._running.get(response_id or self.latest_id)
        if response:
            response.task.cancel()
            response.writer.cancel(reason)
            self._forget(response, "cancelled")
            if response.writer.id == self.latest_id:
                self.plays_until = time.monotonic()
        return response is not None

    def cancel_all(self) -> None:
        for response_id in list(self._running):
            self.cancel(None, response_id)

    async def _run(self, response: _Response) -> None:
        try:
            response.writer.complete(await self._relay(response))
            self._forget(response, "ok")
        except Exception as error:
            failure = self._scope.explain(error)
            response.writer.fail(failure)
            self._forget(response, failure.outcome)
        if response.writer.id == self.latest_id:
            self.plays_until = max(self.plays_until or 0, time.monotonic())
            self._on_quiet()

    async def _relay(self, response: _Response) -> Done:
        writer = response.writer
        async for event in response.draft.events():
            await self._outbox.room(_MAX_WAITING_BYTES)
            if isinstance(event, Token):
                writer.add_text(event.text)
                for delta in event.calls:
                    writer.add_call(delta)
            elif isinstance(event, Audio):
                self._play(response, event.pcm)
            elif not isinstance(event, Done):
                writer.add_timing(event.words)
        assert isinstance(event, Done)
        return event

    def _play(self, response: _Response, pcm: bytes) -> None:
        now, writer, before_s = time.monotonic(), response.writer, response.writer.audio_s
        writer.add_audio(pcm)
        if writer.id == self.latest_id:
            self.plays_until = max(self.plays_until or 0, now) + writer.audio_s - before_s
        if pcm and response.speech_ended is not None:
            latency = self._scope.context.services.metrics.turn_latency
            latency.labels(response.draft.plan.session.model).observe(now - response.speech_ended)
            response.speech_ended = None

    def _forget(self, response: _Response, result: str) -> None:
        response.draft.discard()
        del self._running[response.writer.id]
        requests = self._scope.context.services.metrics.requests
        requests.labels(response.draft.plan.session.model, "realtime_response", result).inc()
