"""Who said what. A worker gives each phrase a voiceprint, and this groups them by speaker as the recording goes by."""

from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from itertools import combinations, count, product
from string import ascii_uppercase

import numpy as np
from msgspec.structs import replace

from gateway.broker.messages import Segment, Transcribe, Transcript
from gateway.errors import ApiError, quoted
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ServedModel
from gateway.pipelines.transcription.transcribe import Transcription, transcribe, transcribe_whole
from gateway.text.words import ends_sentence

# Two groups of phrases are one speaker's if their voiceprints are this alike, as a cosine.
_SAME_SPEAKER = 0.91
# A voiceprint from this much speech is half chance, which makes it less like any other.
_NOISY_S = 0.55
# It takes this much speech to be taken for someone new, or half as much in a voice that is clearly like no other.
_MIN_NEW_SPEAKER_S, _CLEARLY_ANOTHER = 1.5, 0.8
# A speaker's segment goes on over a pause shorter than this, unless a sentence has ended.
_SEGMENT_PAUSE_S = 1.5


@dataclass
class SpokenSegment:
    number: int
    speaker: str
    segment: Segment


@dataclass(eq=False)
class Voiceprint:
    """The sum of some phrases' voiceprints, each weighed by its length."""

    total: np.ndarray
    seconds: float
    speaker: str | None = None

    @classmethod
    def of(cls, segments: list[Segment]) -> "Voiceprint":
        lengths_s = [max(0.1, segment.end_s - segment.start_s) for segment in segments]
        vectors = [np.frombuffer(segment.voiceprint, "<f4") for segment in segments]
        return cls(np.array(lengths_s) @ np.stack(vectors), sum(lengths_s))

    def likeness(self, other: "Voiceprint") -> float:
        """The cosine that the two would have if both came from plenty of speech."""
        cosine = self.total @ other.total / (np.linalg.norm(self.total) * np.linalg.norm(other.total) + 1e-9)
        return float(cosine * np.sqrt((1 + _NOISY_S / self.seconds) * (1 + _NOISY_S / other.seconds)))

    def add(self, other: "Voiceprint") -> None:
        self.total, self.seconds = self.total + other.total, self.seconds + other.seconds


class Speakers:
    """Those heard so far in one recording. A label, once given, is never changed."""

    def __init__(self, known: list[Voiceprint]) -> None:
        self._speakers = list(known)
        taken = {each.speaker for each in known}
        self._letters = (label for label in _letters() if label not in taken)

    def label(self, phrases: list[Segment]) -> list[str]:
        """The phrases of one window are first grouped among themselves, since more speech is told apart better."""
        groups = {Voiceprint.of([phrase]): [index] for index, phrase in enumerate(phrases)}
        while len(groups) > 1:
            first, second = max(combinations(groups, 2), key=lambda pair: pair[0].likeness(pair[1]))
            if first.likeness(second) < _SAME_SPEAKER:
                break
            first.add(second)
            groups[first] += groups.pop(second)
        owners: dict[int, Voiceprint] = {}
        for group in sorted(groups, key=lambda group: -group.seconds):
            owners |= dict.fromkeys(groups[group], self._speaker_of(group))
        labels = []
        for index in range(len(phrases)):
            owners[index].speaker = label = owners[index].speaker or next(self._letters)
            labels.append(label)
        return labels

    def _speaker_of(self, group: Voiceprint) -> Voiceprint:
        nearest = max(self._speakers, key=group.likeness, default=None)
        likeness = group.likeness(nearest) if nearest else 0
        if nearest and likeness >= _SAME_SPEAKER:
            nearest.add(group)
        elif nearest is None or group.seconds >= _MIN_NEW_SPEAKER_S / (2 if likeness < _CLEARLY_ANOTHER else 1):
            self._speakers.append(group)
            return group
        return nearest


async def known_speaker(
    context: RequestContext, model: ServedModel, name: str, blocks: Iterable[np.ndarray]
) -> Voiceprint:
    result = await transcribe_whole(context, model, blocks, Transcribe(b"", voiceprints=True))
    if not result.transcript.segments:
        raise ApiError(f"The reference for {quoted(name)} has no speech.", "invalid_audio")
    voiceprint = Voiceprint.of(result.transcript.segments)
    voiceprint.speaker = name
    return voiceprint


async def diarize(
    context: RequestContext, model: ServedModel, blocks: Iterable[np.ndarray], task: Transcribe, known: list[Voiceprint]
) -> AsyncGenerator[SpokenSegment | Transcription, None]:
    """Yields each segment with its speaker, and then the result."""
    speakers, numbers = Speakers(known), count()
    async with aclosing(transcribe(context, model, blocks, replace(task, stream=False, voiceprints=True))) as events:
        async for event in events:
            if isinstance(event, Transcript):
                labels = await context.services.decoding.run(speakers.label, event.segments)
                for speaker, segment in _joined(labels, event.segments):
                    yield SpokenSegment(next(numbers), speaker, segment)
            elif isinstance(event, Transcription):
                yield event


def _joined(labels: list[str], phrases: list[Segment]) -> list[tuple[str, Segment]]:
    joined: list[tuple[str, Segment]] = []
    for label, phrase in zip(labels, phrases, strict=True):
        if joined and joined[-1][0] == label and _runs_on(last := joined[-1][1], phrase):
            joined[-1] = label, Segment(last.text + phrase.text, last.start_s, phrase.end_s)
        else:
            joined.append((label, phrase))
    return joined


def _runs_on(segment: Segment, phrase: Segment) -> bool:
    return not ends_sentence(segment.text) and phrase.start_s - segment.end_s < _SEGMENT_PAUSE_S


def _letters() -> Iterator[str]:
    """A to Z, then AA, AB and so on."""
    return ("".join(letters) for length in count(1) for letters in product(ascii_uppercase, repeat=length))
