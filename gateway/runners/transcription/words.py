"""Joins timed tokens into words."""

import codecs

import numpy as np
import regex

from gateway.broker.messages import Word
from gateway.media.vad import RATE

_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Myanmar}\p{Khmer}\p{Tibetan}]")
_SPOKEN = regex.compile(r"[\p{L}\p{N}]")
_OPENING = regex.compile(r"[\p{Ps}\p{Pi}¿¡]")
_FRAMES_PER_S = 50
# A pause is 35 dB below the loudest part of the word or segment that it was counted into.
_PAUSE_POWER = 10**-3.5


def timed_words(pieces: list[bytes], edges: list[float], samples: np.ndarray, offset_s: float) -> list[Word]:
    """Joins tokens, which lie between `edges`, into words. In a script without spaces, each token is a word."""
    groups: list[tuple[str, float, float]] = []
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    text, first = "", 0
    for index, piece in enumerate(pieces):
        text += decoder.decode(piece)
        if decoder.getstate()[0] or not text.strip():
            continue
        start, end = edges[first], edges[index + 1]
        if not groups or _starts_word(groups[-1][0], text):
            groups.append((text, start, end))
        else:
            # Punctuation is aligned with the pause after a word, which is no part of it.
            said, start, earlier_end = groups[-1]
            groups[-1] = (said + text, start, end if _SPOKEN.search(text) else earlier_end)
        text, first = "", index + 1
    return [Word(text.strip(), *audible_part(samples, offset_s, start, end)) for text, start, end in groups]


def _starts_word(before: str, text: str) -> bool:
    if text[0].isspace() or before[-1].isspace():
        return True
    if not _SPOKEN.search(before):
        return False
    if _UNSPACED.search(before):
        return bool(_SPOKEN.match(text) or _OPENING.match(text))
    return bool(_UNSPACED.match(text) and _SPOKEN.match(text))


def audible_part(samples: np.ndarray, offset_s: float, start_s: float, end_s: float) -> tuple[float, float]:
    """That part of the samples less any silence at either end, counted from `offset_s`."""
    step = RATE // _FRAMES_PER_S
    start, end = (min(round(time_s * _FRAMES_PER_S), len(samples) // step) for time_s in (start_s, end_s))
    if end > start:
        power = samples[start * step : end * step].reshape(-1, step).var(1)
        audible = np.flatnonzero(power >= _PAUSE_POWER * power.max())
        start, end = start + int(audible[0]), start + int(audible[-1]) + 1
    return round(offset_s + start / _FRAMES_PER_S, 3), round(offset_s + end / _FRAMES_PER_S, 3)
