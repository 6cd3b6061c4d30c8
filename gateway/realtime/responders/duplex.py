"""Answers with a model that has no turns: it hears all that the caller sends, and speaks when it likes."""

import asyncio
import secrets
from contextlib import aclosing

from msgspec.structs import replace

from gateway.broker.messages import FRAME_BYTES, FRAME_S, Converse, Done, Token
from gateway.errors import ApiError
from gateway.media.pcm import Framer, is_quiet
from gateway.pipelines.chat.duplex import DuplexStream
from gateway.pipelines.speech.timing import WordEnd
from gateway.pipelines.speech.voices import resolve_samples
from gateway.realtime.context import CallContext
from gateway.realtime.core.commands import End, Finish, Respond, Write
from gateway.realtime.core.items import Item, Turn
from gateway.realtime.core.ports import Responder
from gateway.realtime.core.response import Response
from gateway.realtime.core.session import Session, Settings

# The silence that ends a response. It is longer than the gaps between sentences.
PAUSE_FRAMES = round(1 / FRAME_S)
# How long a response that the client asked for waits for the model to speak.
_WAIT_FRAMES = round(5 / FRAME_S)


class DuplexResponder(Responder):
    """Makes a response of each passage that the model speaks.

    The silence between passages is not sent, which lets a client that has fallen behind catch up.
    """

    def __init__(self, context: CallContext, session: Session) -> None:
        self._context = context
        # The model hears only whole frames, so holding back the rest delays nothing, and saves messages.
        self._framer = Framer(FRAME_BYTES)
        self._prompt: tuple[object, ...] = ()
        self._relaying: asyncio.Task[None] | None = None
        self._has_begun = self._has_spoken = False
        self._response: Response | None = None
        self._frames = self._quiet_frames = 0
        self.configure(session)

    def restrict(self, wanted: Session) -> Settings:
        """As much of an update as the model can take.

        Once the model has spoken, it keeps its role and voice. An error would end the call for some clients.
        """
        if not self._has_spoken or wanted.takes_turns:
            return wanted.settings
        kept = self._session.settings
        return replace(wanted.settings, model=self._session.model, instructions=kept.instructions, voice=kept.voice)

    def configure(self, session: Session) -> None:
        """Starts the model's job, or starts it again if its model, role or voice has changed.

        Clients send their settings after connecting, and some after their first audio, so this is common.
        """
        self._session, registry, settings = session, self._context.services.registry, session.settings
        model = registry.require(session.model, "chat")
        voice = resolve_samples(registry, model, [(settings.voice, session.custom_voice)], settings.model).speakers[0]
        if (prompt := (model.name, session.instructions, voice)) != self._prompt:
            task, had_slot = Converse(session.instructions, voice, secrets.randbits(48)), self._relaying is not None
            self.close()
            self._prompt, self._stream = (
                prompt,
                DuplexStream(self._context.request, model.name, task, had_slot=had_slot),
            )
            self._relaying = self._context.start(self._relay(self._stream))
            if self._has_begun:
                self._feed(b"")

    def hear(self, pcm: bytes, *, is_last: bool = False) -> None:
        if frames := self._framer.pad() if is_last else self._framer.push(pcm):
            self._feed(frames)

    def respond(self, response: Response, request: Respond | None, items: list[Item], turn: Turn | None) -> None:
        if request and (not request.in_band or request.items is not None):
            message = f"Model {response.session.model!r} takes no input but the caller's audio."
            self._context.submit(Finish(response.id, ApiError(message, "unsupported_model")))
        else:
            self._response, self._frames, self._quiet_frames = response, 0, 0
            self._feed(b"")

    def hand_over(self) -> Done:
        return Done(output_tokens=self._frames)

    def cancel(self, response: Response) -> None:
        if response is self._response:
            self._response = None

    def close(self) -> None:
        if self._relaying:
            self._relaying.cancel()

    def add_frame(self, text: str, pcm: bytes) -> None:
        """Takes one frame of the model's output, and its words."""
        speaks = bool(text.strip()) or not is_quiet(pcm)
        if speaks and not self._response:
            self._context.submit(Respond())
        if not (response := self._response):
            return
        self._has_spoken |= speaks
        self._quiet_frames = 0 if speaks else self._quiet_frames + 1
        if speaks or self._frames:
            self._frames += 1
            text = text if response.text.written else text.lstrip()
            word_ends = [WordEnd(response.text.audio_s, len(response.text.written + text))] if text else []
            self._context.submit(Write(response.id, text, word_ends, pcm))
        if self._quiet_frames >= (PAUSE_FRAMES if self._frames else _WAIT_FRAMES):
            self._response = None
            self._context.submit(Finish(response.id, self.hand_over()))

    async def _relay(self, stream: DuplexStream) -> None:
        """Turns the model's frames into responses, and ends the call if its job fails."""
        text = ""
        try:
            async with aclosing(stream.events()) as events:
                async for event in events:
                    if isinstance(event, Token):
                        text += event.text
                    else:
                        self.add_frame(text, event.pcm)
                        text = ""
                        await self._context.drain()
        except Exception as error:
            failure = self._context.explain(error)
            if self._response:
                self._context.submit(Finish(self._response.id, failure))
            self._context.submit(End("connection_lost", failure))

    def _feed(self, frames: bytes) -> None:
        self._has_begun = True
        self._stream.feed(frames)
