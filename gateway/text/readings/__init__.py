"""Writes out English text as a person would read it. Unclear forms are left as they are."""

from collections.abc import Callable, Collection

import regex

from gateway.text.lexicon import words_pattern
from gateway.text.readings.abbreviations import ABBREVIATIONS, INITIALS
from gateway.text.readings.amounts import AMOUNTS, LEFTOVER_SYMBOLS, SYMBOLS
from gateway.text.readings.dates import YEARS, date_rules
from gateway.text.readings.numbers import CODES, PLAIN_NUMBERS, ROMAN_NUMERALS, Match

_ADDRESS = regex.compile(r"\b(?:https?://|www\.)\S+|(?<!\S)\S+@\S+\.\S+")
_MONTH_FIRST = (None, "US", "CA", "PH")
# Private-use characters, which cleaning has removed, stand in for what must stay as it is.
_FIRST_STAND_IN = 0xF0000
_STAND_IN = regex.compile(r"[\U000F0000-\U000FFFFD]")


def write_out(text: str, region: str | None = None, keep: Collection[str] = ()) -> str:
    """Rewrites one line of cleaned text, but for web and mail addresses and the words in `keep`."""
    kept: list[str] = []

    def set_aside(match: Match) -> str:
        kept.append(match[0])
        return chr(_FIRST_STAND_IN + len(kept) - 1)

    text = _ADDRESS.sub(set_aside, _STAND_IN.sub("", text))
    text = words_pattern(keep).sub(set_aside, text) if keep else text
    for pattern, reading in _RULES[region not in _MONTH_FIRST]:
        text = pattern.sub(reading, text)
    return _STAND_IN.sub(lambda match: kept[ord(match[0]) - _FIRST_STAND_IN], text)


def _compile(day_first: bool) -> list[tuple[regex.Pattern[str], str | Callable[[Match], str]]]:
    """Order matters: each rule takes the digits that it understands before a more general one sees them."""
    rules = [*ROMAN_NUMERALS, *ABBREVIATIONS, *CODES, *date_rules(day_first=day_first), *SYMBOLS, *AMOUNTS, *YEARS]
    return [
        (regex.compile(pattern), reading) for pattern, reading in [*rules, *PLAIN_NUMBERS, *INITIALS, *LEFTOVER_SYMBOLS]
    ]


_RULES = {day_first: _compile(day_first) for day_first in (False, True)}
