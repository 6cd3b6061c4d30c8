"""Prices, measures, fractions, ranges and the signs of arithmetic."""

from unicodedata import normalize

from gateway.text.readings.numbers import DOT, END, NUMBER, START, Match, Rule, number, words

_CURRENCIES = {
    "$": (("dollar", "dollars"), ("cent", "cents")),
    "£": (("pound", "pounds"), ("penny", "pence")),
    "€": (("euro", "euros"), ("cent", "cents")),
    "₹": (("rupee", "rupees"), ("paisa", "paise")),
    "¥": (("yen", "yen"), None),
    "₩": (("won", "won"), None),
}
_SIGN = f"[{''.join(_CURRENCIES)}]"
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion", "t": "trillion"}
_SCALE = r"(?i: (?P<scale>thousand|[mb]illion|trillion)|(?P<scale>bn|[kmbt]))"
# A star marks where the plural's "s" goes.
_UNITS = {
    "mm": "millimetre*",
    "cm": "centimetre*",
    "m": "metre*",
    "km": "kilometre*",
    "ft": "foot",
    "yd": "yard*",
    "mi": "mile*",
    "sq ft": "square foot",
    "m²": "square metre*",
    "mg": "milligram*",
    "g": "gram*",
    "kg": "kilogram*",
    "lb": "pound*",
    "lbs": "pound*",
    "oz": "ounce*",
    "ml": "millilitre*",
    "mL": "millilitre*",
    "L": "litre*",
    "gal": "gallon*",
    "fl oz": "fluid ounce*",
    "tsp": "teaspoon*",
    "tbsp": "tablespoon*",
    "kcal": "kilocalorie*",
    "dB": "decibel*",
    "ms": "millisecond*",
    "sec": "second*",
    "min": "minute*",
    "mins": "minute*",
    "hr": "hour*",
    "hrs": "hour*",
    "km/h": "kilometre* an hour",
    "kph": "kilometre* an hour",
    "mph": "mile* an hour",
    "m/s": "metre* a second",
    "kB": "kilobyte*",
    "KB": "kilobyte*",
    "MB": "megabyte*",
    "GB": "gigabyte*",
    "TB": "terabyte*",
    "Mbps": "megabit* a second",
    "Gbps": "gigabit* a second",
    "kW": "kilowatt*",
    "kWh": "kilowatt hour*",
    "Hz": "hertz",
    "kHz": "kilohertz",
    "MHz": "megahertz",
    "GHz": "gigahertz",
    "°C": "degree* Celsius",
    "°F": "degree* Fahrenheit",
    "°": "degree*",
}
# Without a space, "5m" may be millions or minutes, and "5g" a network.
_UNIT = rf"(?: ?(?![mg](?![\w/²]))| )(?P<unit>{'|'.join(sorted(_UNITS, key=len, reverse=True))})(?![\w'’]){DOT}"
_PERIODS = {"s": "second", "sec": "second", "min": "minute", "h": "hour", "hr": "hour", "wk": "week", "mo": "month"}
_PERIODS |= {"yr": "year"} | {name: name for name in "second minute hour day night week month year".split()}  # noqa: SIM905
_SYMBOLS = {"<": "less than", ">": "greater than", "=": "equals", "==": "equals", "+": "plus", "&": "and"}
_SYMBOLS |= {"<=": "less than or equal to", "≤": "less than or equal to", "!=": "is not", "≠": "is not"}
_SYMBOLS |= {">=": "greater than or equal to", "≥": "greater than or equal to", "≈": "about", "~": "about"}
_SYMBOLS |= {"±": "plus or minus", "×": "times", "÷": "divided by", "→": "to", "->": "to"}
_PORTIONS = "cup|teaspoon|tablespoon|pound|ounce|inch|mile|hour|acre|pint|gallon|litre|liter|stick|lemon|onion"


def _with_article(noun: str) -> str:
    return f"{'an' if noun.startswith(('hour', *'aeiou')) else 'a'} {noun}"


def _unit(symbol: str, *, plural: bool) -> str:
    name = _UNITS[symbol]
    return name.replace("*", "s").replace("foot", "feet") if plural else name.replace("*", "")


def _sum(amount: str) -> str:
    """A price such as 1,200 is counted in hundreds."""
    plain = amount.replace(",", "")
    in_hundreds = len(plain) == 4 and plain.isdigit() and plain.endswith("00") and "0" not in plain[:2]
    return f"{words(int(plain[:2]))} hundred" if in_hundreds else number(amount)


def _counted(amount: str, names: tuple[str, str]) -> str:
    return f"{_sum(amount)} {names[amount != '1']}"


def _scaled(amount: str, scale: str | None) -> str:
    return f"{number(amount)} {_SCALES.get(scale.lower(), scale)}" if scale else _sum(amount)


def _price(match: Match) -> str:
    major, minor = _CURRENCIES[match["sign"]]
    space = " " if match.string[: match.start()][-1:].isalnum() else ""
    if match["scale"]:
        return f"{space}{_scaled(match['amount'], match['scale'])} {major[1]}"
    whole, _, fraction = match["amount"].partition(".")
    if len(fraction) > 2 or not minor:
        return space + _counted(match["amount"], major)
    cents = int(fraction.ljust(2, "0"))
    parts = [_counted(whole or "0", major)] if whole.strip("0") or not cents else []
    if cents:
        parts.append(_counted(str(cents), minor))
    return space + " and ".join(parts)


