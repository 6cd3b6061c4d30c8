"""A call with a model that has no turns: all that the caller sends is heard, and all that the model says is sent."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from gateway.broker.messages import FRAME_BYTES, FRAME_S, MAX_BURST_FRAMES, Converse, Sample, Token
from gateway.errors import ApiError, about
from gateway.media.inline import decode_base64
from gateway.media.pcm import OUTPUT_RATE, to_pcm16
from gateway.pipelines.duplex import Line
from gateway.realtime.audio import AudioDecoder
from gateway.realtime.conversation import Conversation
from gateway.realtime.listener import Listener
from gateway.realtime.outbox import Outbox
from gateway.realtime.scope import Scope
from gateway.realtime.session import Session
from gateway.realtime.stretches import Stretches
from gateway.realtime.turns import TurnEvent
from gateway.realtime.utterance import Utterance
from gateway.realtime.writer import ResponseWriter
from gateway.wire import realtime as wire
from gateway.wire.common import Json, voice_name

_MAX_APPEND_BYTES = MAX_BURST_FRAMES * FRAME_BYTES
# While this much waits for a slow client, the model is paused.
_MAX_WAITING_BYTES = 64_000
# Clients stop their playback when the caller starts to speak, and here it is for the model to decide whether to.
_INTERRUPTIONS = ("input_audio_buffer.speech_started", "input_audio_buffer.speech_stopped")


class Duplex:
    """Takes the place of `TurnTaking`. Making one asks for a seat; `end` is called if there is none, or it is lost."""

    def __init__(
        self,
        scope: Scope,
        outbox: Outbox,
        conversation: Conversation,
        session: Session,
        end: Callable[[ApiError], None],
    ) -> None:
        self._scope = scope
        self._outbox = outbox
        self._conversation = conversation
        self._end = end
        self._stretches = Stretches(outbox, conversation)
        self._decoder = AudioDecoder(wire.Pcm(), OUTPUT_RATE)
        self._part_frame = b""
        self._has_begun = False
        self._listener: Listener | None = None
        """Only for the caller's transcript."""
        self._relaying: asyncio.Task[None] | None = None
        self._prompt: tuple[str, str, str | Sample] | None = None
        self.configure(session)

    def restrict(self, wanted: Session) -> Session:
        """Once the model has spoken, it keeps its role and voice. An error would end the call for some clients."""
        if not self._stretches.has_spoken or not wanted.duplex:
            return wanted
        kept = self._session.settings
        voice = voice_name(kept.audio.output.voice)
        return replace(wanted, custom_voice=self._session.custom_voice).updated(
            {"model": self._session.model, "instructions": kept.instructions, "audio": {"output": {"voice": voice}}}
        )

    def configure(self, session: Session) -> None:
        self._session = session
        if self._decoder.format != session.settings.audio.input.format:
            self._decoder = AudioDecoder(session.settings.audio.input.format, OUTPUT_RATE)
        if not _can_transcribe(session):
            self._listener = None
        elif self._listener:
            self._listener.configure(session)
        else:
            self._listener = Listener(self._scope, _Unobtrusive(self._outbox), self._conversation, session, _Nobody())
        if model := session.duplex:
            prompt = model.name, session.instructions, session.cast(model).speakers[0]
            if prompt != self._prompt:
                self._dial(*prompt)
                self._prompt = prompt

    async def handle(self, event: TurnEvent) -> None:
        match event:
            case wire.Append():
                self._feed(self._part_frame + self._decode(event.audio))
                if self._listener:
                    await self._conversation.room()
                    await self._listener.append(event.audio)
            case wire.Commit():
                self._feed(self._part_frame + bytes(-len(self._part_frame) % FRAME_BYTES))
                await self._conversation.room()
                if self._listener:
                    self._listener.commit()
                else:
                    self._conversation.commit(Utterance(self._scope, self._session, b""), self._session)
            case wire.Clear() if self._listener:
                self._listener.clear()
            case wire.Clear():
                self._outbox.send("input_audio_buffer.cleared")
            case wire.CreateResponse():
                self._create_response(event.response)
            case wire.CancelResponse():
                if not self._stretches.cancel("client_cancelled", event.response_id):
                    raise ApiError("Cancellation failed: no such response is active.", "response_cancel_not_active")
            case wire.ClearOutput():
                self._stretches.cancel("client_cancelled")
                self._outbox.send("output_audio_buffer.cleared", response_id=self._stretches.latest_id)

    def settle(self) -> None:
        """No work here depends on the conversation."""

    def hang_up(self) -> None:
        if self._relaying:
            self._relaying.cancel()
        self._stretches.cancel(None)

    def close(self) -> None:
        """As `TurnTaking.close`."""
        del self._end

    def _dial(self, model: str, role: str, voice: str | Sample) -> None:
        """Clients send their settings after connecting, and some after their first audio, so the call begins anew."""
        task = Converse(role, voice, secrets.randbits(48))
        self._line = Line(self._scope.context, model, task, had_seat=self._relaying is not None)
        if self._relaying:
            self._relaying.cancel()
        self._relaying = self._scope.start(self._relay(self._line))
        if self._has_begun:
            self._line.feed(b"")

    async def _relay(self, line: Line) -> None:
        text = ""
        try:
            async with aclosing(line.events()) as events:
                async for event in events:
                    if isinstance(event, Token):
                        text += event.text
                    else:
                        self._stretches.add(self._session, text, event.pcm)
                        text = ""
                        await self._outbox.room(_MAX_WAITING_BYTES)
        except Exception as error:
            failure = self._scope.explain(error)
            self._stretches.fail(failure)
            self._end(failure)

    def _decode(self, audio: str) -> bytes:
        """What is short enough to be heard is also quick to decode on the event loop."""
        if len(audio) < 2 * _MAX_APPEND_BYTES:
            with about("audio"):
                data = decode_base64(audio)
            pcm = data if isinstance(self._decoder.format, wire.Pcm) else to_pcm16(self._decoder.push(data))
            if len(pcm) <= _MAX_APPEND_BYTES:
                return pcm
        message = (
            f"Model {self._session.model!r} hears in real time, so send audio as it is spoken, at most "
            f"{MAX_BURST_FRAMES * FRAME_S:.0f} s at once. Send a recording to /v1/chat/completions."
        )
        raise ApiError(message, "limit_exceeded", param="audio")

    def _feed(self, pcm: bytes) -> None:
        """The model hears only whole frames, so holding back the rest delays nothing, and saves messages."""
        whole = len(pcm) // FRAME_BYTES * FRAME_BYTES
        self._part_frame = pcm[whole:]
        if whole:
            self._begin(pcm[:whole])

    def _begin(self, frames: bytes) -> None:
        self._has_begun = True
        self._line.feed(frames)

    def _create_response(self, request: Json) -> None:
        options = wire.convert_field("response", request, wire.ResponseOptions)
        if options.conversation == "auto" and options.input is None:
            self._stretches.open(self._session, options.metadata)
            self._begin(b"")
        else:
            message = f"Model {self._session.model!r} takes no input but the caller's audio."
            writer = ResponseWriter(self._outbox, self._session, None, options.metadata)
            writer.fail(ApiError(message, "unsupported_model"))


def _can_transcribe(session: Session) -> bool:
    try:
        return bool(session.transcription and session.transcriber())
    except ApiError:
        return False


class _Unobtrusive(Outbox):
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    def send(self, kind: str, /, **fields: Any) -> None:
        if kind not in _INTERRUPTIONS:
            self._outbox.send(kind, **fields)


class _Nobody:
    """An audience that does nothing about the caller's turns."""

    speech_started = guess_changed = turn_ended = staticmethod(lambda: None)
