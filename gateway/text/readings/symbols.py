"""Abbreviations, mail addresses, capitals and the signs of arithmetic and telephones."""

import regex

from gateway.text.readings.language import Language
from gateway.text.readings.table import Match, Rule

_SAME_SIGN = {"==": "=", "<=": "≤", ">=": "≥", "!=": "≠", "~": "≈", "->": "→"}
_IN_ADDRESS = regex.compile(r"[_@+.-](?=.*\w)")
_CAPITALS = regex.compile(r"\b\p{Lu}[\p{Lu}'’]*\b(?:[ ,]+\p{Lu}[\p{Lu}'’]*\b)*")


def abbreviation_pattern(abbreviation: str) -> str:
    """A pattern for an abbreviation.

    The space after an inner dot is optional, and the first letter may be a capital. The last dot is left out.
    """
    first, rest = abbreviation[0], regex.escape(abbreviation.removesuffix(".")[1:], literal_spaces=True)
    return (f"[{first}{first.upper()}]" if first.islower() else first) + rest.replace(r"\. ", r"\. ?")


def abbreviation_rules(language: Language) -> list[Rule]:
    """The rules that write out a language's abbreviations."""

    def rule(table: dict[str, str], dot: str) -> Rule:
        """One rule for all of a table's abbreviations. `dot` is the pattern for their last dot."""
        names = sorted(table, key=len, reverse=True)
        branches = "|".join(f"({abbreviation_pattern(name)})" + dot * name.endswith(".") for name in names)
        return (
            rf"(?<![\w/.'’-])(?:{branches})(?:(?<=[.º°])|(?![\w/-]|\.\w))",
            lambda match: table[names[match.lastindex - 1]] + " " * match.string[match.end() :][:1].isalnum(),
        )

    table = language.table
    return [rule(table.trailing, r"(?=\.)@DOT"), rule(table.leading, r"\.(?!@LAST)")]


def symbol_rules(language: Language) -> list[Rule]:
    """The rules that write out the signs of arithmetic and comparison."""

    def named(match: Match) -> str:
        sign = match[0].strip()
        return f" {language.words[_SAME_SIGN.get(sign, sign)]} "

    return [
        (r"(?<=[0-9])(?: [*x] |\*)(?=[0-9])", f" {language.words['×']} "),
        (r"(?<!\S)(?:[<>=!]=|->|[<>=+&^])(?!\S)|[≤≥≠≈±×÷→]", named),
        (r"(?:(?<![^\s(])~ ?|(?<![-=<>])[<>]=?)(?=-?@SIGN?[0-9])", named),
        (r"(?<=[0-9])~(?=[0-9])", f" {language.words['to']} "),
        (r"(?<=[0-9])[+=^](?=[0-9])|(?<=[0-9])\+(?!\w)", named),
        (r"(?<!\S)#(?=[0-9]+\b(?![*#]))", f"{language.words['№']} "),
    ]


def leftover_rules(language: Language) -> list[Rule]:
    """The rules for the signs that no number has taken, and for the dots of initials."""

    def key(match: Match) -> str:
        """The word for a telephone key or an underscore, with spaces to part it from its neighbours."""
        before, after = match.string[: match.start()][-1:], match.string[match.end() :][:1]
        return " " * before.isalnum() + language.words[match[0]] + " " * (after.isalnum() or after in ("*", "#"))

    return [
        (r"\*|(?<!\p{Lu})#(?!\p{L})|(?<!\p{L})_(?!\p{L})", key),
        # Front ends take the dots of "U.S. Army" and "J. K. Rowling" for sentence ends.
        (r"(?<![\w.])(\p{Lu}(?:\.\p{Lu})+)\b(?:\.(?!@LAST))?", lambda match: match[1].replace(".", "-")),
        (r"(?<!\S)(?!A)(\p{Lu})\.(?= \p{Lu})", "{1}"),
        (r"/(?<!/\S*/)(?<=\p{L}/)(?=\p{L}+(?![\w/]|\.\w))|~", " "),
    ]


def address(language: Language, text: str) -> str:
    """Writes out the marks of a mail or web address, some of which voices would skip."""
    if "/" in text or "@" not in text:
        return text.replace("_", f" {language.words['_']} ")
    return _IN_ADDRESS.sub(lambda mark: f" {language.words[mark[0]]} ", text)


def lower_shouted_words(text: str, before: str, also_initials: regex.Pattern[str]) -> str:
    """Lowers words such as "US" where the text is shouted, since a voice would spell them out."""

    def lowered(run: Match) -> str:
        is_all = text.isupper() and (before.isupper() or " " in text)
        is_shouted = is_all or (len(run[0].split()) > 2 and "," not in run[0])
        return also_initials.sub(lambda word: word[0].lower(), run[0]) if is_shouted else run[0]

    return _CAPITALS.sub(lowered, text)
