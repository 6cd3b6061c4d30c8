"""One language's table, joined with CLDR's data and rules for numbers."""

from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal

import regex
from babel import Locale, localedata
from babel.numbers import get_decimal_symbol
from unicode_rbnf import RbnfEngine
from unicode_rbnf.engine import RbnfError

from gateway.text.readings.table import NEVER, TABLES, Match, Table, expand

# Longer runs of digits are identifiers rather than amounts.
MAX_DIGITS = 15

_PATTERNS = {
    # These two keep the rules out of versions, fractions, dates and names such as "mp3".
    "START": r"(?<![\w.]|[0-9][-,:/])",
    "END": r"(?!\w|[-.,:/][0-9])",
    "LAST": r"[\p{Pe}\p{Pf}\"']*$",
    # An abbreviation's dot, unless it also ends the sentence.
    "DOT": r"(?:\.(?!@LAST| \p{Lu}))?",
    "DAY": r"0?[1-9]|[12][0-9]|3[01]",
    "YEAR": r"(?:1[1-9]|20)[0-9]{2}",
    "HOUR": r"[01]?[0-9]|2[0-4]",
    "MINUTE": r"[0-5][0-9]",
    # Every part is optional, so the guards keep it from matching nothing at the start of a word such as "Lennon".
    "ROMAN": r"\b(?=[IVXL])(?:XL|L?X{0,3})(?:IX|IV|V?I{0,3})(?<=[IVXL])",
    "NAME": r"\p{Lu}\p{Ll}+",
    # A table fills in those below. COUNTED follows a number that is an amount, and so neither a year nor a code.
    "COUNTED": NEVER,
    # Among the words that COUNTED finds, a number agrees with one that is its noun, and so plural unless after 1.
    "GENDERED": NEVER,
    "PLURAL": NEVER,
    "FEMININE": NEVER,
    # Words after which a number is a name, as in "page 1", and agrees with nothing.
    "LABEL": NEVER,
    # What comes before a code that is read digit by digit, and before a date that has no year.
    "CODE_CUE": NEVER,
    "DATE_CUE": NEVER,
    # Words that are spelt out in capitals, unless the text around them is in capitals too.
    "ALSO_INITIALS": NEVER,
}
_ROMAN_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50}
_GROUPED = regex.compile(r"[1-9][0-9]{0,2}([.,])(?:[0-9]{2,3}\1)*[0-9]{3}")
_FIELD = regex.compile(r"\{(\w+)(?::([a-z-]+))?\}")
_LOCALES = frozenset(localedata.locale_identifiers())
_SPELLED = frozenset(RbnfEngine.get_supported_languages())


def has_numbers(code: str) -> bool:
    """Whether CLDR can write out numbers in that language."""
    return code in _SPELLED and code in _LOCALES


def has_region(code: str, region: str | None) -> bool:
    return f"{code}_{region}" in _LOCALES


def any_of(words: Iterable[str]) -> str:
    """A pattern for these words, the longest first."""
    return "|".join(regex.escape(word, literal_spaces=True) for word in sorted(words, key=len, reverse=True)) or NEVER


