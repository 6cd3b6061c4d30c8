"""Runs one call: joins its state machine to a transport, a dialect, the models and the clock."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple, Protocol

from gateway.broker.messages import FRAME_S, MAX_BURST_FRAMES
from gateway.errors import ApiError
from gateway.media.vad import RATE
from gateway.pipelines.context import RequestContext
from gateway.pipelines.waking import keep_awake
from gateway.realtime.aftermath import Aftermath
from gateway.realtime.context import CallContext
from gateway.realtime.core import commands, conversation, events
from gateway.realtime.core.machine import Machine
from gateway.realtime.core.playback import BYTES_PER_MS
from gateway.realtime.core.ports import Responder
from gateway.realtime.core.session import AudioFormat, Session, Settings
from gateway.realtime.outbox import ClientStalled, Outbox
from gateway.realtime.responders.chat import ChatResponder, ReadingResponder
from gateway.realtime.responders.duplex import DuplexResponder
from gateway.realtime.senders import Sender
from gateway.realtime.sessions import resolve
from gateway.realtime.turns.listener import TurnListener
from gateway.realtime.turns.microphone import Microphone
from gateway.realtime.turns.recognizer import Recognizer
from gateway.wire.common import Json

_RESPONDERS: dict[str, Callable[[CallContext, Session], Responder]] = {
    "chat": ChatResponder,
    "transcription": ChatResponder,
    "reading": ReadingResponder,
    "duplex": DuplexResponder,
}
# Responses pause far below this, so only a client that asks for much and reads nothing is made to wait.
_MAX_UNSENT_BYTES = 4_000_000
# A data channel cannot be made to wait, so a client that gets this far ahead of its call is cut off.
_MAX_UNREAD_BYTES = 32_000_000
_ENTRY_BYTES = 200
# A reply may run 20 s ahead of its playback, so most free their slots long before they have been heard.
_MAX_UNPLAYED_BYTES = 20_000 * BYTES_PER_MS
# Each holds its audio and a job, so a client that commits faster than they finish is made to wait.
_MAX_TRANSCRIBING = 8
# A second or two of audio. More is a recording, which must not hold up other calls' frames.
_LIVE_BYTES = 75_000
# A frame this short takes less time to prepare than to hand to another thread and back.
_INLINE_S = 0.07
_SAME_PRESS_S = 0.5
_PIECE_BYTES = 1 << 18
# A clock that has fallen further behind than this starts afresh, rather than catch up in a burst.
_MAX_LAG_S = 0.2


class Transport(Protocol):
    """A connection to a caller."""

    frame_ms: int | None
    """How much audio `play` takes at a time. None if the transport carries only messages."""

    @property
    def is_ready(self) -> bool:
        """Whether the caller would hear what is played. Until then, playback waits."""

    async def run(self, call: "Call") -> commands.EndReason:
        """Gives what the caller sends to `call.receive`, until the caller leaves."""

    async def transmit(self, message: bytes) -> None:
        """Sends one message, and waits while the connection has no room."""

    def play(self, pcm: bytes) -> None:
        """Sends one frame of a reply's audio on the connection's media."""


class Dialect(Protocol):
    """Translates between one protocol's messages and the core's commands and events."""

    name: str
    frame_ms: int | None
    """How much audio the dialect's messages carry at a time, if the server is to play replies through them."""

    async def receive(self, message: bytes, sender: Sender) -> None:
        """Turns a client's message into commands for the call."""

    def report(self, event: events.Event) -> None:
        """Turns one of the call's events into messages for its client."""

    def greeting(self) -> Json:
        """The first event for a sideband."""


class _Input(NamedTuple):
    """A message with its sender, or audio with its format, waiting in the call's inbox."""

    data: bytes
    source: Sender | AudioFormat


async def ticks(interval_ms: int) -> AsyncIterator[None]:
    """Yields at a steady rate, which does not drift with the time that the loop's body takes."""
    due = time.monotonic()
    while True:
        yield
        due = max(due + interval_ms / 1000, time.monotonic() - _MAX_LAG_S)
        await asyncio.sleep(due - time.monotonic())


