"""A model that designs voices invents a speaker for each job. To keep one, it is recorded once and then cloned."""

from collections.abc import Sequence
from contextlib import closing, suppress

import regex

from gateway.broker.messages import Audio, Event, Sample, Speak
from gateway.errors import ApiError, about
from gateway.media.pcm import OUTPUT_RATE, from_pcm16
from gateway.media.voice_sample import MAX_SAMPLE_S, MIN_SAMPLE_S, tidy_sample
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ServedModel
from gateway.pipelines.retries import Restarted, TaskStream
from gateway.pipelines.speech.voices import ResolvedVoices
from gateway.storage.voices import as_sample

# About ten seconds each, and no greeting, which a cloning model may take for the start of a show and add music to.
_ENGLISH = (
    "The market opens early on Saturdays, long before the buses start to run. "
    "If you go then, you can usually choose the best of the fruit."
)
_CHINESE = "星期六的集市开得很早，那时候公交车还没有发车。要是这个时候去，通常可以挑到最新鲜的水果。"
# Less of a passage would make a poor likeness, and more would slow every later one.
_MIN_RECORDED_S, _MAX_RECORDED_S = 3, 15


async def design_voice(
    context: RequestContext, model: ServedModel, prompt: str, script: str | None, seed: int
) -> Sample:
    """Records a voice made from the description `prompt`.

    It is one job, since each has a speaker of its own. Without a `script`, it speaks the description's language.
    """
    text = script or (_CHINESE if regex.search(r"\p{Han}", prompt) else _ENGLISH)
    task = Speak(text, model.voice(None).name, instructions=prompt, seed=seed)
    recording = _SampleRecorder(MAX_SAMPLE_S)
    with closing(TaskStream(context, model.name, lambda: task)) as run:
        async for event in run:
            recording.add(event)
    with about("script_hint" if script else "prompt"):
        return await context.services.decoding.run(recording.sample, MIN_SAMPLE_S)


class DesignedSpeakers:
    """Keeps each designed speaker through one text, while a model that clones is ready. Other voices pass unchanged."""

    def __init__(self, context: RequestContext, voices: ResolvedVoices) -> None:
        self._services = context.services
        self._may_use = context.may_use
        self._voices = voices
        self._samples: dict[int, Sample] = {}
        self._recording: tuple[int, _SampleRecorder] | None = None

    async def voices_for(self, speakers: Sequence[int]) -> ResolvedVoices:
        """The voices for the next passage: a clone of a designed speaker once it has been recorded."""
        given = ResolvedVoices(self._voices.model, [self._voices.speakers[speaker] for speaker in speakers])
        last, self._recording = self._recording, None
        if last:
            speaker, recording = last
            with suppress(ApiError):
                self._samples[speaker] = await self._services.streaming.run(recording.sample, _MIN_RECORDED_S)
        registry, (speaker, *others) = self._services.registry, speakers
        if others or not given.model.info.designs or isinstance(given.speakers[0], Sample):
            return given
        if not (cloner := registry.cloner()) or not registry.is_ready(cloner.name) or not self._may_use(cloner.name):
            return given
        if speaker in self._samples:
            return ResolvedVoices(cloner, [self._samples[speaker]])
        self._recording = speaker, _SampleRecorder(_MAX_RECORDED_S)
        return given

    def record_event(self, event: Event | Restarted) -> None:
        """Records the speaker of the passage under way, from each of its events, if it is to be cloned."""
        if self._recording:
            self._recording[1].add(event)


class _SampleRecorder:
    """Keeps the start of a job's audio, to make a voice sample of."""

    def __init__(self, max_s: int) -> None:
        self._max_bytes = 2 * OUTPUT_RATE * max_s
        self._pcm = bytearray()

    def add(self, event: Event | Restarted) -> None:
        if isinstance(event, Restarted):
            self._pcm.clear()
        elif isinstance(event, Audio):
            self._pcm += event.pcm[: self._max_bytes - len(self._pcm)]

    def sample(self, min_s: float) -> Sample:
        return as_sample(tidy_sample(from_pcm16(bytes(self._pcm)), min_s))
