"""Translates between the Live API's events and the core's. Times count from the start of the session."""

import asyncio
import re
import time
from collections import deque
from typing import Any

import msgspec

from gateway.errors import ApiError, about, invalid, quoted
from gateway.ids import new_id
from gateway.media.inline import decode_base64
from gateway.media.pcm import OUTPUT_RATE, to_pcm16
from gateway.realtime.call import Call
from gateway.realtime.core import commands, events
from gateway.realtime.core.items import FunctionCall, FunctionOutput, MessageItem
from gateway.realtime.core.playback import BYTES_PER_MS
from gateway.realtime.core.response import Response
from gateway.realtime.core.session import PCM, AudioFormat
from gateway.realtime.dialects.live.backend import Backend, backend_model
from gateway.realtime.dialects.live.settings import DELEGATE, describe, reads_no_text
from gateway.realtime.dialects.shapes import merged
from gateway.realtime.formats import InputDecoder, OutputEncoder
from gateway.realtime.senders import Sender
from gateway.wire import live, responses
from gateway.wire import realtime as wire
from gateway.wire.common import Json

_ACKNOWLEDGEMENT = "One moment."
_DELEGATED = "A colleague is working on it. The result will follow."
# Commentary that speaks of the caller, and not to them, is a request to the model rather than words to say.
_ABOUT_THE_CALLER = re.compile(r"\bthe (user|caller|customer)\b|\b(introduce|present) yourself\b", re.IGNORECASE)
_MAX_DELEGATIONS = 1000
_USAGE_EVERY_MS = 10_000


def error_event(error: ApiError, client_event_id: str | None = None) -> Json:
    cause = {"client_event_id": client_event_id} if client_event_id else {}
    return {"type": "error", "error": error.envelope()["error"] | {"code": error.code or error.type} | cause, **cause}


