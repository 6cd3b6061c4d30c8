"""Write out English numbers and abbreviations as a person would read them. Unclear forms are left as they are."""

from collections.abc import Callable
from typing import TypeAlias

import regex
from num2words import num2words

TITLES = {
    "Capt": "Captain",
    "Col": "Colonel",
    "Dr": "Doctor",
    "Gen": "General",
    "Gov": "Governor",
    "Lt": "Lieutenant",
    "Mr": "Mister",
    "Mrs": "Missus",
    "Ms": "Miz",
    "Mt": "Mount",
    "Prof": "Professor",
    "Rev": "Reverend",
    "Sen": "Senator",
    "Sgt": "Sergeant",
}
_MONTH_NAMES = "January|February|March|April|May|June|July|August|September|October|November|December"
_MONTHS = {name[:3]: name for name in _MONTH_NAMES.split("|")}
MONTH = rf"(?:{_MONTH_NAMES}|Sept|{'|'.join(_MONTHS)})"

_LEADING = {"e.g": "for example", "i.e": "that is", "vs": "versus", "approx": "approximately"}
_TRAILING = {"etc": "et cetera", "Jr": "Junior", "Sr": "Senior", "Inc": "Incorporated", "Ltd": "Limited"}
_STREETS = {"St": "Street", "Dr": "Drive", "Ave": "Avenue", "Rd": "Road", "Blvd": "Boulevard"}
_STREET = "|".join(_STREETS)
_CURRENCIES = {
    "$": (("dollar", "dollars"), ("cent", "cents")),
    "£": (("pound", "pounds"), ("penny", "pence")),
    "€": (("euro", "euros"), ("cent", "cents")),
}
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion", "t": "trillion"}
# Longer runs of digits are identifiers rather than amounts.
_MAX_DIGITS = 15

# These guards keep the rules out of versions, fractions, dates and names such as "mp3".
_START = r"(?<![\w.]|[0-9][-,:/])"
_END = r"(?!\w|[-.,:/][0-9])"
_NUMBER = r"(?:(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+)"
_YEAR = r"(?:1[1-9]|20)[0-9]{2}"
_YEAR_CUE = rf"\b(?:(?i:in|since|until|during|year|circa|the)|{MONTH}(?: [\w-]+,)?) "
_COUNTED = (
    r" (?:(?!(?:was|has|his|its|this|does|thus|plus|versus|always|perhaps|across|unless)\b)[a-z]{2,}s"
    r"|people|men|women|children|feet|percent|thousand|million|billion|k?m|k?g|[cm]m|ms|[KMGT]B)\b"
)
# An abbreviation's dot stays when it also ends the sentence.
_DOT = r"(?:\.(?![\p{Pe}\p{Pf}\"']*$))?"
_ADDRESS = regex.compile(r"(\b(?:https?://|www\.)\S+|(?<!\S)\S+@\S+\.\S+)")

_Match: TypeAlias = regex.Match[str]


def _words(number: int, form: str = "cardinal") -> str:
    return str(num2words(number, to=form)).replace(",", "").replace(" and ", " ").replace("oh-", "oh ")


def _digits(digits: str) -> str:
    return " ".join(_words(int(digit)) for digit in digits if digit.isdigit())


def _number(text: str) -> str:
    whole, _, fraction = text.replace(",", "").partition(".")
    one_by_one = not whole or whole.startswith("0") or len(whole) > _MAX_DIGITS
    said = _digits(whole) if one_by_one else _words(int(whole))
    return f"{said} point {_digits(fraction)}".lstrip() if fraction else said


def _counted(amount: str, names: tuple[str, str]) -> str:
    return f"{_number(amount)} {names[amount != '1']}"


def _price(match: _Match) -> str:
    major, minor = _CURRENCIES[match["sign"]]
    if scale := match["scale"]:
        return f"{_number(match['amount'])} {_SCALES.get(scale.lower(), scale)} {major[1]}"
    whole, _, fraction = match["amount"].partition(".")
    if len(fraction) > 2:
        return _counted(match["amount"], major)
    cents = int(fraction.ljust(2, "0"))
    parts = [_counted(whole or "0", major)] if whole.strip("0") or not cents else []
    if cents:
        parts.append(_counted(str(cents), minor))
    return " and ".join(parts)


def _time(match: _Match) -> str:
    hour, minute = int(match["hour"]), int(match["minute"] or 0)
    parts = [_words(hour)]
    if minute:
        parts.append(f"oh {_words(minute)}" if minute < 10 else _words(minute))
    if match["half"]:
        parts.append(f"{match['half'].upper()}M")
    elif not minute:
        parts.append("o'clock" if 1 <= hour <= 12 else "hundred")
    return " ".join(parts)


def _range(match: _Match) -> str:
    low, high = (float(match[end].replace(",", "")) for end in ("low", "high"))
    # A falling pair with a hyphen may be a score, a subtraction or a code.
    return f"{match['left']} to {match['right']}" if low < high or match["dash"] == "–" else match[0]


def _decade(match: _Match) -> str:
    said = _words(int(match[1]), "year" if len(match[1]) == 4 else "cardinal")
    return f"{said[:-1]}ies" if said.endswith("y") else f"{said}s"


