"""One Live session: turns its commands into the events of a realtime call."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator

import msgspec

from gateway.errors import ApiError, about, quoted
from gateway.media.inline import decode_base64
from gateway.media.pcm import OUTPUT_RATE, to_pcm16
from gateway.pipelines.context import RequestContext
from gateway.realtime.call import Call, Input
from gateway.realtime.formats import InputDecoder
from gateway.realtime.inbox import Command, Inbox, Notice
from gateway.realtime.live.backend import Backend, check_backend
from gateway.realtime.live.settings import DELEGATE, describe, reads_no_text
from gateway.realtime.live.sink import LiveSink
from gateway.realtime.playback import BYTES_PER_MS
from gateway.realtime.session import Session, merged
from gateway.realtime.state import State
from gateway.wire import live, responses
from gateway.wire import realtime as wire
from gateway.wire.common import Json, new_id
from gateway.wire.decoding import invalid

_ACKNOWLEDGEMENT = "One moment."
_DELEGATED = "A colleague is working on it. The result will follow."
# Commentary that speaks of the caller, and not to them, is a request to the model rather than words to say.
_ABOUT_THE_CALLER = re.compile(r"\bthe (user|caller|customer)\b|\b(introduce|present) yourself\b", re.IGNORECASE)
_MAX_UNSPOKEN = 1000
# A client may send nothing after it mutes, and a turn ends only in a pause.
_MUTING_SILENCE = bytes(300 * BYTES_PER_MS)


class LiveSession:
    def __init__(
        self,
        request: RequestContext,
        settings: live.LiveSettings,
        session: Session,
        sink: LiveSink,
        inbox: Inbox,
        *,
        over_websocket: bool,
    ) -> None:
        self.call = Call(request, session, sink, "live")
        self._context, self._settings, self._sink, self._inbox = self.call.context, settings, sink, inbox
        self._over_websocket = over_websocket
        self._decoder = InputDecoder(settings.audio.format or wire.Pcm(), OUTPUT_RATE)
        self._backend = Backend(self._context, sink, inbox)
        self._channel = (settings.client or live.Client()).data_channel
        self._muted = self._turn_is_waiting = False
        self._unspoken: deque[Json] = deque(maxlen=_MAX_UNSPOKEN)
        """The responses to make once nobody is speaking."""
        self._delegations: deque[str] = deque(maxlen=_MAX_UNSPOKEN)
        self._acknowledging: asyncio.Task[None] | None = None
        sink.session = describe(settings, session, over_websocket=over_websocket)
        if not over_websocket and self._channel.allowed_server_events != "all":
            sink.allowed = set(self._channel.allowed_server_events)

    async def run(self) -> str:
        return await self.call.run(self._events())

    async def _events(self) -> AsyncIterator[Input]:
        for item in self._settings.input:
            self._backend.add(responses.MessageItem(item.role, item.content[0].text))
            yield _message(item.role, item.content[0].text)
        async for entry in self._inbox:
            self._sink.client_event_id = None
            try:
                if isinstance(entry, Command):
                    events = await self._handle_command(entry)
                else:
                    events = self._notice(entry) if isinstance(entry, Notice) else [self._hear(entry.pcm)]
            except Exception as error:
                event_id = wire.event_id(entry.data) if isinstance(entry, Command) else None
                self._sink.send_error(self._context.explain(error), event_id)
                events = []
            for event in events:
                yield event
            if self._unspoken and self.call.state is State.IDLE:
                yield wire.CreateResponse(self._unspoken.popleft())
            if self._inbox.end_reason is None:
                self._sink.client_event_id = None

    async def _handle_command(self, command: Command) -> list[Input]:
        services = self._context.services
        if len(command.data) <= wire.SMALL_MESSAGE_BYTES:
            event, pcm = self._parse(command)
        else:
            event, pcm = await services.decoding.run(self._parse, command)
        self._sink.client_event_id = event.event_id
        self._sender = command.sender
        self._check_sender(self._settings.delegation)
        match event:
            case live.Append():
                return [self._hear(pcm)]
            case live.Mute() | live.Unmute():
                self._muted = isinstance(event, live.Mute)
                self._sink.acknowledge(f"{live.type_of(event)}d")
                return [wire.Samples(_MUTING_SILENCE)] if self._muted else []
            case live.AppendContext():
                events = self._append_context(event)
                now_ms = self._sink.now_ms
                self._sink.acknowledge(f"{live.type_of(event)}ed", start_ms=now_ms, end_ms=now_ms)
                return events
            case live.Update():
                self._update(event.session)
            case live.CreateItem():
                self._backend_settings()
                self._backend.add(event.item)
            case live.CreateResponse():
                if self._backend.is_running:
                    raise ApiError("The backend already has an active response.", "response_already_active")
                self._backend.start(self._backend_settings(), self._context.session.instructions, continues=True)
            case live.Close():
                self._inbox.end("close_requested")
            case live.Start():
                raise ApiError("The session has already started.", "session_already_started", param="type")
        return []

    def _check_sender(self, delegation: live.Delegation | None) -> None:
        if self._sender.models is not None:
            models, registry = self._context.session.models, self._context.services.registry
            if isinstance(delegation, live.ResponsesDelegation):
                models.append(registry.require(registry.name(delegation.responses.model, "chat"), "chat").name)
            self._sender.check_models(self._context.request, *models)

    def _parse(self, command: Command) -> tuple[live.ClientEvent, bytes]:
        """The event, and its audio as 24 kHz PCM."""
        event = live.parse_event(command.data, self._context.services.config.limits)
        allowed = self._channel.allowed_client_events
        if command.sender.is_browser and allowed != "all" and live.type_of(event) not in allowed:
            raise ApiError(f"This data channel may not send {live.type_of(event)}.", "event_not_allowed", param="type")
        if not isinstance(event, live.Append):
            return event, b""
        if not self._over_websocket:
            raise invalid("type", "a WebRTC session takes its audio from the media track")
        with about("audio"):
            return event, to_pcm16(self._decoder.push(decode_base64(event.audio)))

    def _hear(self, pcm: bytes) -> wire.Samples:
        self._sink.reflect("session.input_audio.append", audio=pcm)
        return wire.Samples(bytes(len(pcm)) if self._muted else pcm)

    def _append_context(self, event: live.AppendContext) -> list[Input]:
        session = self._context.session
        if session.duplex:
            raise reads_no_text(session, "session." + type(event).__name__.removeprefix("Append").lower() + ".append")
        if event.delegation_id and event.delegation_id not in self._delegations:
            raise invalid("delegation_id", f"no delegation to the client has the id {quoted(event.delegation_id)}")
        if isinstance(event, live.AppendInstructions):
            instructions = f"{session.instructions}\n\n{event.content}"
            if len(instructions) > live.MAX_INSTRUCTION_CHARS:
                message = f"The instructions would pass the limit of {live.MAX_INSTRUCTION_CHARS:,} characters."
                raise ApiError(message, "limit_exceeded", param="content")
            return [wire.UpdateSession({"instructions": instructions})]
        self._cancel_acknowledgement()
        self._backend.add(responses.MessageItem("developer", event.content))
        if isinstance(event, live.AppendCommentary) and _ABOUT_THE_CALLER.search(event.content):
            self._unspoken.append({})
        elif isinstance(event, live.AppendCommentary):
            self._say(event.content)
        return [_message("developer", event.content)]

    def _update(self, changes: Json) -> None:
        if fixed := changes.keys() - {"delegation", "triggers"}:
            raise invalid(f"session.{min(fixed)[:80]}", "it cannot change once the session has started")
        current = {"model": self._settings.model, "delegation": self._sink.session["delegation"]}
        given = {key: value for key, value in changes.items() if value is not None}
        wanted = wire.convert_field("session", merged(current, given), live.LiveSettings)
        wanted.refuse_unserved()
        if type(wanted.delegation) is not type(self._settings.delegation or live.ClientDelegation()):
            raise invalid("session.delegation.type", "it cannot change once the session has started")
        if isinstance(wanted.delegation, live.ResponsesDelegation):
            check_backend(self._context.request, wanted.delegation.responses)
        self._check_sender(wanted.delegation)
        self._settings.delegation = wanted.delegation
        self._sink.session["delegation"] = msgspec.to_builtins(wanted.delegation)
        self._sink.acknowledge("session.updated", session=self._sink.session)

    def _notice(self, notice: Notice) -> list[Input]:
        delegation = self._settings.delegation
        if notice.kind == "response.done":
            items = notice.fields["response"]["output"]
            calls = [item for item in items if item.get("name") == DELEGATE["name"] and item["status"] == "completed"]
            if calls:
                self._delegate_to_client(has_spoken=len(items) > len(calls))
            return [wire.CreateItem(wire.OutputItem(call["call_id"], _DELEGATED)) for call in calls]
        if notice.kind == "input_audio_buffer.speech_started" and isinstance(delegation, live.ResponsesDelegation):
            self._backend.interrupted = True
            self._unspoken.clear()
        elif notice.kind == "backend.said" and not self._backend.interrupted:
            self._cancel_acknowledgement()
            self._say(notice.fields["text"])
        elif notice.kind == "backend.done" and notice.fields["calls_tools"] and not self._backend.is_running:
            self._acknowledge_later()
        elif notice.fields.get("transcript") and isinstance(delegation, live.ResponsesDelegation):
            self._backend.add(responses.MessageItem("user", notice.fields["transcript"]))
            self._turn_is_waiting = True
        if self._turn_is_waiting and not self._backend.is_running:
            self._turn_is_waiting = False
            self._backend.start(self._backend_settings(), self._context.session.instructions, continues=False)
        if notice.kind == "acknowledge":
            self._say(_ACKNOWLEDGEMENT)
        return []

    def _delegate_to_client(self, *, has_spoken: bool) -> None:
        self._delegations.append(new_id("del_"))
        delegation = {"id": self._delegations[-1], "type": "delegation", "target": "client"}
        self._sink.emit("session.delegation.created", delegation=delegation, offset_ms=self._sink.now_ms)
        if not has_spoken:
            self._acknowledge_later()

    def _acknowledge_later(self) -> None:
        async def wait() -> None:
            await asyncio.sleep((self._settings.delegation or live.ClientDelegation()).acknowledgement_delay_ms / 1000)
            self._inbox.put(Notice("acknowledge", {}))

        self._cancel_acknowledgement()
        self._acknowledging = self._context.start(wait())

    def _cancel_acknowledgement(self) -> None:
        if self._acknowledging:
            self._acknowledging.cancel()

    def _say(self, text: str) -> None:
        """Word for word, since a small chat model would change the facts."""
        if text.strip():
            self._unspoken.append({"instructions": f"Say exactly the following: {text}", "tool_choice": "none"})

    def _backend_settings(self) -> live.Backend:
        if not isinstance(self._settings.delegation, live.ResponsesDelegation):
            raise invalid("type", "this event needs a session whose `delegation` is of the type `responses`")
        return self._settings.delegation.responses


def _message(role: str, text: str) -> wire.CreateItem:
    return wire.CreateItem(wire.MessageItem(role, [wire.TextContent(text)]))  # type: ignore[arg-type]
