"""One reply, generated into a buffer ahead of its listener."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from gateway.broker.messages import Audio, Chat, Done, Message, Token
from gateway.config import Limits
from gateway.errors import ApiError
from gateway.media.pcm import seconds_of
from gateway.pipelines.chat.cascade import ReplyEvent, reply
from gateway.pipelines.context import DeferredMetrics, RequestContext
from gateway.pipelines.speech.reading import SpeechOptions
from gateway.pipelines.speech.speak import speak
from gateway.pipelines.speech.voices import resolve_samples
from gateway.realtime.context import CallContext
from gateway.realtime.core.items import Turn
from gateway.realtime.responders.prompts import Prompt, chat_task, messages_of
from gateway.telemetry.logs import fields
from gateway.telemetry.traces import Span, current_span
from gateway.text.script import ScriptLine

# Enough to play while the work resumes. Beyond these it pauses, and so do its jobs.
_MAX_BUFFERED_S = 3
_MAX_BUFFERED_EVENTS = 512

logger = logging.getLogger("gateway.turns")


class Reply:
    """One reply, which is generated into a buffer.

    The client knows nothing of it until its `events` are read, so it can begin before it is wanted.
    """

    def __init__(self, context: CallContext, prompt: Prompt, after: "Reply | None" = None) -> None:
        """`after` is a prefill, whose work this would repeat if it did not wait for it."""
        self.prompt, self._context = prompt, context
        self.source: str | Chat = ""
        """The text that it reads, or the task that writes it, once that is known."""
        self.said = ""
        """The start of the text, which it leaves out because an interrupted reply has said it."""
        self.started_at = time.monotonic()
        self.first_at: dict[type, float] = {}
        """When the first event of each kind was ready."""
        self._events: asyncio.Queue[ReplyEvent | ApiError] = asyncio.Queue(_MAX_BUFFERED_EVENTS)
        self._buffered_s = 0.0
        self._taken = asyncio.Event()
        self._timings = DeferredMetrics()
        self._task = context.start(self._fill(context, after))

    def discard(self) -> None:
        """Stops the work, and frees its slots."""
        self._task.cancel()

    async def events(self) -> AsyncIterator[ReplyEvent]:
        """Releases the reply, and yields its events from the start, up to and including `Done`."""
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

    async def _fill(self, context: CallContext, after: "Reply | None") -> None:
        """Generates the reply into the buffer, and pauses while that is full."""
        span, outcome = Span("reply"), "cancelled"
        current_span.set(span)
        try:
            if after:
                await asyncio.wait([after._task])
            async with aclosing(self._generate(context.new_request(self._timings))) as events:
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

    def report_timings(self, turn: Turn) -> dict[str, int]:
        """Logs where the time went between `turn` and this reply's first audio, which is being released now.

        The other stages begin during detection, so they add up to more than the total.
        """
        session, metrics = self.prompt.session, self._context.services.metrics
        audio_at, transcribed_at = self.first_at[Audio], turn.utterance.transcribed_at
        token_at = min(audio_at, self.first_at.get(Token, audio_at))
        stages_s = {"detection": turn.ended_at - turn.spoke_at}
        asked_at = self.started_at
        if transcribed_at and not session.hears:
            stages_s["transcription"] = transcribed_at - turn.utterance.started_at
            asked_at = min(token_at, max(asked_at, transcribed_at))
        stages_s |= {"first_token": token_at - asked_at, "first_audio": audio_at - token_at}
        for stage, seconds in stages_s.items():
            metrics.turn_stages.labels(session.model, stage).observe(seconds)
        stages_s["total"] = time.monotonic() - turn.spoke_at
        metrics.turn_latency.labels(session.model).observe(stages_s["total"])
        timings = {f"{stage}_ms": round(1000 * seconds) for stage, seconds in stages_s.items()}
        logger.info("Turn answered", extra=fields(model=session.model, **timings))
        return timings

    async def _generate(self, context: RequestContext) -> AsyncGenerator[ReplyEvent, None]:
        """The reply's events, from the chat model or from reading a text aloud."""
        session, settings, services = self.prompt.session, self.prompt.session.settings, context.services
        if not await self._choose_source(services.config.limits):
            yield Done()
            return
        events: AsyncGenerator[ReplyEvent, None]
        if isinstance(self.source, Chat):
            options = SpeechOptions(session.voices, settings.speed) if session.voices else None
            events = reply(context, session.model, self.source, options, self.said)
        else:
            yield Token(0, self.source)
            reader, voice = services.registry.require(session.model, "speech"), (settings.voice, session.custom_voice)
            voices = resolve_samples(services.registry, reader, [voice], settings.model)
            style = settings.instructions if self.prompt.read_aloud else None
            events = speak(context, [ScriptLine(0, self.source)], SpeechOptions(voices, settings.speed, style or None))
        async with aclosing(events):
            async for event in events:
                yield event

    async def _choose_source(self, limits: Limits) -> bool:
        """Waits for the transcripts, and sets `source` to the text to read or the task to run.

        After an interruption without words, that is the rest of the reply that was cut. Returns False if there is
        nothing to say, as when the turn that set this off was only a noise.
        """
        prompt, rest = self.prompt, self.prompt.remainder
        for utterance in rest.interruptions if rest else ():
            await utterance.done.wait()
        if rest and not any(each.has_words or each.error for each in rest.interruptions):
            self.said, self.source = rest.said, rest.source
            return bool(self.source)
        messages = await messages_of(prompt, limits.media_parts)
        if prompt.automatic and (not messages or messages[-1].role in ("assistant", "system")):
            return False
        if prompt.read_aloud:
            self.source = _text_to_read(messages, limits.speech_input_chars)
        else:
            self.source = chat_task(prompt.session, messages)
        return True


def _text_to_read(messages: list[Message], max_chars: int) -> str:
    text = "\n".join(part for message in messages for part in message.parts if isinstance(part, str))
    if not text.strip():
        raise ApiError("There is no text to read. Add a user message, or give one in `response.input`.", "empty_input")
    if len(text) > max_chars:
        raise ApiError(f"The text has {len(text):,} characters; the limit is {max_chars:,}.", "limit_exceeded")
    return text
