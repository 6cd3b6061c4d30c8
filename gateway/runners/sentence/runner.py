"""The runner: turns a family's raw samples into a job's events."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from gateway.broker.messages import Audio, Done, Event, ModelInfo, Speak, Task, Voice
from gateway.errors import quoted
from gateway.media.pcm import OUTPUT_RATE, to_pcm16
from gateway.runners.base import Runner, TaskError
from gateway.runners.sentence.phonemes import Phonemes, Phonemizer
from gateway.runners.sentence.postprocess import Postprocessor, pause_after_s

Stream = TypeVar("Stream")

_MIN_SPEED, _MAX_SPEED = 0.25, 4.0
_SILENCE_S = 0.1
# A digit or a symbol can take most of a second to read out.
_MAX_S_PER_CHARACTER = 1.0
_MAX_EXTRA_S = 2.0
_TOKENS_PER_S = 50


@dataclass
class Speaker:
    """A loaded voice. A family's subclass adds what its network needs."""

    phonemizer: Phonemizer
    sample_rate: int
    gain: float


@dataclass
class Utterance:
    """What to say and how, and, once the first samples are out, when each phoneme id ends."""

    sentences: list[list[int]]
    speed: float
    seed: int
    lead_in_ids: int = 0
    id_ends_s: np.ndarray | None = None


class Synthesizer(ABC, Generic[Stream]):
    """What a family that speaks whole sentences implements.

    A stream is its record of one utterance, hashed by identity.
    """

    info: ModelInfo
    batches = False

    @abstractmethod
    def speaker(self, task: Speak) -> Speaker:
        """The speaker for the task's voice. Raises KeyError for a voice that it does not have."""

    @abstractmethod
    def start(self, speaker: Any, utterance: Utterance) -> Stream: ...

    @abstractmethod
    def step(self, streams: Sequence[Stream]) -> dict[Stream, np.ndarray | None]:
        """The next samples, perhaps none, of the first stream and of those that batch with it. None ends a stream."""

    def capture(self) -> None:
        """From now on, replays what it can as a GPU's graphs."""


def sentence_model_info(voices: list[Voice], max_jobs: int) -> ModelInfo:
    return ModelInfo("speech", max_jobs, voices=voices, native_speed=True, phonemic=True)


class SentenceRequest:
    """One speech job, which turns its synthesizer's samples into events."""

    def __init__(self, task: Speak, speaker: Speaker, phonemes: Phonemes, synthesizer: Synthesizer[Any]) -> None:
        self._task = task
        self._phonemes = phonemes
        self._utterance = Utterance(phonemes.sentences, task.speed, task.seed, phonemes.lead_in_ids)
        self.stream = synthesizer.start(speaker, self._utterance) if phonemes.sentences else None
        self._postprocessor = Postprocessor(speaker.sample_rate, speaker.gain)
        self._room = int((_MAX_EXTRA_S + _MAX_S_PER_CHARACTER * len(task.text)) / task.speed * speaker.sample_rate)
        self._word_ends_s: list[float] = []
        self._sent = 0

    def events(self, samples: np.ndarray | None) -> list[Event]:
        """The events for the synthesizer's next samples. None means that it has finished."""
        if samples is None:
            return self._ending()
        events = self._audio(self._postprocessor.push(samples[: self._room]))
        self._room -= len(samples)
        return events + self._ending() if self._room < 0 else events

    def _ending(self) -> list[Event]:
        """The last audio, the pause that follows it, and `Done`."""
        events, was_cut = self._audio(self._postprocessor.flush()), self._room < 0
        # The model may count some of the trimmed quiet as part of the last word.
        missing_s = 0 if was_cut else max(self._word_ends_s, default=0) - self._sent / OUTPUT_RATE
        pause_s = max(pause_after_s(self._task.text) / self._task.speed, missing_s) if self._sent else _SILENCE_S
        events += self._audio(np.zeros(int(np.ceil(pause_s * OUTPUT_RATE))))
        tokens = round(self._sent / OUTPUT_RATE * _TOKENS_PER_S)
        return [*events, Done("length" if was_cut else "stop", self._phonemes.count, output_tokens=tokens)]

    def _audio(self, samples: np.ndarray) -> list[Event]:
        """An `Audio` event for the samples, if there are any. The first also carries the words' times."""
        if not len(samples):
            return []
        event = Audio(to_pcm16(samples))
        id_ends_s = self._utterance.id_ends_s if self.stream else np.zeros(0)
        if not self._sent and id_ends_s is not None:
            ends_s = np.append(0, id_ends_s)[self._phonemes.word_ends] - self._postprocessor.trimmed_s
            event.word_ends_s = self._word_ends_s = np.maximum(ends_s, 0).tolist()
        self._sent += len(samples)
        return [event]


class SentenceRunner(Runner[SentenceRequest]):
    """Serves speech tasks from a model that speaks whole sentences, such as Piper or Kokoro."""

    def __init__(self, synthesizer: Synthesizer[Any]) -> None:
        self.info, self.batches = synthesizer.info, synthesizer.batches
        self.synthesizer = synthesizer

    def prepare(self, task: Task, tenant: str) -> SentenceRequest:
        if not isinstance(task, Speak):
            raise TaskError("This model only speaks.", "unsupported_task", "model")
        if not _MIN_SPEED <= task.speed <= _MAX_SPEED:
            raise TaskError(f"The speed must be from {_MIN_SPEED:g} to {_MAX_SPEED:g}.", "invalid_value", "speed")
        try:
            speaker = self.synthesizer.speaker(task)
        except KeyError:
            names = ", ".join(voice.name for voice in self.info.voices)
            message = f"There is no voice {quoted(task.voice)}. Use one of: {names}."
            raise TaskError(message, "voice_not_found", "voice") from None
        return SentenceRequest(task, speaker, speaker.phonemizer.phonemize(task.text, task.phonemes), self.synthesizer)

    def capture(self) -> None:
        self.synthesizer.capture()

    def warm_up_jobs(self) -> list[SentenceRequest]:
        """One short job to speak. One is also prepared in each language, since each has a front end to load."""
        voices = {(voice.language, voice.region): voice.name for voice in self.info.voices}
        return [self.prepare(Speak("1, 2.", name), "") for name in voices.values()][:1]

    def step(self, requests: Sequence[SentenceRequest]) -> dict[SentenceRequest, list[Event]]:
        if requests[0].stream is None:
            return {requests[0]: requests[0].events(None)}
        owners = {request.stream: request for request in requests if request.stream}
        made = self.synthesizer.step(list(owners))
        return {owners[stream]: owners[stream].events(samples) for stream, samples in made.items()}
