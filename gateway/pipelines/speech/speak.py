"""Text to speech: one job for each piece of the text, joined into one stream of audio."""

import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, closing

import numpy as np

from gateway.broker.messages import Audio, Done, Speak
from gateway.media.pcm import OUTPUT_RATE, from_pcm16, to_pcm16
from gateway.pipelines.audio import PlaybackClock, SpeedControl
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ServedModel
from gateway.pipelines.retries import Restarted, TaskStream
from gateway.pipelines.speech.design import DesignedSpeakers
from gateway.pipelines.speech.passages import Passage, TextStream, passages
from gateway.pipelines.speech.reading import Alternatives, SpeechOptions, make_readers
from gateway.pipelines.speech.timing import WordEnd, WordTimes, estimate_word_ends
from gateway.pipelines.speech.voices import ResolvedVoices
from gateway.text.script import ScriptLine

_SHORT_SILENCE = bytes(2 * OUTPUT_RATE // 5)
_FADE_SAMPLES = OUTPUT_RATE // 100


async def speak(
    context: RequestContext,
    text: Sequence[ScriptLine] | TextStream,
    options: SpeechOptions,
    *,
    cascade: str | None = None,
) -> AsyncGenerator[Audio | WordTimes | Done, None]:
    """Speaks `text` as it arrives. A whole text with nothing speakable in it gives a short silence."""
    readers, alternatives = await make_readers(context, options, text if isinstance(text, Sequence) else None)
    model, synthesis = options.voices.model, _Synthesis(context, options, alternatives, cascade)
    async with aclosing(passages(text, readers, model.info.piece_chars or 0, model.info.max_speakers)) as each_passage:
        text_offset = 0
        async for passage in each_passage:
            if samples := round(passage.pause_before_s / options.speed * OUTPUT_RATE):
                yield synthesis.played(bytes(2 * samples))
            if passage.lines:
                async with aclosing(synthesis.say(passage, text_offset)) as events:
                    async for event in events:
                        yield event
            if samples := round((passage.silence_s or 0) * OUTPUT_RATE):
                yield synthesis.played(bytes(2 * samples))
            text_offset += len(passage.source)
    context.record_real_time_factor(model.name, synthesis.waited_s, synthesis.playback.audio_s)
    if isinstance(text, Sequence) and not synthesis.playback.audio_s:
        yield Audio(_SHORT_SILENCE)
    yield synthesis.usage


class _Synthesis:
    """Says passages one after another. The listener's buffer hides the moment between two jobs."""

    def __init__(
        self, context: RequestContext, options: SpeechOptions, alternatives: list[Alternatives], cascade: str | None
    ) -> None:
        self.playback = PlaybackClock(context, cascade or options.voices.model.name)
        self.usage = Done()
        self.waited_s = 0.0
        self._context = context
        self._options = options
        self._designed = DesignedSpeakers(context, options.voices)
        self._alternatives = alternatives
        self._admitted = cascade is not None
        self._seed = secrets.randbits(48) if options.seed is None else options.seed

    async def say(self, passage: Passage, text_offset: int) -> AsyncGenerator[Audio | WordTimes, None]:
        """Runs one passage's job, and yields its audio and word times. After a retry it fades out and says it again."""
        voices = self._alternatives[passage.speakers[0]].get(passage.language or "")
        voices = voices or await self._designed.voices_for(passage.speakers)
        model, piece, playback = voices.model, passage.piece, self.playback
        task = self._task(passage, voices)
        speaker = model.name, task.voice, task.instructions, passage.speakers[0]
        task.after = self._context.designed_speech.get(speaker)
        admitted, self._admitted = self._admitted, True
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
                self._designed.record_event(made)
                for event in await pace.apply(made):
                    if isinstance(event, Restarted) and latest:
                        cut, timing = timing.cut_at(playback.audio_s) if timing else cut, None
                        yield self.played(_fade_out(latest))
                        start, latest = start._replace(audio_s=playback.audio_s), b""
                    elif isinstance(event, Audio):
                        if event.word_ends_s and not timing:
                            timing = WordTimes(piece, event.word_ends_s, start, cut)
                            yield timing
                        if event.pcm:
                            latest = event.pcm
                            yield self.played(event.pcm)
                    elif isinstance(event, Done):
                        self._add_usage(model, event)
                        if event.speech:
                            self._context.designed_speech[speaker] = event.speech
        self.waited_s += run.waited_s
        if not timing:
            yield WordTimes(piece, estimate_word_ends(piece.spoken, playback.audio_s - start.audio_s), start, cut)

    def _task(self, passage: Passage, voices: ResolvedVoices) -> Speak:
        how, first = self._options, voices.speakers[0]
        name, info = first if isinstance(first, str) else "", voices.model.info
        slowest, fastest = info.speeds if info.native_speed else (1.0, 1.0)
        return Speak(
            passage.script,
            name,
            min(max(how.speed, slowest), fastest),
            how.instructions,
            how.language,
            self._seed,
            [] if voices.speakers == [name] else voices.speakers,
            how.guidance_scale,
            how.steps,
            passage.phonemes,
        )

    def played(self, pcm: bytes) -> Audio:
        """Counts the audio as sent to the listener, and makes it an event."""
        self.playback.add(pcm)
        return Audio(pcm)

    def _add_usage(self, model: ServedModel, done: Done) -> None:
        self.usage.input_tokens += done.input_tokens
        self.usage.output_tokens += done.output_tokens
        self._context.services.metrics.cutoffs.labels(model.name).inc(done.reason == "length")


def _fade_out(pcm: bytes) -> bytes:
    """What follows interrupted audio without a click: its end played backwards to nothing, then a pause."""
    tail = from_pcm16(pcm[-2 * _FADE_SAMPLES :])[::-1]
    return to_pcm16(tail * np.linspace(1, 0, len(tail))) + _SHORT_SILENCE
