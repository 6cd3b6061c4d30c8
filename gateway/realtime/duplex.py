"""A call with a model that has no turns: all that the caller sends is heard, and all that the model says is sent."""

import asyncio
import secrets
from contextlib import aclosing
from dataclasses import replace

from gateway.broker.messages import FRAME_BYTES, FRAME_S, MAX_BURST_FRAMES, Converse, Done, Sample, Token
from gateway.errors import ApiError, about
from gateway.media.inline import decode_base64
from gateway.media.pcm import OUTPUT_RATE, Framer, is_quiet, to_pcm16
from gateway.pipelines.chat.duplex import DuplexStream
from gateway.pipelines.speech.timing import WordEnd
from gateway.realtime.context import CallContext
from gateway.realtime.conversation import Conversation
from gateway.realtime.formats import InputDecoder
from gateway.realtime.items import Utterance
from gateway.realtime.session import Session
from gateway.realtime.writer import CancelReason, ResponseWriter
from gateway.wire import realtime as wire
from gateway.wire.common import Json, voice_name

# The silence that ends a response. It is longer than the gaps between sentences.
PAUSE_FRAMES = round(1 / FRAME_S)
# How long a response that the client asked for waits for the model to speak.
_WAIT_FRAMES = round(5 / FRAME_S)
_MAX_APPEND_BYTES = MAX_BURST_FRAMES * FRAME_BYTES


