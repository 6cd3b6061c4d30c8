"""Text to speech: one job for each piece of the text, joined into one stream of audio."""

import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, closing
from dataclasses import dataclass

import numpy as np

from gateway.broker.messages import Audio, Done, Sample, Speak
from gateway.media.pcm import OUTPUT_RATE, from_pcm16, to_pcm16
from gateway.pipelines.audio import PlaybackClock, SpeedControl
from gateway.pipelines.context import RequestContext
from gateway.pipelines.design import DesignedSpeakers
from gateway.pipelines.passages import Passage, TextStream, passages
from gateway.pipelines.registry import ServedModel
from gateway.pipelines.retries import Restarted, TaskStream
from gateway.pipelines.timing import WordEnd, WordTimes, estimate_word_ends
from gateway.pipelines.voices import ResolvedVoices
from gateway.text import ScriptLine, Splitter

_SHORT_SILENCE = bytes(2 * OUTPUT_RATE // 5)
_FADE_SAMPLES = OUTPUT_RATE // 100


@dataclass(frozen=True)
class SpeechOptions:
    """Who says a text, and how."""

    voices: ResolvedVoices
    speed: float = 1.0
    instructions: str | None = None
    language: str | None = None
    seed: int | None = None
    clean: bool | None = None
    """Whether to clean the text. None leaves it to the configuration."""
    guidance_scale: float | None = None
    steps: int | None = None


async def speak(
    context: RequestContext,
    text: Sequence[ScriptLine] | TextStream,
    options: SpeechOptions,
    *,
    cascade: str | None = None,
) -> AsyncGenerator[Audio | WordTimes | Done, None]:
    """Speaks `text` as it arrives. A whole text with nothing speakable in it gives a short silence."""
    model, synthesis = options.voices.model, _Synthesis(context, options, cascade)
    clean = context.services.config.speech.clean_text if options.clean is None else options.clean
    splitters = [Splitter(clean=clean, english=_is_english(options, voice)) for voice in options.voices.speakers]
    async with aclosing(passages(text, splitters, model.info.piece_chars or 0, model.info.max_speakers)) as dealt:
        async for passage in dealt:
            async with aclosing(synthesis.say(passage)) as events:
                async for event in events:
                    yield event
    context.record_real_time_factor(model.name, synthesis.waited_s, synthesis.playback.audio_s)
    if isinstance(text, Sequence) and not synthesis.playback.audio_s:
        yield Audio(_SHORT_SILENCE)
    yield synthesis.usage


def _is_english(options: SpeechOptions, voice: str | Sample) -> bool:
    model = options.voices.model
    own = model.voice(voice).language if isinstance(voice, str) else None
    # A cloned voice is not bound to the language of its recording.
    language = (options.language or own) if model.info.clones else (own or options.language)
    return (language or "").casefold().startswith("en")


class _Synthesis:
    """Says passages one after another. The listener's buffer hides the moment between two jobs."""

    def __init__(self, context: RequestContext, options: SpeechOptions, cascade: str | None) -> None:
        self.playback = PlaybackClock(context, cascade or options.voices.model.name)
        self.usage = Done()
        self.waited_s = 0.0
        self._context = context
        self._options = options
        self._designed = DesignedSpeakers(context, options.voices)
        self._in_cascade = cascade is not None
        self._seed = secrets.randbits(48) if options.seed is None else options.seed
        self._text_offset = 0

    async def say(self, passage: Passage) -> AsyncGenerator[Audio | WordTimes, None]:
        text_offset, self._text_offset = self._text_offset, self._text_offset + len(passage.source)
        if not passage.lines:
            return
        voices = await self._designed.voices_for(passage.speakers)
        model, piece, playback = voices.model, passage.piece, self.playback
        task = self._task(passage, voices)
        admitted = self._in_cascade or playback.audio_s > 0
        speed = self._options.speed / task.speed
        run = TaskStream(
            self._context, model.name, lambda: task, follow_up=admitted, lead_s=playback.lead_s, speed=speed
        )
        start, latest = WordEnd(playback.audio_s, text_offset), b""
        timing: WordTimes | None = None
        cut: WordEnd | None = None
        pace = SpeedControl(self._context.services.streaming, speed)
        with closing(run):
            async for made in run:
                self._designed.overhear(made)
                for event in await pace.apply(made):
                    if isinstance(event, Restarted) and latest:
                        cut, timing = timing.cut_at(playback.audio_s) if timing else cut, None
                        yield self._played(_fade_out(latest))
                        start, latest = start._replace(audio_s=playback.audio_s), b""
                    elif isinstance(event, Audio):
                        if event.word_ends_s and not timing:
                            timing = WordTimes(piece, event.word_ends_s, start, cut)
                            yield timing
                        if event.pcm:
                            latest = event.pcm
                            yield self._played(event.pcm)
                    elif isinstance(event, Done):
                        self._count(model, event)
        self.waited_s += run.waited_s
        if not timing:
            yield WordTimes(piece, estimate_word_ends(piece.spoken, playback.audio_s - start.audio_s), start, cut)

    def _task(self, passage: Passage, voices: ResolvedVoices) -> Speak:
        how, first = self._options, voices.speakers[0]
        name = first if isinstance(first, str) else ""
        return Speak(
            passage.script,
            name,
            how.speed if voices.model.info.native_speed else 1.0,
            how.instructions,
            how.language,
            self._seed,
            [] if voices.speakers == [name] else voices.speakers,
            how.guidance_scale,
            how.steps,
        )

    def _played(self, pcm: bytes) -> Audio:
        self.playback.add(pcm)
        return Audio(pcm)

    def _count(self, model: ServedModel, done: Done) -> None:
        self.usage.input_tokens += done.input_tokens
        self.usage.output_tokens += done.output_tokens
        self._context.services.metrics.cutoffs.labels(model.name).inc(done.reason == "length")


def _fade_out(pcm: bytes) -> bytes:
    """What follows interrupted audio without a click: its end played backwards to nothing, then a pause."""
    tail = from_pcm16(pcm[-2 * _FADE_SAMPLES :])[::-1]
    return to_pcm16(tail * np.linspace(1, 0, len(tail))) + _SHORT_SILENCE
