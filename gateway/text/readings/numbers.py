"""Plain numbers, and codes that are read digit by digit."""

import regex

from gateway.text.readings.language import MAX_DIGITS, Language
from gateway.text.readings.table import Match, Rule

_LONG_NUMBER = rf"@START[0-9]{{5,{MAX_DIGITS}}}(?<!000)@END(?!@COUNTED)"
_CODES = (
    r"@START\+[0-9]{1,3}(?:[ .-]?\(?[0-9]{1,4}\)?){2,5}(?<=[0-9]{2})(?<=(?:[0-9]\D{0,2}){8})@END",
    r"@START(?:1[ -])?\([0-9]{2,4}\) ?[0-9]{3,5}[ .-]?[0-9]{4}@END",
    r"@START(?:1[ .-])?[0-9]{3}([ .-])[0-9]{3}\1[0-9]{4}@END",
    r"@START[0-9]{3}-(?:[0-9]{2}-|(?![0-9]{2}00))[0-9]{4}@END",
    r"@START[0-9]{4}(?:[ -][0-9]{4}){3}@END(?<!(?:@YEAR.?){4})",
    r"@START(?<![0-9] )0[0-9]{2,4}(?:[ /-][0-9]{2,8}){1,4}@END",
    rf"(?=[0-9])(?<=\b@CODE_CUE:? )[0-9]{{3,{MAX_DIGITS}}}(?:[ -][0-9]{{2,4}})*@END",
    # Keys of a telephone, as in *67 and *123*1#.
    r"(?<=(?<!\w)\*|[0-9]\*(?=[0-9*]+#))[0-9]+@END|(?<=[*#])[0-9]+(?=[0-9*]*#)",
)


def code_rules(language: Language) -> list[Rule]:
    """The rules that read telephone numbers and other codes digit by digit."""
    return [(pattern, lambda match: _code(language, match[0])) for pattern in _CODES]


def number_rules(language: Language) -> list[Rule]:
    """The rules that write out the numbers that no other rule has taken."""

    def plain(match: Match) -> str:
        return language.number(match[0], match.string[match.end() :])

    if not language.table.rules:
        # A dot, a hyphen or an apostrophe may make an ordinal or add an ending, which only the voice knows how to read.
        return [(r"@START@NUMBER@END(?!\. |[-'’]\p{L}| [0-9]{3}\b)", plain)]
    # People write a long amount in groups, unless it is round.
    return [
        (_LONG_NUMBER, lambda match: _code(language, match[0])),
        (r"(?=[1-9])(?<=\b(?i:@LABEL) )[0-9]{1,4}@END(?! [0-9])", "{0:numbering}"),
        ("@START@NUMBER@END", plain),
    ]


def _code(language: Language, code: str) -> str:
    """A code's digits in words: in the groups that it is written in, or else in threes with a last of up to five."""
    groups = regex.findall(r"[0-9]+", code)
    groups = [part for group in groups for part in regex.findall(r"^1(?=.{10}$)|.{4,5}$|.{1,3}", group)]
    return f"{language.words['+']} " * code.startswith("+") + ", ".join(map(language.digits, groups))
