"""Plain numbers, ordinals, codes and Roman numerals."""

from collections.abc import Callable
from typing import TypeAlias

import regex
from num2words import num2words

Match: TypeAlias = regex.Match[str]
Rule = tuple[str, str | Callable[[Match], str]]

# These guards keep the rules out of versions, fractions, dates and names such as "mp3".
START = r"(?<![\w.]|[0-9][-,:/])"
END = r"(?!\w|[-.,:/][0-9])"
NUMBER = r"(?:(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+)"
COUNTED = (
    r" (?:(?!(?:was|has|his|its|this|does|thus|plus|versus|always|perhaps|across|unless|expires)\b)[a-z]{2,}s"
    r"|people|men|women|children|feet|percent|thousand|million|billion)\b"
)
"""What follows a number that is an amount, and so neither a year nor a code."""
DOT = r"(?:\.(?![\p{Pe}\p{Pf}\"']*$))?"
"""An abbreviation's dot, unless it also ends the sentence."""

# Longer runs of digits are identifiers rather than amounts.
_MAX_DIGITS = 15
_CODE_CUE = r"\b(?i:code|pin|otp|passcode|password|extension|ext\.|ending in|ends in|zip)(?: number)?(?: is)?:? "
# Every part is optional, so the last guard keeps it from matching nothing at the start of a word such as "Lennon".
_ROMAN = r"(?:XL|L?X{0,3})(?:IX|IV|V?I{0,3})(?<=[IVXL])"
_ROMAN_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50}
_NUMBERED = "Act|Article|Book|Chapter|Class|Episode|Level|Part|Phase|Scene|Section|Stage|Title|Type|Volume|War|Bowl"
_RULERS = (
    "Alexander|Alfonso|Benedict|Catherine|Charles|Clement|Edward|Elizabeth|Ferdinand|Francis|Frederick|George|Gregory"
    "|Henry|Ivan|James|John|Leo|Louis|Mary|Napoleon|Nicholas|Paul|Peter|Philip|Pius|Ramesses|Richard|Wilhelm|William"
)


def words(number: int, form: str = "cardinal") -> str:
    return str(num2words(number, to=form)).replace(",", "").replace(" and ", " ").replace("oh-", "oh ")


def digits(text: str) -> str:
    return " ".join(words(int(digit)) for digit in text if digit.isdigit())


def number(text: str) -> str:
    whole, _, fraction = text.replace(",", "").partition(".")
    one_by_one = not whole or whole.startswith("0") or len(whole) > _MAX_DIGITS
    said = digits(whole) if one_by_one else words(int(whole))
    return f"{said} point {digits(fraction)}".lstrip() if fraction else said


def ordinal(match: Match) -> str:
    return words(int(match[1].replace(",", "")), "ordinal")


def _code(match: Match) -> str:
    """In the groups that it is written in, or else in threes, of which the last may be four."""
    groups = regex.findall(r"[0-9]+", match[0])
    groups = [part for group in groups for part in regex.findall(r"^1(?=.{10}$)|.{4,5}$|.{1,3}", group)]
    return "plus " * match[0].startswith("+") + ", ".join(map(digits, groups))


def _roman(numeral: str) -> int:
    values = [_ROMAN_VALUES[letter] for letter in numeral]
    return sum(-value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True))


def _regnal(match: Match) -> str:
    return f"the {words(_roman(match[0]), 'ordinal')}"


ROMAN_NUMERALS: list[Rule] = [
    (rf"(?<=\b(?:{_NUMBERED}) ){_ROMAN}\b(?!['’](?!s))", lambda m: words(_roman(m[0]))),
    (rf"(?<=\b(?i:{_NUMBERED}) )(?=\w\w){_ROMAN}\b", lambda m: words(_roman(m[0]))),
    (rf"(?<=\b(?:King|Queen|Pope|Emperor|Tsar)(?: \p{{Lu}}\w+){{1,2}} ){_ROMAN}\b(?!['’](?!s))", _regnal),
    # "I" alone is a numeral only where the sentence cannot go on with a verb.
    (rf"(?<=\b(?:{_RULERS}) )(?:(?!I\b){_ROMAN}\b|I(?=[,.;:!?)]|['’]s))", _regnal),
    (rf"(?<=\b(?:{_RULERS})(?: \p{{Lu}}\.?)? \p{{Lu}}\p{{Ll}}+ )(?:III?|IV)\b", _regnal),
    (r"(?<=\p{Lu}\p{Ll}+ )(?:X{0,2}V?III?|X{0,2}IX|XX?I?V|XX?VI)\b", lambda m: words(_roman(m[0]))),
]

CODES: list[Rule] = [
    (
        rf"{START}\+[0-9]{{1,3}}(?:[ .-]?\(?[0-9]{{1,4}}\)?){{2,5}}(?<=[0-9]{{2}})(?<=(?:[0-9]\D{{0,2}}){{8}}){END}",
        _code,
    ),
    (rf"{START}(?:1[ -])?\([0-9]{{3,4}}\) ?[0-9]{{3,4}}[ .-]?[0-9]{{4}}{END}", _code),
    (rf"{START}(?:1[ .-])?[0-9]{{3}}([ .-])[0-9]{{3}}\1[0-9]{{4}}{END}", _code),
    (rf"{START}[0-9]{{3}}-(?:[0-9]{{2}}-|(?![0-9]{{2}}00))[0-9]{{4}}{END}", _code),
    (rf"{START}[0-9]{{4}}(?:[ -][0-9]{{4}}){{3}}{END}(?<!(?:(?:1[1-9]|20)[0-9]{{2}}.?){{4}})", _code),
    (rf"(?<={_CODE_CUE})[0-9]{{3,{_MAX_DIGITS}}}(?:[ -][0-9]{{3,4}})*{END}", _code),
]

PLAIN_NUMBERS: list[Rule] = [
    # People write a long amount with commas, unless it is round.
    (rf"{START}[0-9]{{5,{_MAX_DIGITS}}}(?<!000){END}(?!{COUNTED})", _code),
    (rf"{START}([0-9]{{1,3}}(?:,[0-9]{{3}}){{1,3}}|[0-9]{{1,12}})(?:st|nd|rd|th)\b", ordinal),
    (rf"{START}{NUMBER}{END}", lambda m: number(m[0])),
]
