"""What a language needs besides CLDR's data. Each file in `tables/` is one `Table`."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import msgspec
import regex

Match: TypeAlias = regex.Match[str]
Rule = tuple[str, str | Callable[[Match], str]]
"""A pattern and its reading. In the pattern, `@NAME` stands for a named pattern.

A reading that is a string may hold `{1}` for a group, and `{1:ordinal}` for a group's number in a CLDR rule set.
"""

Noun = tuple[str, str]
"""The singular and the plural."""

NEVER = "(?!)"


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One language's words and rules for writing text out, as its TOML file has them."""

    patterns: dict[str, str] = {}
    """Named patterns, which add to those of every language or replace them.

    The splitter reads four more: LEADS_ON and MAY_END_SENTENCE come before a dot, NEEDS_NEXT_WORD before a space, and
    AFTER_ORDINAL after a number and a dot.
    """
    words: dict[str, str] = {}
    """What is said for each symbol, and for `point`, `minus`, `to`, `and`, `cents`, `of` and `per`."""
    regional_words: dict[str, dict[str, str]] = {}
    leading: dict[str, str] = {}
    """Abbreviations that lead on to another word, so that their dot ends no sentence."""
    trailing: dict[str, str] = {}
    """Abbreviations that may end a sentence."""
    units: dict[str, str] = {}
    """Symbols besides the international ones, each with its unit's name in CLDR."""
    currencies: dict[str, list[str]] = {}
    """By ISO code, the everyday singular and plural, then those of its hundredth part. Others have CLDR's names."""
    scales: dict[str, Noun] = {}
    """Thousands, millions and so on, by how they are shortened in a price."""
    fractions: dict[int, Noun] = {}
    """By denominator, those that are not its ordinal."""
    decimals_in_pairs: bool = False
    """Whether two decimals are one number, and not two digits."""
    rules: list[tuple[str, str]] = []
    """Ordinals, days, times and Roman numerals. They come before the rules that all languages share."""
    number_rules: list[tuple[str, str]] = []
    """These see the numbers that are no price or measure, such as years."""
    last_rules: list[tuple[str, str]] = []
    """These see the words that all other rules have written."""


def expand(pattern: str, patterns: dict[str, str]) -> str:
    """The pattern, with each `@NAME` replaced by the one of that name."""
    return regex.sub(r"@([A-Z_]+)", lambda name: f"(?:{expand(patterns[name[1]], patterns)})", pattern)


TABLES = {
    file.stem: msgspec.toml.decode(file.read_bytes(), type=Table)
    for file in sorted(Path(__file__).with_name("tables").glob("*.toml"))
}