class Duplex:
    """Makes a response of each passage that the model speaks.

    The silence between passages is not sent, which lets a client that has fallen behind catch up.
    """

    def __init__(self, context: CallContext, conversation: Conversation) -> None:
        self.latest_response_id = ""
        self._context = context
        self._conversation = conversation
        self._decoder = InputDecoder(wire.Pcm(), OUTPUT_RATE)
        # The model hears only whole frames, so holding back the rest delays nothing, and saves messages.
        self._framer = Framer(FRAME_BYTES)
        self._prompt: tuple[str, str, str | Sample] | None = None
        self._relaying: asyncio.Task[None] | None = None
        self._has_begun = self._has_spoken = self._transcribes = False
        self._writer: ResponseWriter | None = None
        self._frames = self._quiet_frames = self._chars = 0

    def restrict(self, wanted: Session) -> Session:
        """Once the model has spoken, it keeps its role and voice. An error would end the call for some clients."""
        if not self._has_spoken or not wanted.duplex:
            return wanted
        kept = self._context.session
        audio = {"output": {"voice": voice_name(kept.settings.audio.output.voice)}}
        changes = {"model": kept.model, "instructions": kept.settings.instructions, "audio": audio}
        return replace(wanted, custom_voice=kept.custom_voice).updated(changes)

    def apply_session(self) -> None:
        """Clients send their settings after connecting, and some after their first audio, so the job may begin anew."""
        session = self._context.session
        if self._decoder.format != session.settings.audio.input.format:
            self._decoder = InputDecoder(session.settings.audio.input.format, OUTPUT_RATE)
        self._transcribes = _can_transcribe(session)
        assert session.duplex
        prompt = session.duplex.name, session.instructions, session.voices(session.duplex).speakers[0]
        if prompt != self._prompt:
            self._prompt = prompt
            self._connect(*prompt)

    async def take_input(self, event: wire.InputEvent) -> bool:
        """Returns whether the caller's transcript needs the event too."""
        if isinstance(event, wire.Clear):
            return True
        frames = self._framer.pad() if isinstance(event, wire.Commit) else self._framer.push(self._decode(event))
        if frames:
            self._feed(frames)
        if isinstance(event, wire.Commit) and not self._transcribes:
            await self._conversation.wait_for_room()
            self._conversation.commit(Utterance.start(self._context, b""))
        return self._transcribes

    async def create_response(self, request: Json) -> None:
        options, session = wire.convert_field("response", request, wire.ResponseOptions), self._context.session
        if options.conversation == "auto" and options.input is None:
            self._open_response(options.metadata)
            self._feed(b"")
            return
        writer = ResponseWriter(self._context.sink, session, None, options.metadata)
        writer.begin()
        writer.fail(ApiError(f"Model {session.model!r} takes no input but the caller's audio.", "unsupported_model"))

    def cancel_response(self, reason: CancelReason | None, response_id: str | None = None) -> bool:
        """False if no such response is under way."""
        if self._writer is None or response_id not in (None, self._writer.id):
            return False
        self._writer.cancel(reason)
        self._writer = None
        return True

    def stop(self) -> None:
        if self._relaying:
            self._relaying.cancel()
        self.cancel_response(None)

    def add_frame(self, text: str, pcm: bytes) -> None:
        """Takes one frame of the model's output, and its words."""
        speaks = bool(text.strip()) or not is_quiet(pcm)
        if self._writer is None and not speaks:
            return
        writer = self._writer or self._open_response()
        self._has_spoken |= speaks
        self._quiet_frames = 0 if speaks else self._quiet_frames + 1
        if speaks or self._frames:
            self._frames += 1
            if text := text if self._chars else text.lstrip():
                self._chars += len(text)
                writer.add_text(text)
                writer.add_timing([WordEnd(writer.audio_s, self._chars)])
            if writer.is_spoken:
                writer.add_audio(pcm)
        if self._quiet_frames >= (PAUSE_FRAMES if self._frames else _WAIT_FRAMES):
            self._complete_response()

    def _connect(self, model: str, role: str, voice: str | Sample) -> None:
        task = Converse(role, voice, secrets.randbits(48))
        self._stream = DuplexStream(self._context.request, model, task, had_slot=self._relaying is not None)
        if self._relaying:
            self._relaying.cancel()
        self._relaying = self._context.start(self._relay(self._stream))
        if self._has_begun:
            self._feed(b"")

    async def _relay(self, stream: DuplexStream) -> None:
        text = ""
        try:
            async with aclosing(stream.events()) as events:
                async for event in events:
                    if isinstance(event, Token):
                        text += event.text
                    else:
                        self.add_frame(text, event.pcm)
                        text = ""
                        await self._context.sink.drain()
        except Exception as error:
            failure = self._context.explain(error)
            if self._writer:
                self._writer.fail(failure)
                self._writer = None
            self._context.fail(failure)

    def _decode(self, event: wire.Append | wire.Samples) -> bytes:
        """What is short enough to be heard is also quick to decode on the event loop."""
        pcm = event.pcm if isinstance(event, wire.Samples) else None
        if isinstance(event, wire.Append) and len(event.audio) < 2 * _MAX_APPEND_BYTES:
            with about("audio"):
                data = decode_base64(event.audio)
            pcm = data if isinstance(self._decoder.format, wire.Pcm) else to_pcm16(self._decoder.push(data))
        if pcm is not None and len(pcm) <= _MAX_APPEND_BYTES:
            return pcm
        message = (
            f"Model {self._context.session.model!r} hears in real time, so send audio as it is spoken, at most "
            f"{MAX_BURST_FRAMES * FRAME_S:.0f} s at once. Send a recording to /v1/chat/completions."
        )
        raise ApiError(message, "limit_exceeded", param="audio")

    def _feed(self, frames: bytes) -> None:
        self._has_begun = True
        self._stream.feed(frames)

    def _open_response(self, metadata: dict[str, str] | None = None) -> ResponseWriter:
        self._complete_response()
        self._writer = ResponseWriter(self._context.sink, self._context.session, self._conversation, metadata)
        self._writer.begin()
        self.latest_response_id = self._writer.id
        self._frames = self._quiet_frames = self._chars = 0
        return self._writer

    def _complete_response(self) -> None:
        if self._writer:
            self._writer.complete(Done(output_tokens=self._frames))
            self._writer = None


def _can_transcribe(session: Session) -> bool:
    try:
        return bool(session.transcription and session.transcriber())
    except ApiError:
        return False
