"""Makes sure that all of a clip's speech is written down.

A model may end its text early, skip a sentence that is in its prompt, or stop where the language changes. So its words
are compared with where the voice detector heard speech, and whatever they leave out is transcribed on its own.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise

import numpy as np

from gateway.media.vad import FRAME_SAMPLES, RATE
from gateway.runners.transcription.transcriber import Clip, Hypothesis, Span, Transcriber, Work
from gateway.runners.transcription.words import TimedWord, timed_words
from gateway.text.words import ends_clause, ends_sentence, spoken_form

_FRAME_S = FRAME_SAMPLES / RATE
_SPEECH_PROBABILITY = 0.35
_MIN_SPEECH_FRAMES = 3
_MIN_PAUSE_S = 0.15
# Speech is missing if a phrase this long has no word in it, or this much of a phrase has none.
_MIN_MISSING_PHRASE_S, _MIN_MISSING_PART_S = 0.3, 1.0
# A translation's words follow the speech only loosely.
_MIN_UNTRANSLATED_S = 3.0
_MARGIN_S = 0.3
# What is missing may be a cough or a laugh, for which a model makes up words that it is not sure of.
_MIN_AVG_LOGPROB, _LONGEST_COUGH_S = -0.8, 3.0
_MAX_REPEATED_WORDS = 4
MAX_RETRIES = 8


def speech_spans(probabilities: np.ndarray) -> list[Span]:
    """The phrases in a clip, from the voice detector's probability for each frame."""
    spans: list[Span] = []
    if (probabilities >= _SPEECH_PROBABILITY).sum() < _MIN_SPEECH_FRAMES:
        return spans
    start_s = 0.0
    for is_speech, frames in groupby(probabilities >= _SPEECH_PROBABILITY):
        end_s = start_s + len(list(frames)) * _FRAME_S
        if is_speech:
            goes_on = spans and start_s - spans[-1][1] < _MIN_PAUSE_S
            spans.append((spans.pop()[0] if goes_on else start_s, end_s))
        start_s = end_s
    return spans


class Coverage:
    """The transcription of one clip, with at most `retries` more passes for what the first leaves out."""

    def __init__(self, transcriber: Transcriber, retries: int) -> None:
        self.hypotheses: list[Hypothesis] = []
        self._transcriber = transcriber
        self._retries = retries

    def words(self, clip: Clip, *, is_retry: bool = False) -> Work[list[TimedWord]]:
        """Transcribes the clip, and then again any speech that its words leave out."""
        hypothesis = yield from self._transcriber.transcribe(clip)
        if is_retry and _is_doubtful(hypothesis, clip):
            return []
        self.hypotheses.append(hypothesis)
        words: list[TimedWord] = []
        if hypothesis.language_changes_s:
            for start_s, end_s in pairwise([0, *hypothesis.language_changes_s, clip.duration_s]):
                part = clip.part(start_s, end_s, likely_language=None)
                words += [word.shifted(start_s) for word in (yield from self.words(part))]
            return words
        heard = _with_first_words_joined(timed_words(hypothesis, clip.samples), clip)
        for index in range(len(heard) + 1):
            following = heard[index:]
            gap = words[-1].end_s if words else 0.0, following[0].start_s if following else clip.duration_s
            for start_s, end_s in _missing(clip, gap, is_whole=not heard):
                if self._retries:
                    self._retries -= 1
                    part = clip.part(start_s, end_s, prompt="", likely_language=hypothesis.language or None)
                    found = [word.shifted(start_s) for word in (yield from self.words(part, is_retry=True))]
                    words += _without_repeats(words, found, following)
            words += following[:1]
        return words


def _with_first_words_joined(words: list[TimedWord], clip: Clip) -> list[TimedWord]:
    """Moves a sentence's first word up to its second, where speech was skipped between them.

    A model looks for a sentence's first word where the last one ended, even when it skips what is said there.
    """
    for index, (first, second) in enumerate(pairwise(words)):
        is_first = index == 0 or ends_sentence(words[index - 1].text)
        if is_first and not ends_clause(first.text) and any(_missing(clip, (first.end_s, second.start_s))):
            phrase_start_s = max((start_s for start_s, _ in clip.speech if start_s <= second.start_s), default=0)
            first.start_s, first.end_s = max(phrase_start_s, second.start_s - 2 * _MARGIN_S), second.start_s
    return words


def _is_doubtful(hypothesis: Hypothesis, clip: Clip) -> bool:
    """Whether a retry's text was probably invented for a noise.

    Seconds of speech are no cough, however hard they are to make out.
    """
    speech_s = sum(end_s - start_s for start_s, end_s in clip.speech)
    is_unsure = sum(token.logprob for token in hypothesis.tokens) < _MIN_AVG_LOGPROB * len(hypothesis.tokens)
    return speech_s < _LONGEST_COUGH_S and (hypothesis.is_cut or is_unsure)


def _missing(clip: Clip, gap: Span, *, is_whole: bool = False) -> Iterator[Span]:
    """The parts of a gap between words that are worth transcribing."""
    missing = []
    for start_s, end_s in clip.speech:
        inside_s = min(end_s, gap[1]) - max(start_s, gap[0])
        is_phrase = inside_s >= max(_MIN_MISSING_PHRASE_S, 0.9 * (end_s - start_s))
        if is_phrase or inside_s >= _MIN_MISSING_PART_S:
            missing.append((max(start_s - _MARGIN_S, gap[0]), min(end_s + _MARGIN_S, gap[1])))
    if not missing or (clip.task.translate and missing[-1][1] - missing[0][0] < _MIN_UNTRANSLATED_S):
        return
    if clip.task.prompt or not is_whole:
        yield missing[0][0], missing[-1][1]
    elif half := len(missing) // 2:
        # The same clip would give the same result, so it is tried in two halves.
        middle_s = (missing[half - 1][1] + missing[half][0]) / 2
        yield from [(missing[0][0], middle_s), (middle_s, missing[-1][1])]


def _without_repeats(before: list[TimedWord], found: list[TimedWord], after: list[TimedWord]) -> list[TimedWord]:
    """Drops the words at either end of `found` that repeat their neighbours.

    A word that was timed badly leaves its own sound in the gap, to be heard a second time.
    """

    def overlap(first: list[TimedWord], second: list[TimedWord]) -> int:
        """How many words at the end of `first` are said again at the start of `second`."""
        if not first or not second or second[0].start_s - first[-1].end_s > _MARGIN_S:
            return 0
        ends, starts = ([spoken_form(word.text) for word in words] for words in (first, second))
        counts = range(1, min(_MAX_REPEATED_WORDS, len(ends), len(starts)) + 1)
        return max((count for count in counts if ends[-count:] == starts[:count]), default=0)

    found = found[overlap(before, found) :]
    return found[: len(found) - overlap(found, after)]
