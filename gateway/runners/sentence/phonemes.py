"""Text to phoneme ids, and where among them each word ends."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import regex

from gateway.text.lexicon import words_pattern

_MAX_ALIGNMENT_CELLS = 4_000_000
_SOUNDLESS = frozenset(" .,;:!?")

_REWRITES = [
    # espeak refuses NUL and lone surrogates, and takes U+0001 as the start of a command.
    (regex.compile(r"[\p{Cc}\p{Cs}]"), " "),
    # espeak's wrappers take what is between double brackets as phonemes.
    (regex.compile(r"\[(?=\[)"), "[ "),
    # espeak runs the words on either side of an ellipsis together.
    (regex.compile(r"(?:\.\.|…)[.…]*"), ", "),
    # espeak drops the end of a very long word or number.
    (regex.compile(r"(?:[\p{Latin}\p{Greek}\p{Cyrillic}\d]\p{M}*){40}(?=\w)"), r"\g<0> "),
]


@dataclass(frozen=True)
class Phonemes:
    """A text's phoneme ids by sentence, and where among them each word ends."""

    sentences: list[list[int]]
    """Phoneme ids. There are none if nothing can be spoken."""
    word_ends: list[int]
    """How many ids have been spoken when each whitespace-separated word ends. Empty for a huge text."""
    count: int
    lead_in_ids: int
    """How many of the first ids are only a pause to start from."""


class Phonemizer(ABC):
    """Turns text into the phoneme ids that a voice reads."""

    widths: dict[str, int]
    """How many ids stand for each phoneme that the model knows."""
    opening_ids: int
    """How many ids come before a sentence's first phoneme."""
    lead_in: Sequence[str] = ()
    """Soundless phonemes to put before a text that begins a sentence."""
    max_sentence = 250
    """In phonemes. An encoder's cost grows with the square of a sentence's length."""

    @abstractmethod
    def transcribe(self, text: str) -> list[list[str]]:
        """The phonemes of each sentence. What is between double brackets is IPA already."""

    @abstractmethod
    def encode(self, sentence: list[str]) -> list[int]:
        """The ids of one sentence's phonemes."""

    def phonemize(self, text: str, given: dict[str, str] | None = None) -> Phonemes:
        """The text's phoneme ids, and its words' ends. `given` has the IPA of some words."""
        sentences: list[list[int]] = []
        phonemes: list[str] = []
        ids_spoken, lead_in_ids = [0], 0
        for sentence in self._sentences(text, given):
            if not sentences and not text[:1].islower() and self.lead_in:
                sentence = [*self.lead_in, *sentence]
                lead_in_ids = self.opening_ids + sum(self.widths[phoneme] for phoneme in self.lead_in)
            position = sum(map(len, sentences)) + self.opening_ids
            for phoneme in sentence:
                position += self.widths[phoneme]
                ids_spoken.append(ids_spoken[-1] if phoneme in _SOUNDLESS else position)
            phonemes += sentence
            sentences.append(self.encode(sentence))
        if len(phonemes) ** 2 > _MAX_ALIGNMENT_CELLS:
            return Phonemes(sentences, [], len(phonemes), lead_in_ids)
        # Pinyin is padded by syllable, not by phoneme, so the count above can overshoot.
        total = sum(map(len, sentences))
        word_ends = [min(ids_spoken[end], total) for end in self._word_ends(text, given, phonemes)]
        return Phonemes(sentences, word_ends, len(phonemes), lead_in_ids)

    def _sentences(self, text: str, given: dict[str, str] | None) -> Iterator[list[str]]:
        """The phonemes of each sentence that has any sound, cut to lengths that the voice can take."""
        for pattern, replacement in _REWRITES:
            text = pattern.sub(replacement, text)
        if given:
            text = words_pattern(given).sub(lambda word: f"[[{given[word[0]]}]]", text)
        for sentence in self.transcribe(text):
            rest = [phoneme for phoneme in sentence if phoneme in self.widths]
            while not _SOUNDLESS.issuperset(rest):
                cut = _first_cut(rest, self.max_sentence)
                yield rest[:cut]
                rest = rest[cut:]

    def _word_ends(self, text: str, given: dict[str, str] | None, phonemes: list[str]) -> list[int]:
        """How many phonemes come before the end of each word.

        espeak joins "of the" and makes four words of "1984", so each word is also read alone and then found.
        """
        alone: list[str] = []
        ends = []
        for word in text.split():
            alone += [phoneme for sentence in self._sentences(word, given) for phoneme in sentence]
            ends.append(len(alone))
            alone.append(" ")
        return _align(alone, phonemes)[ends].tolist()


def _first_cut(phonemes: list[str], limit: int) -> int:
    """Where to cut phonemes that exceed `limit`: at a space if possible, and best after punctuation."""
    if len(phonemes) <= limit:
        return len(phonemes)
    return max(
        range(limit // 2, limit),
        key=lambda cut: (phonemes[cut - 1] == " ", phonemes[cut - 2] in _SOUNDLESS, cut),
    )


def _align(source: list[str], target: list[str]) -> np.ndarray:
    """For each length of a prefix of `source`, that of the prefix of `target` which the fewest edits make of it."""
    symbols = np.array(target, str)
    columns = np.arange(len(target) + 1)
    edits = np.empty((len(source) + 1, len(target) + 1), np.int32)
    edits[0] = columns
    for row, symbol in enumerate(source):
        best = edits[row] + 1
        best[1:] = np.minimum(best[1:], edits[row, :-1] + (symbols != symbol))
        edits[row + 1] = np.minimum.accumulate(best - columns) + columns

    lengths = np.zeros(len(source) + 1, int)
    row, column = len(source), len(target)
    while row:
        # What was inserted between two symbols of the source counts with the earlier one.
        lengths[row] = max(lengths[row], column)
        if column and edits[row, column] == edits[row - 1, column - 1] + (source[row - 1] != target[column - 1]):
            row, column = row - 1, column - 1
        elif edits[row, column] == edits[row - 1, column] + 1:
            row -= 1
        else:
            column -= 1
    return lengths
