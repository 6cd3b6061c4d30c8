"""A pronunciation lexicon: each word maps to a respelling, or to IPA between slashes."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from unicodedata import normalize

import regex

from gateway.errors import quoted
from gateway.text.clean import strip_markup

MAX_ENTRIES = 5000
_MAX_WORD_CHARS, _MAX_READING_CHARS = 64, 200
_PHONEMES = regex.compile(r"/([^/\[\]]+)/")
# Stress and length are often typed with what a keyboard has.
TYPED_IPA = str.maketrans("'’:g", "ˈˈːɡ", ".")
_LETTER = r"[^\W\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
_EDGE = regex.compile(rf"(?:(?<!{_LETTER})|(?!{_LETTER}))")


def words_pattern(words: Iterable[str]) -> regex.Pattern[str]:
    """Finds any of the words, but not inside a longer one."""
    return regex.compile(rf"{_EDGE.pattern}\L<words>{_EDGE.pattern}", words=list(words), cache_pattern=False)


class Lexicon:
    """How to say particular words.

    A word in small letters matches in any case. One with a capital matches only as it is written.
    """

    def __init__(self, entries: dict[str, str], base: "Lexicon | None" = None) -> None:
        """Its `entries` go before those of `base`. Raises ValueError, with a message for whoever wrote them."""
        if len(entries) > MAX_ENTRIES:
            raise ValueError(f"the lexicon has {len(entries):,} entries, and the limit is {MAX_ENTRIES:,}")
        own = dict(map(_entry, entries, entries.values()))
        self.has_phonemes = any(map(_PHONEMES.fullmatch, own.values()))
        inherited = base._readings if base else {}
        self._readings: dict[str, str] = {word: inherited[word] for word in inherited if word.lower() not in own} | own

    def apply(self, text: str) -> tuple[str, dict[str, str]]:
        """`text` with its respellings, and the IPA of the words in it that have some."""
        if not self._readings:
            return text, {}
        text, parts, phonemes, done = normalize("NFC", text), [], {}, 0
        for start, end, reading in self._matches(text):
            if ipa := _PHONEMES.fullmatch(reading):
                phonemes[text[start:end]] = ipa[1].translate(TYPED_IPA)
            else:
                parts += [text[done:start], reading]
                done = end
        return "".join(parts) + text[done:], phonemes

    def _matches(self, text: str) -> Iterator[tuple[int, int, str]]:
        """The start, end and reading of the longest word at each position. A pattern would take seconds to compile."""
        edges, done = [edge.start() for edge in _EDGE.finditer(text)], 0
        for index, start in enumerate(edges):
            if start < done:
                continue
            for end in reversed(edges[index + 1 : bisect_right(edges, start + _MAX_WORD_CHARS)]):
                if reading := self._readings.get(text[start:end]) or self._readings.get(text[start:end].lower()):
                    yield start, end, reading
                    done = end
                    break


def _entry(word: str, reading: str) -> tuple[str, str]:
    """Checks and normalises one entry, or raises ValueError.

    The word is cleaned as the text will be, so that `user_name` still matches.
    """
    reading = " ".join(reading.split())
    if len(word) > _MAX_WORD_CHARS or len(reading) > _MAX_READING_CHARS:
        limits = f"{_MAX_WORD_CHARS} characters for a word and {_MAX_READING_CHARS} for its reading"
        raise ValueError(f"the lexicon's entry for {quoted(word)} is over the limits of {limits}")
    cleaned = strip_markup(normalize("NFC", word), starts_line=False)
    if len(word.split()) != 1 or not any(map(str.isalnum, cleaned)):
        raise ValueError(f"{quoted(word)} is not one word; give the lexicon an entry for each word")
    if not any(map(str.isalnum, reading)) or ("/" in (reading[0], reading[-1]) and not _PHONEMES.fullmatch(reading)):
        raise ValueError(f"the reading of {quoted(word)} must be a respelling, or IPA between two slashes")
    return cleaned, reading