def _ordinal(match: _Match) -> str:
    return _words(int(match[1].replace(",", "")), "ordinal")


# Order matters: each rule takes the digits it understands before a more general one sees them.
_READINGS: list[tuple[str, str | Callable[[_Match], str]]] = [
    (r"(?<!(?:\w \p{Lu}\w+|[0-9](?:st|nd|rd|th)) )\bSt\.(?= \p{Lu})", "Saint"),
    (rf"(?<=(?:\p{{Lu}}\w+|[0-9](?:st|nd|rd|th)) )(?!Dr\.? \p{{Lu}})({_STREET})\b{_DOT}", lambda m: _STREETS[m[1]]),
    (rf"\b({'|'.join(TITLES)})(?:\.(?= \w)|(?<=Dr|Mrs?)(?= \p{{Lu}}))", lambda m: TITLES[m[1]]),
    (r"\b([eE]\.g|[iI]\.e|[vV]s|[aA]pprox)\b\.?", lambda m: _LEADING[m[1].lower()]),
    (rf"(?<!/)\b({'|'.join(_TRAILING)})\b{_DOT}", lambda m: _TRAILING[m[1]]),
    (r"\bNo\. ?(?=[0-9])|(?<!\S)#(?=[0-9]+\b)", "number "),
    (
        rf"{_START}({_YEAR})-(0[1-9]|1[0-2])-([0-3][0-9]){_END}",
        lambda m: f"{list(_MONTHS.values())[int(m[2]) - 1]} {_words(int(m[3]), 'ordinal')}, {m[1]}",
    ),
    (rf"\b({MONTH})\.(?= [0-9])", lambda m: _MONTHS[m[1][:3]]),
    (rf"(?<=\b{MONTH} )([12]?[0-9]|3[01]){_END}(?![%–]|{_COUNTED})", _ordinal),
    (
        rf"{_START}(?:[0-9]{{3}}-){{1,2}}(?![0-9]{{2}}00)[0-9]{{4}}{_END}",
        lambda m: ", ".join(_digits(group) for group in m[0].split("-")),
    ),
    (r"(?<=[0-9](?::[0-9]{2}| ?[ap]m))[-–](?=[0-9])|(?<=\b[0-9]{1,2})[-–](?=[0-9:]+ ?[ap]\.?m\b)", " to "),
    (
        rf"{_START}(?<!-)(?P<left>(?P<low>{_NUMBER})%?)(?P<dash>[-–])(?P<right>[$£€]?(?P<high>{_NUMBER})){_END}",
        _range,
    ),
    (r"(?<![^\s(\[])[-−](?=[$£€]?\.?[0-9])", "minus "),
    (r"(?<=[0-9]) \* (?=[0-9])", " times "),
    (
        rf"(?P<sign>[$£€]) ?(?P<amount>{_NUMBER})(?i: (?P<scale>thousand|[mb]illion|trillion)|(?P<scale>bn|[kmbt]))?"
        + _END,
        lambda m: (" " if m.string[: m.start()][-1:].isalnum() else "") + _price(m),
    ),
    (rf"{_START}(?P<amount>{_NUMBER})(?: (?P<scale>[mb]illion))? ?(?P<sign>[£€])(?!\w)", _price),
    (
        rf"{_START}(?P<hour>[01]?[0-9]|2[0-3])(?:[:.](?P<minute>[0-5][0-9]))? ?(?i:(?P<half>[ap])\.?m)\b{_DOT}",
        _time,
    ),
    (rf"{_START}(?P<hour>[01]?[0-9]|2[0-3]):(?P<minute>[0-5][0-9])(?P<half>){_END}", _time),
    (rf"{_START}({_NUMBER}) ?%", lambda m: f"{_number(m[1])} percent"),
    (rf"{_START}([0-9]{{1,3}}(?:,[0-9]{{3}}){{1,3}}|[0-9]{{1,12}})(?:st|nd|rd|th)\b", _ordinal),
    (rf"{_START}((?:1[1-9]|20)[0-9]0)['’]?s\b", _decade),
    (r"(?:['’]|(?<=\b(?i:the|my|your|his|her|our|their|early|mid|late)[ -]))([2-9]0)['’]?s\b", _decade),
    (
        rf"{_START}(?:(?<={_YEAR_CUE}){_YEAR}|{_YEAR}(?!{_COUNTED})){_END}",
        lambda m: _words(int(m[0]), "year"),
    ),
    (rf"{_START}{_NUMBER}{_END}", lambda m: _number(m[0])),
    # Front ends take the dots of "U.S. Army" and "J. K. Rowling" for sentence ends.
    (rf"(?<![\w.])(\p{{Lu}}(?:\.\p{{Lu}})+)\b{_DOT}", lambda m: m[1].replace(".", "-")),
    (r"(?<!\S)(?!A)(\p{Lu})\.(?= \p{Lu})", r"\1"),
]
_RULES = [(regex.compile(pattern), reading) for pattern, reading in _READINGS]


def write_out(text: str) -> str:
    """Rewrite one line of plain text, leaving web and mail addresses alone."""
    parts = _ADDRESS.split(text)
    for pattern, reading in _RULES:
        parts[::2] = [pattern.sub(reading, part) for part in parts[::2]]
    return "".join(parts)
