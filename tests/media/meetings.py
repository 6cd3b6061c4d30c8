"""Meetings made of Debian's human recordings, and how wrong a division of one among speakers is."""

import random
from itertools import permutations
from pathlib import Path

import av
import numpy as np

from tests.media.human import sentences
from tests.media.samples import RATE, silence

_FRAMES_PER_S = 100
# As in NIST's evaluations, a pause this long is no speech, and this much around either end of speech is not scored.
_PAUSE_S, _COLLAR_S = 0.3, 0.25
_AUDIBLE = 0.02
_NOT_SPEECH = ("beep", "tone", "monkeys")


def meeting(languages, seconds, seed):
    """Each language is one person's. Turns last 0.6 to 6 s, half of them under 2 s, and nobody overlaps.

    Returns the samples, and the language, start and end of each stretch of speech.
    """
    choices, parts, turns, language = random.Random(seed), [], [], None
    while (start_s := sum(map(len, parts)) / RATE) < seconds:
        language = choices.choice([other for other in languages if other != language] or languages)
        samples = _turn(language, choices, (0.6, 2) if choices.random() < 0.5 else (2, 6))
        turns += [(language, start_s + first / RATE, start_s + last / RATE) for first, last in _stretches(samples)]
        parts += [samples * choices.uniform(0.5, 1), silence(choices.uniform(0.2, 0.8))]
    return np.concatenate(parts), turns


def _stretches(samples):
    audible = np.flatnonzero(np.abs(samples) > _AUDIBLE)
    return [(each[0], each[-1]) for each in np.split(audible, 1 + np.flatnonzero(np.diff(audible) > _PAUSE_S * RATE))]


def _turn(language, choices, lengths_s):
    next(sentences(language))  # Skips the test if the recordings are not installed.
    files = sorted(Path("/usr/share/asterisk/sounds", language).glob("*.g722"))
    while True:
        if any(word in (file := choices.choice(files)).name for word in _NOT_SPEECH) or not file.stat().st_size:
            continue
        with av.open(str(file), format="g722") as container:
            samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode()]) / np.float32(32768)
        audible = np.flatnonzero(np.abs(samples) > _AUDIBLE)
        if len(audible) and lengths_s[0] <= (audible[-1] - audible[0]) / RATE < lengths_s[1]:
            return samples[audible[0] : audible[-1]]


def diarisation_errors(segments, turns):
    """The seconds of speech that are missed, invented and given to the wrong speaker, and the seconds scored."""
    length = round(max(end_s for _, _, end_s in [*segments, *turns]) * _FRAMES_PER_S) + 1

    def frames(spans):
        names, speakers = list(dict.fromkeys(name for name, _, _ in spans)), np.full(length, -1)
        for name, start_s, end_s in spans:
            speakers[round(start_s * _FRAMES_PER_S) : round(end_s * _FRAMES_PER_S)] = names.index(name)
        return speakers

    edges_s = np.array([turn[1:] for turn in turns]).ravel()
    is_scored = np.abs(np.arange(length)[:, None] / _FRAMES_PER_S - edges_s).min(1) > _COLLAR_S
    said, found = frames(turns)[is_scored], frames(segments)[is_scored]
    shared = np.zeros((said.max() + 1, max(said.max(), found.max()) + 1))
    both = (said >= 0) & (found >= 0)
    np.add.at(shared, (said[both], found[both]), 1)
    right = max(
        shared[range(len(shared)), labels].sum() for labels in permutations(range(shared.shape[1]), len(shared))
    )
    counts = (said >= 0) & (found < 0), (said < 0) & (found >= 0), both.sum() - right, said >= 0
    return np.array([np.sum(count) for count in counts]) / _FRAMES_PER_S
