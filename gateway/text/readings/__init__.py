"""Writes out text as a person would read it. Unclear forms are left as they are.

The rules here serve every language. Numbers, months, units and currencies come from CLDR, and the rest of a language is
one file in `tables/`. A language with no table has only its numbers, prices and measures written out.
"""

import threading
from collections.abc import Callable, Collection
from functools import partial

import regex

from gateway.text.lexicon import words_pattern
from gateway.text.markup import AS_CARDINAL, AS_ORDINAL, PHONEMES_START
from gateway.text.readings.amounts import Amounts
from gateway.text.readings.dates import date_rules
from gateway.text.readings.language import Language, has_numbers, has_region
from gateway.text.readings.numbers import code_rules, number_rules
from gateway.text.readings.symbols import abbreviation_rules, address, leftover_rules, lower_shouted_words, symbol_rules
from gateway.text.readings.table import Match, Rule

_ADDRESS = regex.compile(r"\b(?:https?://|www\.)\S+|(?<![\w.+-])\w[\w.+-]*@[\w-]+(?:\.[\w-]+)+")
_SAID_AS = regex.compile(f"[{AS_CARDINAL}{AS_ORDINAL}{PHONEMES_START}]")
# Private-use characters, which cleaning has removed, stand in for what must stay as it is.
_FIRST_STAND_IN = 0xF0000
_STAND_IN = regex.compile(r"[\U000F0000-\U000FFFFD]")
_SPARE_SPACE = regex.compile(r" +(?=[ ,.;:!?)”]|$)|(?<=^|[(“]) +")
_CJK_NUMBER = regex.compile(
    r"(?:[第¥￥$€£]|(?<![a-zA-Z])-)?[0-9](?:[0-9.:/%~年月日号点时時分秒°℃-]|[a-zA-Z]{1,3}(?![a-zA-Z]))*\p{Han}{0,2}"
)


def write_out(
    text: str, language: str | None = "en", region: str | None = None, keep: Collection[str] = (), before: str = ""
) -> str:
    """Writes the numbers, symbols and abbreviations of one cleaned line as words, but for those in `keep`.

    `before` is the text that it follows.
    """
    if not (readings := load_readings(language, region)):
        return _SAID_AS.sub("", text)
    kept: list[str] = []

    def set_aside(words: str) -> str:
        """Keeps words from the rules, and returns the character that stands in for them meanwhile."""
        kept.append(words)
        return chr(_FIRST_STAND_IN + len(kept) - 1)

    text = _ADDRESS.sub(lambda match: set_aside(readings.address(match[0])), _STAND_IN.sub("", text))
    text = words_pattern(keep).sub(lambda match: set_aside(match[0]), text) if keep else text
    said = _SPARE_SPACE.sub("", _SAID_AS.sub("", readings.apply(text, before)))
    # A voice takes a small letter for the middle of a sentence.
    is_lowered = text[:1].isupper() and said[:1].islower() and before[-1:] in ".!?"
    text = said[0].upper() + said[1:] if is_lowered else said
    return _STAND_IN.sub(lambda match: kept[ord(match[0]) - _FIRST_STAND_IN], text)


class _Rules:
    """One language's compiled rules for writing text out as it is said."""

    def __init__(self, language: Language) -> None:
        self._language = language
        self._rules: list[tuple[regex.Pattern[str], Callable[[Match], str]]] = [
            (language.compile(pattern), partial(language.fill, reading) if isinstance(reading, str) else reading)
            for pattern, reading in self._in_order()
        ]
        self._also_initials = language.compile(r"\b@ALSO_INITIALS\b")

    def apply(self, text: str, before: str) -> str:
        text = lower_shouted_words(text, before, self._also_initials)
        for pattern, reading in self._rules:
            text = pattern.sub(reading, text)
        return text

    def address(self, text: str) -> str:
        """A mail or web address as it is said."""
        return address(self._language, text) if self._language.table.rules else text

    def _in_order(self) -> list[Rule]:
        """All the rules, so ordered that each takes its own digits before a more general one sees them."""
        language, table, amounts = self._language, self._language.table, Amounts(self._language)
        if not table.rules:
            return [*amounts.rules(), *number_rules(language)]
        return [
            (f"{AS_CARDINAL}(@NUMBER)", lambda match: language.number(match[1], match.string[match.end() :])),
            (f"{AS_ORDINAL}([0-9]{{1,12}})(?![0-9])", lambda match: language.ordinal(int(match[1]))),
            *amounts.first_rules(),
            *code_rules(language),
            *date_rules(language),
            *table.rules,
            *abbreviation_rules(language),
            *symbol_rules(language),
            *amounts.joining_rules(),
            *amounts.rules(),
            *table.number_rules,
            *number_rules(language),
            *amounts.lone_rules(),
            *leftover_rules(language),
            *table.last_rules,
        ]


class _WeText:
    """Writes out numbers in Chinese and Japanese, by WeNet's grammars.

    They are slow, and so are shown only the numbers.
    """

    def __init__(self, code: str) -> None:
        from wetext import Normalizer

        self._normalizer = Normalizer(lang=code, operator="tn")

    def apply(self, text: str, before: str) -> str:
        text = regex.sub(r"(?<=[0-9]),(?=[0-9]{3}(?![0-9]))", "", text)
        return _CJK_NUMBER.sub(lambda number: self._normalizer.normalize(number[0]), text)

    def address(self, text: str) -> str:
        return text


_LOADED: dict[tuple[str, str | None], _Rules | _WeText] = {}
_loading = threading.Lock()


def load_readings(language: str | None, region: str | None) -> _Rules | _WeText | None:
    """A language's rules for writing text out, or None if CLDR has no numbers for it.

    Unless it `is_loaded`, this is slow.
    """
    if not (key := _key(language, region)):
        return None
    if key not in _LOADED:
        # Or the first requests after a start would each compile the same rules, side by side.
        with _loading:
            if key not in _LOADED:
                _LOADED[key] = _WeText(key[0]) if language in ("zh", "ja") else _Rules(Language(*key))
    return _LOADED[key]


def is_loaded(language: str | None, region: str | None) -> bool:
    return _key(language, region) in (None, *_LOADED)


def _key(language: str | None, region: str | None) -> tuple[str, str | None] | None:
    """The language and region under which rules are cached, or None if there are no rules."""
    if not (language and has_numbers(language)):
        return None
    return language, region if has_region(language, region) else None
