"""Steers decoding towards a request's keywords.

A greedy decoder cannot take back the start of a keyword that turns out not to be there. So a clip is decoded plainly
and then with a bias, and only whole keywords that fit the sound well enough are carried over into the plain result.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import pairwise, product

import regex

from gateway.runners.transcription.transcriber import TimedToken

# In log-probability: how much less likely a piece may be and still begin a keyword, or go on with one.
_START_BONUS, _INSIDE_BONUS = 6.0, 12.0
# How much less likely than the plain words a keyword may be, for each of its letters.
_COST_PER_LETTER = 1.5
_AT_ONCE_S = 0.1
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]")


class Keywords:
    """A request's keywords: the bonuses that favour them in decoding, and the check of what those changed."""

    def __init__(self, keywords: list[str]) -> None:
        spaced = (f" {' '.join(keyword.split())}" for keyword in keywords if _WORD.search(keyword))
        self._spellings = {keyword.lower(): keyword for keyword in spaced}
        self._sorted = sorted(self._spellings)

    def bonus(self, begun: str, piece: str) -> tuple[float, str]:
        """What to add to the log-probability of `piece`, after the start of a keyword that is `begun`.

        Also returns what is begun after it.
        """
        piece = piece.lower()
        if begun.strip() and self._begins_one(begun + piece):
            return _INSIDE_BONUS, begun + piece
        for start in (begun + piece, piece):
            if start.startswith(" ") and self._begins_one(start):
                return _START_BONUS * bool(start.strip()) + self._end_bonus(begun, piece), start
        return self._end_bonus(begun, piece), ""

    def carried_over(self, plain: list[TimedToken], biased: list[TimedToken]) -> list[TimedToken]:
        """`plain`, with the keywords of `biased` that were probably said."""
        before, after = _words(plain), _words(biased)
        tokens: list[TimedToken] = []
        for differs, (first, start), (last, end) in _blocks(before, after):
            old, new = ([token for word in words for token in word] for words in (before[first:last], after[start:end]))
            keyword = self._covering(after, start, end) if differs and old and new else ""
            cost = sum(token.logprob for token in old) - sum(token.logprob for token in new)
            is_said = keyword and cost <= _COST_PER_LETTER * len(_WORD.findall(_bare(new)))
            tokens += _spelt_as(self._spellings[keyword], new) if is_said else old
        return tokens

    def _begins_one(self, text: str) -> bool:
        """Whether some keyword starts with `text`."""
        index = bisect_left(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)

    def _end_bonus(self, begun: str, piece: str) -> float:
        """The bonus for a piece that ends the word just where a keyword is complete."""
        return _START_BONUS if begun in self._spellings and not _WORD.match(piece) else 0

    def _covering(self, words: list[list[TimedToken]], start: int, end: int) -> str:
        """The keyword that those words are all or part of, if there is one."""
        spans = ((first, last) for first in range(max(0, start - 3), start + 1) for last in range(end, end + 4))
        texts = (_bare([token for word in words[first:last] for token in word]) for first, last in spans)
        return next((text for text in texts if text in self._spellings), "")


def _words(tokens: list[TimedToken]) -> list[list[TimedToken]]:
    words: list[list[TimedToken]] = []
    for token in tokens:
        if not words or token.piece.startswith(b" "):
            words.append([])
        words[-1].append(token)
    return words


def _blocks(
    before: list[list[TimedToken]], after: list[list[TimedToken]]
) -> Iterator[tuple[bool, tuple[int, int], tuple[int, int]]]:
    """Whether each stretch of the two differs, and where it starts and ends in both.

    One that differs ends wherever both start a word at once, so that a name and a surname are judged apart.
    """
    matcher = SequenceMatcher(None, list(map(_bare, before)), list(map(_bare, after)), autojunk=False)
    for kind, first, last, start, end in matcher.get_opcodes():
        cuts = [(first, start)]
        for old, new in product(range(first, last), range(start, end)) if kind == "replace" else ():
            is_later = old > cuts[-1][0] and new > cuts[-1][1]
            if is_later and abs(before[old][0].start_s - after[new][0].start_s) < _AT_ONCE_S:
                cuts.append((old, new))
        for opening, closing in pairwise([*cuts, (last, end)]):
            yield kind != "equal", opening, closing


def _bare(tokens: list[TimedToken]) -> str:
    """The tokens' text in lower case, without a final possessive or punctuation."""
    return regex.sub(r"(?:['’]s)?[.,;:!?]*$", "", b"".join(token.piece for token in tokens).decode().lower())


def _spelt_as(keyword: str, tokens: list[TimedToken]) -> list[TimedToken]:
    """The tokens with the keyword's own capitals, if it has any."""
    text = b"".join(token.piece for token in tokens).decode()
    if keyword.islower() or text[: len(keyword)].lower() != keyword.lower():
        return tokens
    letters = iter(keyword + text[len(keyword) :])
    return [replace(token, piece="".join(next(letters) for _ in token.piece.decode()).encode()) for token in tokens]
