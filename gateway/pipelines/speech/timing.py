"""Works out when each word of a text has been said, so that an interrupted reply can be cut where it was heard."""

from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import regex

from gateway.text.split import Piece

_WORD = regex.compile(r"\S+")
_SIGN = regex.compile(r"[\p{Ps}\p{Pi}\"']*[*#%‰°§&+=<>×÷±≤≥≠≈→\p{Sc}](?![*#])\p{P}*")
_LINE_MARK = regex.compile(r"(?m)(?<=^[\s>*]*)[#*+>](?=\s)")
_UNSPOKEN = regex.compile(r"\W")


class WordEnd(NamedTuple):
    """A point in a reply, both in its audio and in its text."""

    audio_s: float
    """From the start of the reply's audio."""
    text_offset: int
    """From the start of the reply's text."""


@dataclass(frozen=True)
class WordTimes:
    """When the next words of the text end. It may come before or after their audio."""

    piece: Piece
    spoken_ends_s: list[float]
    start: WordEnd
    cut: WordEnd | None = None
    """Where an earlier attempt at the piece broke off. That attempt's later times no longer hold."""

    @property
    def words(self) -> list[WordEnd]:
        """Where each written word ends.

        Worked out on demand, since few clients need it and it would delay the first audio.
        """
        words = align(self.piece, self.spoken_ends_s, self.start)
        return [self.cut, *(word for word in words if word.text_offset > self.cut.text_offset)] if self.cut else words

    def spans(self) -> list[tuple[WordEnd, WordEnd]]:
        """Where and when each word that has a sound begins and ends. It begins as the one before it ends."""
        ends = align(self.piece, self.spoken_ends_s, self.start)
        return [
            (WordEnd(before.audio_s, self.start.text_offset + word.start()), end)
            for word, before, end in zip(_written_words(self.piece), [self.start, *ends], ends, strict=False)
            if _has_sound(word[0]) and (not self.cut or end.text_offset > self.cut.text_offset)
        ]

    def cut_at(self, audio_s: float) -> WordEnd:
        """How far the text had got when the audio reached `audio_s`."""
        said = [word.text_offset for word in self.words if word.audio_s <= audio_s]
        return WordEnd(audio_s, max(said, default=self.start.text_offset))


def estimate_word_ends(spoken: str, audio_s: float) -> list[float]:
    """When each word ends, for a model that gives no times: each takes its share by length."""
    lengths = list(accumulate(len(word) + 1 for word in spoken.split()))
    return [audio_s * length / lengths[-1] for length in lengths]


def align(piece: Piece, spoken_ends_s: list[float], start: WordEnd) -> list[WordEnd]:
    """Carries times from the words that were spoken to the words that were written, such as "$2.50"."""
    written = _written_words(piece)
    spoken = piece.spoken.split()
    matcher = SequenceMatcher(None, [_bare(word[0]) for word in written], [_bare(word) for word in spoken], False)
    # How many spoken words have been said by the end of each written one.
    said: list[float] = []
    for _, first, last, first_spoken, last_spoken in matcher.get_opcodes():
        # An emoji or a bullet takes no time.
        counts = list(accumulate(_has_sound(word[0]) for word in written[first:last]))
        said += [first_spoken + (last_spoken - first_spoken) * count / (counts[-1] or 1) for count in counts]
    times = np.interp(said, np.linspace(0, len(spoken), len(spoken_ends_s) + 1), [0, *spoken_ends_s]).tolist()
    return [
        WordEnd(start.audio_s + time_s, start.text_offset + word.end())
        for word, time_s in zip(written, times, strict=True)
    ]


def _written_words(piece: Piece) -> list[regex.Match[str]]:
    """Finds the words of a piece as it was written. A bullet or heading mark counts as a word with no sound."""
    return list(_WORD.finditer(_LINE_MARK.sub(lambda mark: "-" * len(mark[0]), piece.shown or piece.source)))


def _has_sound(word: str) -> bool:
    return bool(_bare(word) or _SIGN.fullmatch(word))


def _bare(word: str) -> str:
    """A word in small letters and without punctuation, for matching."""
    return _UNSPOKEN.sub("", word).casefold()