def _price_range(match: Match) -> str:
    """The currency is said once, after the second amount, unless the first has cents."""
    low, sign = match["low"], match["sign"]
    return f"{sign + low if '.' in low and not match['high_scale'] else _scaled(low, match['scale'])} to {sign}"


def _range(match: Match) -> str:
    low, high = (float(match[end].replace(",", "")) for end in ("low", "high"))
    # A falling pair with a hyphen may be a score, a subtraction or a code.
    return f"{match['left']} to {match['high']}" if low < high or match["dash"] == "–" else match[0]


def _fraction(match: Match) -> str:
    whole, above, below = match["whole"], int(match["above"]), int(match["below"])
    if below in (5, 10, 100) and not whole and not match["after"]:
        return f"{words(above)} out of {words(below)}"
    if not 0 < above < below <= 16:
        return match[0] if whole or match["after"] else f"{words(above)} {words(below)}"
    part = {2: "half", 4: "quarter"}.get(below) or words(below, "ordinal")
    said = _with_article(part) if above == 1 else f"{words(above)} {part}s"
    noun = _unit(match["unit"], plural=bool(whole)) if match["unit"] else match["portion"]
    if whole:
        return f"{number(whole)} and {said} {noun or ''}".rstrip()
    if not noun:
        return said
    return f"{'half' if below == 2 else f'{said} of'} {_with_article(noun)}"


AMOUNTS: list[Rule] = [
    (r"(?P<whole>(?<=[0-9]))?[¼-¾⅐-⅞]", lambda m: " " * (m["whole"] is not None) + normalize("NFKC", m[0])),
    (r"(?<=[0-9])⁄(?=[0-9])", "/"),
    (
        rf"{START}(?:(?P<whole>[0-9]{{1,3}}) )?(?P<above>[0-9]{{1,3}})/(?P<below>[0-9]{{1,3}}){END}"
        rf"(?P<after>{_UNIT}| (?P<portion>{_PORTIONS})\b|)",
        _fraction,
    ),
    (
        rf"(?P<sign>{_SIGN})(?P<low>{NUMBER}){_SCALE}?(?:[-–]| to (?={_SIGN})){_SIGN}?"
        rf"(?={NUMBER}(?P<high_scale> [mb]illion|[kKmMbB]\b)?)",
        _price_range,
    ),
    (rf"{START}(?<!-)(?P<left>(?P<low>{NUMBER})%?)(?P<dash>[-–])(?P<high>{NUMBER})(?={END}|{_UNIT})", _range),
    (rf"(?<![^\s(\[])[-−](?={_SIGN}?\.?[0-9])", "minus "),
    (r"(?<=[0-9]) [*x] (?=[0-9])", " times "),
    (
        rf"(?<=(?:{_SIGN}{NUMBER}[kKmM]?|[0-9] ?(?!k?m/)\p{{L}}+|[0-9]{_SIGN}) ?)/ ?({'|'.join(_PERIODS)})\b{DOT}"
        r"(?<!\bkm/h\.?|\bm/s\.?)",
        lambda m: f" {_with_article(_PERIODS[m[1]])}",
    ),
    (rf"(?<={_SIGN}{NUMBER})/(?=\p{{L}})", " per "),
    (rf"(?P<sign>{_SIGN}) ?(?P<amount>{NUMBER}){_SCALE}?{END}", _price),
    (rf"{START}(?P<amount>{NUMBER})(?: (?P<scale>[mb]illion))? ?(?P<sign>[£€])(?!\w)", _price),
    (rf"{START}({NUMBER}) ?%", lambda m: f"{number(m[1])} percent"),
    (rf"{START}({NUMBER}){_UNIT}", lambda m: f"{number(m[1])} {_unit(m['unit'], plural=m[1] != '1')}"),
    (rf"{START}([0-9])['’′] ?([0-9]{{1,2}})[\"”″]", lambda m: f"{number(m[1])} foot {number(m[2])}"),
]

SYMBOLS: list[Rule] = [
    (r"(?<!\S)(?:[<>=!]=|->|[<>=+&])(?!\S)|[≤≥≠≈±×÷→]", lambda m: f" {_SYMBOLS[m[0]]} "),
    (rf"(?:(?<![^\s(])~ ?|(?<![-=<>])[<>]=?)(?=-?{_SIGN}?[0-9])", lambda m: f" {_SYMBOLS[m[0].strip()]} "),
    (r"(?<=[0-9])~(?=[0-9])", " to "),
    (r"(?<=[0-9])[+=](?=[0-9])|(?<=[0-9])\+(?!\w)", lambda m: f" {_SYMBOLS[m[0]]} "),
]

LEFTOVER_SYMBOLS: list[Rule] = [
    (r"(?<!/\S*)(?<=\p{L})/(?=\p{L}+(?![\w/]|\.\w))|~", " "),
    (r" +(?=[ ,.;:!?]|$)|^ +", ""),
]