class Language:
    """One language's words and patterns, and its ways to write a number out."""

    def __init__(self, code: str, region: str | None) -> None:
        regional = f"{code}_{region}"
        self.table = TABLES.get(code, Table())
        self.locale = Locale.parse(regional if region else code)
        self._engine = RbnfEngine.for_language(regional if regional in _SPELLED else code)
        self._decimal_mark = "," if get_decimal_symbol(self.locale) == "," else "."
        self.words = self._cldr_words() | self.table.words | self.table.regional_words.get(region or "", {})
        months = self.locale.months["format"]["wide"].values()
        self.patterns = _PATTERNS | {"NUMBER": self._number_pattern(), "MONTH": any_of(months)} | self.table.patterns
        self._singular, self._plural = self.compile("@GENDERED"), self.compile(r"(?=@GENDERED) @PLURAL\b")
        self._feminine = self.compile(r" (?i:@FEMININE)\b")

    def compile(self, pattern: str) -> regex.Pattern[str]:
        """Compiles a pattern, with each `@NAME` replaced by this language's."""
        return regex.compile(expand(pattern, self.patterns), cache_pattern=False)

    def fill(self, template: str, match: Match) -> str:
        """A rule's reading, with its fields filled from `match`."""

        def field(name: Match) -> str:
            """One field's group, in words if the field names a rule set."""
            text = match[int(name[1]) if name[1].isdigit() else name[1]] or ""
            if not (text and name[2]):
                return text
            return self.in_words(_roman(text) if text[0] in _ROMAN_VALUES else int(regex.sub(r"\D", "", text)), name[2])

        return _FIELD.sub(field, template)

    def in_words(self, number: int, rule_set: str = "numbering") -> str:
        """A whole number in words, by one of CLDR's rule sets."""
        return str(self._engine.format_number(number, ruleset_names=[f"spellout-{rule_set}"]).text)

    def ordinal(self, number: int) -> str:
        plain = "spellout-ordinal" in self._engine.rulesets
        return self.in_words(number, "ordinal" if plain else "ordinal-masculine")

    def digits(self, text: str) -> str:
        """The digits of `text` in words, one by one."""
        return " ".join(self.in_words(int(digit)) for digit in regex.findall("[0-9]", text))

    def parts(self, number: str) -> tuple[str, str]:
        """The digits before and after the decimal mark. One mark before three digits is read by the local custom."""
        grouped = _GROUPED.fullmatch(number)
        if grouped and (grouped[1] != self._decimal_mark or number.count(grouped[1]) > 1):
            return number.replace(grouped[1], ""), ""
        whole, *fraction = regex.split(r"[.,](?=[0-9]+$)", number)
        return regex.sub(r"\D", "", whole), "".join(fraction)

    def value(self, number: str) -> Decimal:
        """The value of a number as this language writes it."""
        whole, fraction = self.parts(number)
        return Decimal(f"{whole[-MAX_DIGITS:] or 0}.{fraction[:MAX_DIGITS]}")

    def is_singular(self, number: str) -> bool:
        return bool(self.locale.plural_form(self.value(number)) == "one")

    def number(self, number: str, after: str = "") -> str:
        """A written number in words, in the form that agrees with the text `after` it."""
        whole, fraction = self.parts(number)
        if fraction and "point" not in self.words:
            return number
        if not whole or whole.startswith("0") or len(whole) > MAX_DIGITS:
            said = self.digits(whole)
        elif not fraction and (self._singular if whole == "1" else self._plural).match(after):
            said = self.in_words(int(whole), f"cardinal-{'feminine' if self._feminine.match(after) else 'masculine'}")
            said += f" {self.words['of']}" if "of" in self.words and whole.endswith("000000") else ""
        else:
            said = self.in_words(int(whole))
        if not fraction:
            return said
        is_pair = self.table.decimals_in_pairs and len(fraction) == 2 and fraction[0] != "0"
        return (
            f"{said} {self.words['point']} {self.in_words(int(fraction)) if is_pair else self.digits(fraction)}".strip()
        )

    def counted(self, number: str, noun: str) -> str:
        """A written number in words, followed by the noun that it agrees with."""
        return f"{self.number(number, f' {noun}')} {noun}"

    def _number_pattern(self) -> str:
        """A pattern for a number as this language writes it.

        Groups and decimals may be marked as another country does it, if that leaves no doubt.
        """
        spaces = r"[ '’]" if self._decimal_mark == "," else "['’]"
        commas, dots = r"(?:,[0-9]{2,3})*,[0-9]{3}(?:\.[0-9]+)?", r"(?:\.[0-9]{3})+(?:,[0-9]+)?"
        decimals = rf"(?:[.{self._decimal_mark}][0-9]+)?"
        grouped = rf"[1-9][0-9]{{0,2}}(?:{commas}|{dots}|(?:{spaces}[0-9]{{3}})+{decimals})(?![0-9])"
        return rf"{grouped}|[0-9]+{decimals}|\.[0-9]+"

    def _cldr_words(self) -> dict[str, str]:
        """The words for "minus" and "point", taken from how CLDR says -7 and 7.7."""
        words = {}
        for name, number in ("minus", -7), ("point", 7.7):
            with suppress(RbnfError):
                said = self._engine.format_number(number, ruleset_names=["spellout-numbering"]).text
                words[name] = said.replace(self.in_words(7), "").strip()
        return words


def _roman(numeral: str) -> int:
    """The value of a Roman numeral."""
    values = [_ROMAN_VALUES[letter] for letter in numeral]
    return sum(-value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True))