class Live:
    """Translates between the Live API's messages and the call's commands and events."""

    name = "live"
    frame_ms: int | None = 40

    def __init__(self, settings: live.LiveSettings, start_event_id: str | None, call: Call) -> None:
        self._call, self._settings, self._event_id = call, settings, start_event_id
        self._carries_audio = not call.transport.frame_ms
        self._described = describe(settings, call.session, with_format=self._carries_audio)
        self._channel = (settings.client or live.Client()).data_channel
        self._format = msgspec.convert(msgspec.to_builtins(settings.audio.format or PCM), AudioFormat)
        self._decoder, self._encoder = InputDecoder(self._format, OUTPUT_RATE), OutputEncoder(self._format)
        self._backend = Backend(call, self._send_timed, self._say, self._backend_done)
        self._delegations: deque[str] = deque(maxlen=_MAX_DELEGATIONS)
        self._acknowledging: asyncio.TimerHandle | None = None
        self._turn_is_waiting = False
        self._started_at, self._usage_due_ms = time.monotonic(), _USAGE_EVERY_MS
        self._turn_ms, self._spoken_ms = (0, 0), 0
        self._transcribed_items: dict[str, str] = {}

    def greeting(self) -> Json:
        return {"type": "session.started", "session": self._described}

    async def receive(self, message: bytes, sender: Sender) -> None:
        try:
            if len(message) <= wire.SMALL_MESSAGE_BYTES:
                event, audio = self._parse(message, sender)
            else:
                event, audio = await self._call.context.services.decoding.run(self._parse, message, sender)
            self._check_models(sender, self._settings.delegation)
            self._event_id = event.event_id
            await (
                self._call.hear(audio, self._format) if isinstance(event, live.Append) else self._handle(event, sender)
            )
        except Exception as error:
            self._call.refuse(error, wire.event_id(message))
        if not self._call.ending:
            self._event_id = None

    def report(self, event: events.Event) -> None:
        match event:
            case events.AudioPlayed(pcm):
                self._play(pcm)
            case events.AudioHeard(data, audio_format) if self._call.copies:
                if audio_format != self._decoder.format:
                    self._decoder = InputDecoder(audio_format, OUTPUT_RATE)
                self._send_to_sidebands("session.input_audio.append", audio=to_pcm16(self._decoder.push(data)))
            case events.Started():
                self._acknowledge("session.started", session=self._described)
                self._event_id = None
                for item in self._settings.input:
                    self._add_message(item.role, item.content[0].text)
            case events.SpeechStarted():
                self._turn_ms = self._now_ms, 0
            case events.InputCommitted():
                self._turn_ms = max(self._turn_ms), self._now_ms
            case events.TranscriptDelta(item_id, _, words):
                self._transcript("input", item_id, words, self._turn_ms[0], self._turn_ms[1] or self._now_ms)
            case events.Transcribed(utterance=said) if said.error:
                self._send(error_event(said.error))
            case events.Transcribed(utterance=said) if said.has_words and said.transcript:
                self._give_backend(said.transcript)
            case events.KeyPressed(key):
                self._call.send({"type": "transport.dtmf.received", "event": key}, to_client=False)
            case events.KeysEntered(text):
                self._give_backend(text)
            case events.PlaybackChanged(change="started"):
                self._spoken_ms = self._now_ms
            case events.WordsPlayed(item_id, words):
                start_ms, self._spoken_ms = self._spoken_ms, self._now_ms
                self._transcript("output", item_id, words, start_ms, self._spoken_ms)
            case events.ResponseDone(response):
                self._send(error_event(response.error)) if response.error else self._delegate_to_client(response)
            case events.Refused(error, client_event_id):
                self._send(error_event(error, client_event_id))
            case events.Ended(reason, error):
                self._cancel_asking_to_wait()
                if error and reason != "expired":
                    self._send(error_event(error))
                reason, usage = (
                    "close_requested" if reason == "transferred" else reason,
                    {"seconds": self._now_ms // 1000},
                )
                self._acknowledge("session.closed", reason=reason, session=self._described, usage=usage)

    @property
    def _now_ms(self) -> int:
        return round(1000 * (time.monotonic() - self._started_at))

    def _parse(self, message: bytes, sender: Sender) -> tuple[live.ClientEvent, bytes]:
        """Parses a client's event and checks that it may send it. Returns it with its decoded audio, if any."""
        event = live.parse_event(message, self._call.context.services.config.limits)
        allowed = self._channel.allowed_client_events
        if sender.is_browser and allowed != "all" and live.type_of(event) not in allowed:
            raise ApiError(f"This data channel may not send {live.type_of(event)}.", "event_not_allowed", param="type")
        if not isinstance(event, live.Append):
            return event, b""
        if not self._carries_audio:
            raise invalid("type", "this session takes its audio from the media track")
        with about("audio"):
            return event, decode_base64(event.audio)

    def _check_models(self, sender: Sender, delegation: live.Delegation | None) -> None:
        """Raises if the sender may not use the session's models or the backend's."""
        request = self._call.context.request
        sender.check_models(request, *self._call.session.models)
        if sender.models is not None and isinstance(delegation, live.ResponsesDelegation):
            sender.check_models(request, backend_model(request, delegation.responses))

    async def _handle(self, event: live.ClientEvent, sender: Sender) -> None:
        match event:
            case live.Mute() | live.Unmute():
                self._call.microphone.muted = isinstance(event, live.Mute)
                self._acknowledge(f"{live.type_of(event)}d")
            case live.AppendContext():
                await self._append_context(event, sender)
                self._acknowledge(f"{live.type_of(event)}ed", start_ms=self._now_ms, end_ms=self._now_ms)
            case live.Update():
                self._update(event.session, sender)
            case live.CreateItem():
                self._backend_settings()
                self._backend.add(event.item)
            case live.CreateResponse():
                if self._backend.is_running:
                    raise ApiError("The backend already has an active response.", "response_already_active")
                self._backend.start(self._backend_settings(), continues=True)
            case live.Close():
                self._call.end("close_requested")
            case live.Start():
                raise ApiError("The session has already started.", "session_already_started", param="type")

    async def _append_context(self, event: live.AppendContext, sender: Sender) -> None:
        """Adds the app's text to the instructions or the conversation. Commentary is spoken too."""
        session = self._call.session
        if not session.takes_turns:
            raise reads_no_text(session, live.type_of(event))  # type: ignore[arg-type]
        if event.delegation_id and event.delegation_id not in self._delegations:
            raise invalid("delegation_id", f"no delegation to the client has the id {quoted(event.delegation_id)}")
        if isinstance(event, live.AppendInstructions):
            instructions = f"{session.instructions}\n\n{event.content}"
            if len(instructions) > live.MAX_INSTRUCTION_CHARS:
                message = f"The instructions would pass the limit of {live.MAX_INSTRUCTION_CHARS:,} characters."
                raise ApiError(message, "limit_exceeded", param="content")
            await self._call.configure(msgspec.structs.replace(session.settings, instructions=instructions), sender)
            return
        self._cancel_asking_to_wait()
        self._add_message("developer", event.content)
        if isinstance(event, live.AppendCommentary) and _ABOUT_THE_CALLER.search(event.content):
            self._call.submit(commands.Respond(when_idle=True))
        elif isinstance(event, live.AppendCommentary):
            self._say(event.content)

    def _add_message(self, role: Any, text: str) -> None:
        self._backend.add(responses.MessageItem(role, text))
        self._call.submit(commands.AddItem(MessageItem("system" if role == "developer" else role, [text])))

    def _update(self, changes: Json, sender: Sender) -> None:
        """Applies a `session.update`, which may change only the delegation's settings."""
        if fixed := changes.keys() - {"delegation", "triggers"}:
            raise invalid(f"session.{min(fixed)[:80]}", "it cannot change once the session has started")
        current = {"model": self._settings.model, "delegation": self._described["delegation"]}
        given = {key: value for key, value in changes.items() if value is not None}
        wanted = wire.convert_field("session", merged(current, given), live.LiveSettings)
        wanted.refuse_unserved()
        if type(wanted.delegation) is not type(self._settings.delegation or live.ClientDelegation()):
            raise invalid("session.delegation.type", "it cannot change once the session has started")
        if isinstance(wanted.delegation, live.ResponsesDelegation):
            backend_model(self._call.context.request, wanted.delegation.responses)
        self._check_models(sender, wanted.delegation)
        self._settings.delegation = wanted.delegation
        self._described["delegation"] = msgspec.to_builtins(wanted.delegation)
        self._acknowledge("session.updated", session=self._described)

    def _backend_settings(self) -> live.Backend:
        """The delegated chat model's settings. Raises if the session has none."""
        if not isinstance(self._settings.delegation, live.ResponsesDelegation):
            raise invalid("type", "this event needs a session whose `delegation` is of the type `responses`")
        return self._settings.delegation.responses

    def _give_backend(self, turn: str) -> None:
        """Passes the caller's turn to the delegated chat model, if there is one, interrupting its reply."""
        if isinstance(self._settings.delegation, live.ResponsesDelegation):
            self._backend.interrupted = self._turn_is_waiting = True
            self._backend.add(responses.MessageItem("user", turn))
            self._answer_turn()

    def _answer_turn(self) -> None:
        """Starts the backend's answer to a waiting turn, once it is free."""
        if self._turn_is_waiting and not self._backend.is_running:
            self._turn_is_waiting = False
            self._backend.start(self._backend_settings(), continues=False)

    def _backend_done(self, calls_tools: bool) -> None:
        if calls_tools:
            self._ask_to_wait_later()
        self._answer_turn()

    def _delegate_to_client(self, response: Response) -> None:
        """Tells the app if the response called the `delegate` tool, and gives the model that call's output."""
        calls = [item for item in response.output if isinstance(item, FunctionCall) and item.name == DELEGATE.name]
        if calls := [call for call in calls if call.status == "completed"]:
            self._delegations.append(new_id("del_"))
            delegation = {"id": self._delegations[-1], "type": "delegation", "target": "client"}
            self._send_timed({"type": "session.delegation.created", "delegation": delegation})
            if len(calls) == len(response.output):
                self._ask_to_wait_later()
        for call in calls:
            self._call.submit(commands.AddItem(FunctionOutput(call.call_id, _DELEGATED)))

    def _ask_to_wait_later(self) -> None:
        """Has "One moment." said after the delegation's delay, unless a result comes first."""
        self._cancel_asking_to_wait()
        delay_s = (self._settings.delegation or live.ClientDelegation()).acknowledgement_delay_ms / 1000
        self._acknowledging = asyncio.get_running_loop().call_later(delay_s, self._say, _ACKNOWLEDGEMENT)

    def _cancel_asking_to_wait(self) -> None:
        if self._acknowledging:
            self._acknowledging.cancel()

    def _say(self, text: str) -> None:
        """Speaks a text word for word, since a small chat model would change its facts."""
        self._cancel_asking_to_wait()
        if text.strip():
            gives_way = isinstance(self._settings.delegation, live.ResponsesDelegation)
            self._call.submit(commands.Say(text.strip(), when_idle=True, gives_way=gives_way))

    def _play(self, pcm: bytes) -> None:
        """Sends a frame of the reply's audio to the client and the sidebands, and the usage when that is due."""
        now_ms = self._now_ms
        self._send_to_sidebands(
            "session.output_audio.delta", delta=pcm, start_ms=now_ms, end_ms=now_ms + len(pcm) // BYTES_PER_MS
        )
        if self._carries_audio and (audio := self._encoder.push(pcm)):
            self._call.outbox.send(msgspec.json.encode({"type": "session.output_audio.delta", "delta": audio}))
        if now_ms >= self._usage_due_ms:
            self._usage_due_ms += _USAGE_EVERY_MS
            self._send({"type": "session.usage.updated", "usage": {"seconds": now_ms // 1000}})

    def _transcript(self, side: str, item_id: str, words: str, start_ms: int, end_ms: int) -> None:
        """Sends more of the caller's or the assistant's transcript.

        Clients join all of a side's fragments, so a space goes between two turns.
        """
        if self._transcribed_items.get(side, item_id) != item_id:
            words = f" {words.lstrip()}"
        self._transcribed_items[side] = item_id
        self._send({"type": f"session.{side}_transcript.delta", "delta": words, "start_ms": start_ms, "end_ms": end_ms})

    def _send_to_sidebands(self, kind: str, /, **fields: Any) -> None:
        """Sends audio to the sidebands alone."""
        if self._call.copies:
            self._call.send(msgspec.json.encode({"type": kind, **fields}), to_client=False)

    def _acknowledge(self, kind: str, /, **fields: Any) -> None:
        """Sends an event that answers the client's latest, with that one's id."""
        self._send({"type": kind, **fields, **({"client_event_id": self._event_id} if self._event_id else {})})

    def _send_timed(self, event: Json) -> None:
        """Sends a backend's event, with the session's time if it starts a delegation."""
        self._send(event | {"offset_ms": self._now_ms} if "delegation" in event else event)

    def _send(self, event: Json) -> None:
        """Sends an event to the sidebands, and to the client unless it is a browser that may not have it."""
        allowed = "all" if self._carries_audio else self._channel.allowed_server_events
        selector = live.EventSelector(event["type"], event.get("event", {}).get("type"))
        self._call.send(event, to_client=allowed == "all" or selector in allowed)
