"""Dates, weekdays, years and times of day."""

from gateway.text.readings.numbers import COUNTED, DOT, END, START, Match, Rule, ordinal, words

_MONTH_NAMES = "January|February|March|April|May|June|July|August|September|October|November|December"
_MONTHS = {name[:3]: name for name in _MONTH_NAMES.split("|")}
MONTH = rf"(?:{_MONTH_NAMES}|Sept|{'|'.join(_MONTHS)})"
_DAY_NAMES = "Monday|Tuesday|Wednesday|Thursday|Friday|Saturday|Sunday"
_NAMES = _MONTHS | {name[:3]: name for name in _DAY_NAMES.split("|")}
_WEEKDAY = rf"(?:{_DAY_NAMES}|Mon|Tues?|Weds?|Thu(?:rs?)?|Fri|Sat|Sun)"
_DAY = r"(?:0?[1-9]|[12][0-9]|3[01])"
_YEAR = r"(?:1[1-9]|20)[0-9]{2}"
_YEAR_CUE = rf"\b(?:(?i:in|since|until|during|year|circa|the)|{MONTH}(?: [\w-]+)?,?) "
_HOUR = r"(?P<hour>[01]?[0-9]|2[0-3])"


def date_rules(*, day_first: bool) -> list[Rule]:
    def date(day: str, month: str, year: str | None) -> str:
        name = list(_MONTHS.values())[int(month) - 1] if month.isdigit() else _MONTHS[month[:3]]
        nth = words(int(day), "ordinal")
        said = f"the {nth} of {name}" if day_first else f"{name} {nth}"
        if not year:
            return said
        return f"{said}, {words(int(year), 'year') if len(year) == 4 else _two_digits(int(year))}"

    def numeric(match: Match) -> str:
        """In the region's order, unless only the other can be meant."""
        day, month = (match["a"], match["b"]) if day_first else (match["b"], match["a"])
        day, month = (month, day) if int(month) > 12 else (day, month)
        return match[0] if int(month) > 12 else date(day, month, match["year"])

    return [
        (rf"{START}({_YEAR})([-/])(0[1-9]|1[0-2])\2({_DAY}){END}", lambda m: date(m[4], m[3], m[1])),
        (rf"{START}(?P<a>{_DAY})(?P<mark>[-./])(?P<b>{_DAY})(?P=mark)(?P<year>{_YEAR}){END}", numeric),
        (rf"{START}(?P<a>{_DAY})/(?P<b>{_DAY})/(?P<year>[0-9]{{2}}){END}", numeric),
        (rf"(?<=\b(?:[Oo]n|[Dd]ue|{_WEEKDAY},?) )(?P<a>{_DAY})/(?P<b>{_DAY})(?P<year>){END}", numeric),
        (
            rf"(?:\b[Tt]he )?{START}({_DAY})(?:st|nd|rd|th)?(?: of)?[ -]({MONTH})\b(?! {_DAY}\b){DOT}"
            rf"(?:,?[ -]({_YEAR}){END})?",
            lambda m: date(m[1], m[2], m[3]),
        ),
        (
            rf"\b({_WEEKDAY})\.? ?[-–] ?({_WEEKDAY})\b{DOT}|\b({MONTH})\.? ?[-–] ?({MONTH})\b{DOT}",
            lambda m: " to ".join(_NAMES[name[:3]] for name in m.groups() if name),
        ),
        (rf"\b(Tues?|Thurs?|Fri|{_WEEKDAY}(?=\.?,? (?:[0-9]|{MONTH}\b)))\b{DOT}", lambda m: _NAMES[m[1][:3]]),
        (rf"\b({MONTH})\.?(?= [0-9])", lambda m: _MONTHS[m[1][:3]]),
        (rf"(?<=\b{MONTH} )({_DAY}){END}(?![%–]|{COUNTED})", ordinal),
        (r"(?<=[0-9](?::[0-9]{2}| ?[ap]m))[-–](?=[0-9])|(?<=\b[0-9]{1,2})[-–](?=[0-9:]+ ?[ap]\.?m\b)", " to "),
        (rf"{START}{_HOUR}(?:[:.](?P<minute>[0-5][0-9]))? ?(?i:(?P<half>[ap])\.?m)\b{DOT}", _time),
        (rf"{START}{_HOUR}:(?P<minute>[0-5][0-9])(?P<half>){END}", _time),
    ]


def _two_digits(number: int) -> str:
    return f"oh {words(number)}" if number < 10 else words(number)


def _time(match: Match) -> str:
    hour, minute = int(match["hour"]), int(match["minute"] or 0)
    parts = [words(hour)]
    if minute:
        parts.append(_two_digits(minute))
    if match["half"]:
        parts.append(f"{match['half'].upper()}M")
    elif not minute:
        parts.append("o'clock" if 1 <= hour <= 12 else "hundred")
    return " ".join(parts)


def _decade(match: Match) -> str:
    said = words(int(match[1]), "year" if len(match[1]) == 4 else "cardinal")
    return f"{said[:-1]}ies" if said.endswith("y") else f"{said}s"


YEARS: list[Rule] = [
    (rf"{START}((?:1[1-9]|20)[0-9]0)['’]?s\b", _decade),
    (r"(?:['’]|(?<=\b(?i:the|my|your|his|her|our|their|early|mid|late)[ -]))([2-9]0)['’]?s\b", _decade),
    (rf"{START}(?:(?<={_YEAR_CUE}){_YEAR}|{_YEAR}(?!{COUNTED})){END}", lambda m: words(int(m[0]), "year")),
]