class Call:
    """One call in progress, which connects its state machine to a transport and a dialect.

    All that the caller sends passes through one inbox, so it takes effect in the order that it came.
    """

    def __init__(
        self, request: RequestContext, session: Session, transport: Transport, dialect: Callable[["Call"], Dialect]
    ) -> None:
        self.context, self.transport = CallContext(request, self.submit, self._drain), transport
        self.outbox = Outbox(transport.transmit, request.services.config.limits.stalled_client_s)
        self.copies: set[Callable[[bytes], None]] = set()
        """Each is given every message, for a sideband."""
        self.microphone, self.recognizer = Microphone(session), Recognizer(self.context)
        self.session, self.id = session, session.id
        self.dialect = dialect(self)
        self.observers: list[events.Emit] = [self.dialect.report]
        self.ending: commands.End | None = None
        self._inbox: asyncio.Queue[_Input | commands.Command] = asyncio.Queue()
        self._unread_bytes = 0
        self._commands: deque[tuple[commands.Command, str | None]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0
        self._progress, self._ended = asyncio.Event(), asyncio.Event()
        self._outcomes: set[str] = set()
        self._latest_key = "", "", 0.0
        reported = request.services.config.calls
        self._frame_ms = transport.frame_ms or self.dialect.frame_ms
        """How much of a reply the server plays at a time. None if the client plays them."""
        is_reported = reported.record or reported.webhook_url
        self._aftermath = Aftermath(request, plays=bool(self._frame_ms)) if is_reported else None

    async def run(self) -> str:
        """Holds the call until it ends, and returns its outcome for the metrics."""
        metrics, outcome = self.context.services.metrics, "error"
        metrics.calls.inc()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self.outbox.deliver())
                await self._converse()
            # A call whose every reply failed has failed too.
            outcome = "ok" if "ok" in self._outcomes else min(self._outcomes - {"cancelled"}, default="ok")
            outcome = self.failure.outcome if self.failure else outcome
        except* ClientStalled:
            outcome = "stalled"
        finally:
            metrics.calls.dec()
            metrics.requests.labels(self.session.model, self.dialect.name, outcome).inc()
        return outcome

    @property
    def failure(self) -> ApiError | None:
        """Why the server ended the call before its time, if it did."""
        return self.ending.error if self.ending and self.ending.reason != "expired" else None

    def end(self, reason: commands.EndReason, error: ApiError | None = None) -> None:
        """Ends the call. The first reason holds, and what is still in the inbox is dropped."""
        self.ending = self.ending or commands.End(reason, error)
        self._ended.set()

    def fail(self, error: ApiError) -> None:
        self.end("connection_lost", error)

    def receive(self, data: bytes, source: Sender | AudioFormat) -> None:
        """Takes a message of the dialect and its sender, or audio from the transport's media and its format."""
        self._unread_bytes += len(data) + _ENTRY_BYTES
        if self._unread_bytes > _MAX_UNREAD_BYTES and not self._inbox.empty():
            self.end("connection_lost")
        if not self.ending:
            self._inbox.put_nowait(_Input(data, source))

    async def caught_up(self) -> None:
        """Waits until all that was received has been handled, for a transport that can make its client wait."""
        await self._inbox.join()

    def send(self, event: Json | bytes, *, to_client: bool = True) -> None:
        """Sends an event to the sidebands and, unless told not to, to the client."""
        message = event if isinstance(event, bytes) else self.outbox.encode(event)
        if to_client:
            self.outbox.send(message)
        for copy in list(self.copies):
            copy(message)

    def submit(self, command: commands.Command, client_event_id: str | None = None) -> None:
        """Gives the state machine a command. One that an event sets off waits until the current one is done."""
        if isinstance(command, commands.End):
            self.end(command.reason, command.error)
        if self.ending:
            return
        self._commands.append((command, client_event_id))
        if len(self._commands) > 1:
            return
        while self._commands:
            try:
                self.machine.handle(self._commands[0][0], time.monotonic())
            except Exception as error:
                self.refuse(error, self._commands[0][1])
            self._commands.popleft()
        self._progress.set()
        self._set_timer()

    def press(self, key: str, source: str) -> None:
        """Takes a key of the caller's keypad. Some gateways signal one press in two ways, which `source` names."""
        (last_key, last_source, at), self._latest_key = self._latest_key, (key, source, time.monotonic())
        if key != last_key or source == last_source or self._latest_key[2] - at > _SAME_PRESS_S:
            self.submit(commands.PressKey(key))
        else:
            self._latest_key = "", "", 0.0

    def refuse(self, error: Exception, client_event_id: str | None = None) -> None:
        """Tells the client that something failed. The call goes on."""
        self._emit(events.Refused(self.context.explain(error), client_event_id))

    async def configure(self, settings: Settings, sender: Sender) -> None:
        """Applies new settings, as far as the responder can take them. Raises if the sender may not ask for them."""
        wanted = await self.resolve(settings, sender)
        if (possible := self.machine.responder.restrict(wanted)) != wanted.settings:
            wanted = await self.resolve(possible, sender)
        self.submit(commands.Configure(wanted))

    async def resolve(self, settings: Settings, sender: Sender) -> Session:
        """The session that `settings` come to, if the sender may ask for it."""
        wanted = await resolve(self.context.request, settings, self.session)
        sender.check_change(self.context.request, self.session, wanted)
        return wanted

    async def hear(self, data: bytes, audio_format: AudioFormat) -> None:
        """Takes more of the caller's audio. Raises, having taken none of it, if the call cannot hold it."""
        services, session = self.context.services, self.session
        seconds = audio_format.seconds(data)
        if not session.takes_turns and seconds > (burst_s := MAX_BURST_FRAMES * FRAME_S):
            message = (
                f"Model {session.model!r} hears in real time, so send audio as it is spoken, at most {burst_s:.0f} s "
                "at once. Send a recording to /v1/chat/completions."
            )
            raise ApiError(message, "limit_exceeded", param="audio")
        if self.machine.listener.buffered_bytes > 2 * RATE * (limit_s := services.config.limits.call_s):
            message = f"The input buffer holds more than the limit of {limit_s:g} s of audio. Commit or clear it."
            raise ApiError(message, "limit_exceeded", param="audio")
        await self.wait_for_room(round(2 * RATE * seconds))
        if not self.microphone.muted:
            self._emit(events.AudioHeard(data, audio_format))
        if seconds <= _INLINE_S:
            return self._append(self.microphone.push(data, audio_format, session))
        pool = services.streaming if len(data) <= _LIVE_BYTES else services.decoding
        for start in range(0, len(data), _PIECE_BYTES):
            self._append(
                await pool.run(self.microphone.push, data[start : start + _PIECE_BYTES], audio_format, session)
            )
            await self.wait_for_room()
        return None

    async def wait_for_room(self, audio_bytes: int = 0) -> None:
        """Waits until the call can hold another utterance, and that much more audio. Raises if it never could."""
        room, held = (
            conversation.MAX_BYTES - self.machine.listener.buffered_bytes - audio_bytes,
            self.machine.conversation,
        )
        if audio_bytes and room < 0:
            limit = f"{conversation.MAX_BYTES / 1e6:g} MB for a call"
            raise ApiError(
                f"The audio would pass the limit of {limit}. Commit or clear.", "limit_exceeded", param="audio"
            )
        while len(held.transcribing) >= _MAX_TRANSCRIBING or held.transcribing_bytes > max(0, room):
            await self._next_command()

    async def _converse(self) -> None:
        """Starts the state machine and its tasks, waits for the call to end, and winds it up."""
        context, limit_s = self.context, self.context.services.config.limits.call_s
        frame_ms, listener = self._frame_ms, TurnListener(self.session, self.recognizer)
        self.machine = Machine(self.session, listener, self._responder, self._emit, plays=bool(frame_ms))
        self._emit(events.Started(self.session))
        try:
            context.start(keep_awake(context.request, lambda: self.session.models))
            for work in (self._run_transport(), self._read_inbox(), *([self._play(frame_ms)] if frame_ms else [])):
                context.start(work)
            await asyncio.wait_for(self._ended.wait(), limit_s)
        except TimeoutError:
            self.end("expired", ApiError(f"The call has reached the length limit of {limit_s:g} s.", "session_expired"))
        finally:
            self.end("connection_lost")
            if context.services.config.calls.webhook_url:
                self.machine.handle(commands.WrapUp(), time.monotonic())
            ending, items = self.ending or commands.End("connection_lost"), list(self.machine.conversation.items)
            self.machine.handle(ending, time.monotonic())
            if self._timer:
                self._timer.cancel()
            try:
                if self._aftermath:
                    await self._aftermath.finish(self.id, self.session.model, items, ending)
            finally:
                await context.cancel_tasks()
        self.outbox.close()

    def _append(self, audio: commands.AppendAudio) -> None:
        """Gives the state machine the caller's audio, and any keys that were heard in it."""
        self.submit(audio)
        while self.microphone.keys:
            self.press(self.microphone.keys.popleft(), "tone")

    def _responder(self, session: Session) -> Responder:
        return _RESPONDERS[session.kind](self.context, session)

    def _emit(self, event: events.Event) -> None:
        """Passes an event to the transport, the echo canceller, the metrics and the observers."""
        if isinstance(event, events.AudioPlayed) and self.transport.frame_ms:
            self.transport.play(event.pcm)
        elif isinstance(event, events.OutputDelta) and isinstance(event.delta, bytes):
            self.microphone.echo.play(event.delta)
        elif isinstance(event, events.Interrupted | events.ItemTruncated):
            self.microphone.echo.stop()
        elif isinstance(event, events.Configured):
            self.session = event.session
        elif isinstance(event, events.ResponseDone):
            error, session = event.response.error, event.response.session
            outcome = error.outcome if error else "cancelled" if event.response.status == "cancelled" else "ok"
            self._outcomes.add(outcome)
            self.context.services.metrics.requests.labels(session.model, "realtime_response", outcome).inc()
        if self._aftermath:
            self._aftermath.observe(event)
        for observe in self.observers:
            observe(event)

    async def _run_transport(self) -> None:
        """Runs the transport, and ends the call when it ends."""
        try:
            self.end(await self.transport.run(self))
        finally:
            self.end("connection_lost")

    async def _read_inbox(self) -> None:
        """Handles the inbox's messages, audio and ticks, one at a time."""
        while entry := await self._inbox.get():
            try:
                self._unread_bytes -= len(entry.data) + _ENTRY_BYTES if isinstance(entry, _Input) else 0
                match entry:
                    case _Input(data, Sender() as sender):
                        await self.dialect.receive(data, sender)
                    case _Input(data, AudioFormat() as audio_format):
                        await self.hear(data, audio_format)
                    case commands.Command():
                        self.submit(entry)
            except Exception as error:
                self.refuse(error)
            del entry
            await self.outbox.drain(_MAX_UNSENT_BYTES)
            self._inbox.task_done()
            # A flood of messages would otherwise keep other calls waiting.
            if not self._inbox.empty():
                await asyncio.sleep(0)

    async def _play(self, frame_ms: int) -> None:
        """Plays a frame of the replies at a steady rate, whenever the transport is ready."""
        assert self.machine.playback
        is_ready = False
        async for _ in ticks(frame_ms):
            if not self.transport.frame_ms:
                await self.outbox.drain()
            was_ready, is_ready = is_ready, self.transport.is_ready
            if is_ready and not was_ready and (pcm := self.machine.playback.unplayed):
                self.microphone.echo.resume(pcm)
            if is_ready:
                self.submit(commands.Play(frame_ms * BYTES_PER_MS))

    def _set_timer(self) -> None:
        """Schedules the next `Tick` that the state machine wants.

        Ticks go through the inbox, so that audio which has come is heard before it can be missed.
        """
        wake_at = self.machine.wake_at
        if wake_at is not None and (self._timer is None or wake_at < self._timer_at):
            if self._timer:
                self._timer.cancel()
            delay_s, self._timer_at = max(0.001, wake_at - time.monotonic()), wake_at
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self._inbox.put_nowait(commands.Tick())

    async def _drain(self) -> None:
        """Waits until the client, and the server's own playback, can take more of a reply."""
        await self.outbox.drain()
        while self.machine.playback and self.machine.playback.backlog_bytes > _MAX_UNPLAYED_BYTES:
            await self._next_command()

    async def _next_command(self) -> None:
        """Waits until the state machine has handled another command."""
        self._progress.clear()
        await self._progress.wait()
