"""Judge how natural it is to pause before a word, from the text behind it and its first character alone.

A piece's language is found only once it is cut, so the abbreviations of all languages count.
"""

from enum import IntEnum

import regex
from babel.dates import get_month_names

from gateway.text.clean import LINE_ENDS
from gateway.text.readings.symbols import abbreviation_pattern
from gateway.text.readings.table import TABLES, expand


class Pause(IntEnum):
    """How natural a pause is at some point in a text, from least to most."""

    GLUED = 0  # Cut here only to avoid cutting inside a word.
    LETTER = 1  # Between letters of a script written without spaces.
    SPACE = 2
    PHRASE = 3
    CLAUSE = 4
    SENTENCE = 5
    BLOCK = 6


UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")
GAP = regex.compile(
    r"(?<=[\s>])(?<=\s>*)"
    r"|(?<=(?:[。！？，、；：—]|\p{L}--)[\p{Pe}\p{Pf}\"*]{0,4})(?=[\p{L}\p{N}\p{Ps}\p{Pi}])"
    rf"|(?<={UNSPACED.pattern}[,.;:!?]?)(?={UNSPACED.pattern})"
)
"""Matches, with no width, where a new word may begin."""

_JOINERS = (
    "about|after|although|and|as|at|because|before|between|but|by|during|for|from|if|in|into|nor|of|on|or|over|since"
    "|so|than|that|through|to|under|unless|until|when|where|which|while|who|with|without"
)
PHRASE_START = regex.compile(rf"(?:{_JOINERS})\s")

_CONTEXT = 80
_LEADING = {name for table in TABLES.values() for name in table.leading if name.endswith(".")}
_TRAILING = {name for table in TABLES.values() for name in table.trailing if name.endswith(".")}
# As "EE." is of "EE. UU."
_FIRST_PARTS = {name[: dot.start() + 1] for name in _LEADING | _TRAILING for dot in regex.finditer(r"\. ", name)}
_MONTH = "|".join(name.rstrip(".") for code in TABLES for name in get_month_names("abbreviated", locale=code).values())


def _in_any_table(name: str) -> str:
    """A pattern that matches what the named pattern does in any language."""
    return "|".join({expand(f"@{name}", table.patterns) for table in TABLES.values() if name in table.patterns})


def _any_abbreviation(names: set[str]) -> str:
    return "|".join(map(abbreviation_pattern, sorted(names)))


def _ending(pattern: str) -> regex.Pattern[str]:
    """A pattern that `match` tries backwards from the end of the text."""
    return regex.compile(pattern, regex.REVERSE)


_LAST_MARK = _ending(r"(?P<mark>[\p{Terminal_Punctuation}…—–]|[\s-]-)(?P<closers>[^\w\s\p{Terminal_Punctuation}]|_)*?")
_SENTENCE_MARK = regex.compile(r"\p{Sentence_Terminal}")
_LEADS_ON = _ending(
    rf"(?<![\w'’])(?:(?!I\.)(?:{_any_abbreviation(_LEADING | _FIRST_PARTS)})|{_in_any_table('LEADS_ON')}"
    r"|(?:\p{Lu}\. ?)+\p{Lu}|(?<![°.-])(?!I)\p{Lu})\."
)
_MAY_END_SENTENCE = _ending(
    rf"\b(?:{_any_abbreviation(_TRAILING)}|{_in_any_table('MAY_END_SENTENCE')}|{_MONTH}|[IVX]+|[0-9]{{1,2}})\."
    r"|\p{L}\.\p{L}\.|[0-9] ?(?:in|h|min)\."
)
MAY_BE_ORDINAL = _ending(r"\b[0-9]{1,2}\. +")
AFTER_ORDINAL = regex.compile(rf"(?:{_in_any_table('AFTER_ORDINAL')})\W")
"""In German a number and a dot is an ordinal, which only the next word may tell from the end of a sentence."""
_MERIDIEM = _ending(r"(?i)\d ?[ap]\.m\.")
_LIST_NUMBER = _ending(r"(?:^\W*|:\s+\W*)\d{1,3}\.")
_BEFORE_DIGIT = _ending(
    rf"\b(?:{_MONTH})\p{{Ll}}*\.? \d\d?(?:st|nd|rd|th)?,|\d ?[-–—，：]|\b(?:{_in_any_table('CODE_CUE')}|is):"
)
_NEAR_NUMBER = _ending(r"[0-9][^\s0-9]{0,4}(?: (?:d[ei]|h|\p{Sc}))?|\b[IVX]{2,}e?|\b[IVX]e")
_NUMBERED = _ending(rf"\b(?:\p{{Lu}}\p{{Ll}}+|{_in_any_table('NUMBERED')})")
_NEEDS_NEXT_WORD = _ending(rf"(?i)\b(?:{_JOINERS}|{_in_any_table('NEEDS_NEXT_WORD')}|{_in_any_table('CODE_CUE')})[*_]*")
_URL = _ending(r"://\S*")
_OPENS_WORD = regex.compile(r"[\w\p{Ps}\p{Pi}\"'`<¿¡]")


def pause_before(text: str, index: int) -> Pause:
    """How natural a pause is before `text[index]`, which is at a `GAP`."""
    before = text[max(0, index - _CONTEXT) : index].rstrip()
    following = text[index]
    if following.isdigit() and _BEFORE_DIGIT.match(before):
        return Pause.GLUED
    # Chat models often use a bold line as a heading.
    if before.endswith("**") and text[index - 1] in LINE_ENDS and not following.islower():
        return Pause.SENTENCE
    if last := _LAST_MARK.match(before):
        return _pause_at_mark(before[: last.end("mark")], following, enclosed=bool(last["closers"]))
    if not text[index - 1].isspace():
        return Pause.GLUED if _URL.match(before) else Pause.LETTER
    # How a number is read depends on the words around it: "1984 units", "$2 million", "code is 4821", "Henry VIII".
    at_number = following.isdigit() or _NEAR_NUMBER.match(before) or (following in "IVX" and _NUMBERED.match(before))
    if at_number or _NEEDS_NEXT_WORD.match(before) or not _OPENS_WORD.match(following):
        return Pause.GLUED
    return Pause.SPACE


def _pause_at_mark(before: str, following: str, *, enclosed: bool) -> Pause:
    """How natural a pause is after the punctuation that ends `before`.

    `enclosed` if a quote or bracket closed after it.
    """
    if not _SENTENCE_MARK.match(before[-1]) or before.endswith(".."):
        trails_off = before.endswith(("..", "…")) and following.isupper()
        return Pause.SENTENCE if trails_off else Pause.CLAUSE
    if following in ".!?":
        return Pause.GLUED
    if (_LEADS_ON.match(before) and not _MERIDIEM.match(before)) or _LIST_NUMBER.match(before):
        return Pause.GLUED
    if _MAY_END_SENTENCE.match(before):
        return Pause.SENTENCE if following.isupper() else Pause.GLUED
    # As in: "Stop!" she said.
    return Pause.CLAUSE if enclosed and following.islower() else Pause.SENTENCE
