"""Groups phrases by speaker, from their voiceprints."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, product
from string import ascii_uppercase

import numpy as np

from gateway.broker.messages import Segment
from gateway.text.words import ends_sentence

# Two groups of phrases are one speaker's if they are this alike. The others are tried if more speakers were stated.
_SAME_SPEAKER = (0.9, 0.93, 0.96, 0.99)
# A voiceprint from this much speech is half chance, which makes it less like any other.
_NOISY_S, _SHORTEST_S = 0.55, 0.6
# A group is someone new only if it is unlike all others by this much more, over the root of its seconds.
_DOUBT = 0.1
# What it counts for a speaker that the phrase beside this one, in the same sentence, is theirs.
_SAME_SENTENCE, _SENTENCE_PAUSE_S = 0.06, 1.0
# The cost of grouping grows with the cube of this.
_PHRASES_AT_ONCE = 200


@dataclass(frozen=True, eq=False)
class Voiceprint:
    """The sum of some phrases' voiceprints, each weighed by its length."""

    total: np.ndarray
    seconds: float
    side: int | None = None
    """None for a reference, which may be heard on any side."""
    speaker: str | None = None

    @classmethod
    def of(cls, phrase: Segment) -> "Voiceprint":
        seconds = max(0.1, phrase.end_s - phrase.start_s)
        return cls(seconds * np.frombuffer(phrase.voiceprint, "<f4"), seconds, phrase.side)

    def __add__(self, other: "Voiceprint") -> "Voiceprint":
        side = other.side if self.side is None else self.side
        return Voiceprint(self.total + other.total, self.seconds + other.seconds, side, self.speaker or other.speaker)

    @property
    def vector(self) -> np.ndarray:
        """The voiceprint, scaled so that the product of two is the cosine they would have with plenty of speech."""
        scale = np.sqrt(1 + _NOISY_S / max(self.seconds, _SHORTEST_S)) / (np.linalg.norm(self.total) + 1e-9)
        return self.total * np.float32(scale)


class Speakers:
    """Labels the speakers of one recording as its phrases come. A label, once given, is never changed."""

    def __init__(self, known: list[Voiceprint], number: int | None = None) -> None:
        self._speakers, self._number = list(known), number
        taken = {each.speaker for each in known}
        self._letters = (label for label in _letters() if label not in taken)

    def label(self, phrases: list[Segment], *, is_whole: bool = False) -> list[str]:
        """A speaker's label for each phrase.

        The more phrases at once, the better. `is_whole` if they are all, so that everyone has spoken.
        """
        if not phrases:
            return []
        prints = list(map(Voiceprint.of, phrases))
        for alike in _SAME_SPEAKER:
            voices = self._speakers
            for start in range(0, len(prints), _PHRASES_AT_ONCE):
                voices = _distinct(_merged(voices + prints[start : start + _PHRASES_AT_ONCE], alike), alike)
            if not is_whole or len(voices) >= (self._number or 0):
                break
        if self._number:
            voices = _merged(voices, -np.inf, fewest=self._number)

        labels = [voice.speaker for voice in voices]
        speakers = {each.speaker: each for each in self._speakers}
        owners = _assign_speakers(phrases, _similarity(prints, voices))
        for owner, voiceprint in zip(owners, prints, strict=True):
            labels[owner] = label = labels[owner] or next(self._letters)
            speakers[label] = speakers[label] + voiceprint if label in speakers else replace(voiceprint, speaker=label)
        self._speakers = list(speakers.values())
        return [str(labels[owner]) for owner in owners]


def _similarity(some: list[Voiceprint], others: list[Voiceprint]) -> np.ndarray:
    """The similarity of each of `some` to each of `others`.

    Those on different channels are less alike than any two voices.
    """
    sides, other_sides = (np.array([each.side for each in group], float) for group in (some, others))
    vectors, other_vectors = (np.stack([each.vector for each in group]) for group in (some, others))
    return vectors @ other_vectors.T - 2 * (np.abs(sides[:, None] - other_sides) > 0)


def _merged(groups: list[Voiceprint], alike: float, fewest: int = 1) -> list[Voiceprint]:
    """Agglomerative clustering: joins the two most alike, again and again, but never two that have labels."""
    groups = list(groups)
    vectors = np.stack([each.vector for each in groups])
    sides = np.array([each.side for each in groups], float)
    is_labelled, is_left = np.array([bool(each.speaker) for each in groups]), np.ones(len(groups), bool)

    def row(index: int) -> np.ndarray:
        """One group's similarity to each other, or minus infinity where they may not be joined."""
        is_barred = ~is_left | (is_labelled & is_labelled[index]) | (np.arange(len(groups)) == index)
        return np.where(is_barred, -np.inf, vectors @ vectors[index] - 2 * (np.abs(sides - sides[index]) > 0))

    similarity = np.stack([row(index) for index in range(len(groups))])
    while is_left.sum() > fewest and similarity.max() > alike:
        first, second = divmod(int(similarity.argmax()), len(groups))
        groups[first] = both = groups[first] + groups[second]
        vectors[first], sides[first], is_labelled[first] = both.vector, both.side, bool(both.speaker)
        is_left[second] = False
        similarity[first] = similarity[:, first] = row(first)
        similarity[second] = similarity[:, second] = -np.inf
    return [group for group, left in zip(groups, is_left, strict=True) if left]


def _distinct(groups: list[Voiceprint], alike: float) -> list[Voiceprint]:
    """The groups, less those that have too little speech to be sure that they are someone else."""
    kept = [group for group in groups if group.speaker]
    for group in sorted((group for group in groups if not group.speaker), key=lambda group: -group.seconds):
        doubt = _DOUBT / min(group.seconds, np.sqrt(group.seconds))
        if not kept or _similarity([group], kept).max() < max(0, alike - doubt):
            kept.append(group)
    return kept


def _assign_speakers(phrases: list[Segment], similarity: np.ndarray) -> list[int]:
    """The best speaker for each phrase, by Viterbi's search, in which a change within a sentence has a cost."""
    scores = similarity * np.array([[min(1, max(0.1, each.end_s - each.start_s))] for each in phrases])
    totals, steps = scores[0], []
    for before, phrase, score in zip(phrases, phrases[1:], scores[1:], strict=False):
        runs_on = phrase.start_s - before.end_s < _SENTENCE_PAUSE_S and not ends_sentence(before.text)
        changed = totals.max() - _SAME_SENTENCE * runs_on
        steps.append(np.where(totals >= changed, np.arange(len(totals)), totals.argmax()))
        totals = np.maximum(totals, changed) + score
    owners = [int(totals.argmax())]
    for step in reversed(steps):
        owners.append(int(step[owners[-1]]))
    return owners[::-1]


def _letters() -> Iterator[str]:
    """A to Z, then AA, AB and so on."""
    return ("".join(letters) for length in count(1) for letters in product(ascii_uppercase, repeat=length))
