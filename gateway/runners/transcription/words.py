"""Joins timed tokens into words, and words into segments."""

import codecs
from dataclasses import dataclass, replace

import numpy as np
import regex

from gateway.broker.messages import Segment, Word
from gateway.media.vad import RATE
from gateway.runners.transcription.transcriber import Hypothesis, Span, TimedToken
from gateway.text.words import ends_clause, ends_sentence

_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Myanmar}\p{Khmer}\p{Tibetan}]")
_SPOKEN = regex.compile(r"[\p{L}\p{N}]")
_OPENING = regex.compile(r"[\p{Ps}\p{Pi}¿¡]")
_FRAMES_PER_S = 50
# A pause is 35 dB below the loudest part of the word that it was counted into.
_PAUSE_POWER = 10**-3.5
# A segment that has grown this long ends at its next comma.
_LONG_SEGMENT_S = 12


@dataclass
class TimedWord:
    text: str
    """With its punctuation, and the space before it if there is one."""
    start_s: float
    end_s: float
    tokens: list[TimedToken]
    hypothesis: Hypothesis

    def shifted(self, by_s: float) -> "TimedWord":
        return replace(self, start_s=self.start_s + by_s, end_s=self.end_s + by_s)


def timed_words(hypothesis: Hypothesis, samples: np.ndarray) -> list[TimedWord]:
    """Groups a hypothesis's tokens into words. In a script without spaces, each token is a word."""
    words: list[TimedWord] = []
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    text, tokens = "", []
    for token in hypothesis.tokens:
        text += decoder.decode(token.piece)
        tokens.append(token)
        if decoder.getstate()[0] or not text.strip():
            continue
        if not words or _starts_word(words[-1].text, text):
            words.append(TimedWord(text, tokens[0].start_s, token.end_s, tokens, hypothesis))
        else:
            words[-1].text += text
            words[-1].tokens += tokens
            # Punctuation is aligned with the pause after a word, which is no part of it.
            if _SPOKEN.search(text):
                words[-1].end_s = token.end_s
        text, tokens = "", []
    for word in words:
        word.start_s, word.end_s = _audible_part(samples, word.start_s, word.end_s)
    # This text will follow another clip's.
    if words and not words[0].text[0].isspace() and not _UNSPACED.search(words[0].text):
        words[0].text = " " + words[0].text
    return words


def split_segments(words: list[TimedWord], pause_s: float) -> list[list[TimedWord]]:
    """Groups words into segments. A segment ends with its sentence, or at a pause of `pause_s`."""
    segments: list[list[TimedWord]] = []
    for word in words:
        if segments and not _ends_before(segments[-1], word, pause_s):
            segments[-1].append(word)
        else:
            segments.append([word])
    return segments


def as_segment(words: list[TimedWord], *, with_words: bool) -> Segment:
    hypothesis = words[0].hypothesis
    timed = [Word(word.text.strip(), round(word.start_s, 3), round(word.end_s, 3)) for word in words]
    return Segment(
        text="".join(word.text for word in words),
        start_s=timed[0].start_s,
        end_s=timed[-1].end_s,
        tokens=[token.id for word in words for token in word.tokens],
        temperature=hypothesis.temperature,
        avg_logprob=hypothesis.avg_logprob,
        compression_ratio=hypothesis.compression_ratio,
        no_speech_prob=hypothesis.no_speech_prob,
        words=timed if with_words else [],
        language=hypothesis.language,
    )


def _ends_before(segment: list[TimedWord], word: TimedWord, pause_s: float) -> bool:
    """Whether the segment should end before `word`."""
    last = segment[-1]
    if last.hypothesis is not word.hypothesis or word.start_s - last.end_s >= pause_s:
        return True
    return ends_sentence(last.text) or (last.end_s - segment[0].start_s > _LONG_SEGMENT_S and ends_clause(last.text))


def _starts_word(before: str, text: str) -> bool:
    """Whether `text` begins a new word after `before`."""
    if text[0].isspace() or before[-1].isspace():
        return True
    if not _SPOKEN.search(before):
        return False
    if _UNSPACED.search(before):
        return bool(_SPOKEN.match(text) or _OPENING.match(text))
    return bool(_UNSPACED.match(text) and _SPOKEN.match(text))


def _audible_part(samples: np.ndarray, start_s: float, end_s: float) -> Span:
    """The span without any silence at either end."""
    step = RATE // _FRAMES_PER_S
    start, end = (min(round(time_s * _FRAMES_PER_S), len(samples) // step) for time_s in (start_s, end_s))
    if end > start:
        power = samples[start * step : end * step].reshape(-1, step).var(1)
        audible = np.flatnonzero(power >= _PAUSE_POWER * power.max())
        start, end = start + int(audible[0]), start + int(audible[-1]) + 1
    return start / _FRAMES_PER_S, end / _FRAMES_PER_S
