"""Puts dates into their long form, such as "15 de marzo de 2024". The language's table then reads the day."""

from datetime import date

import regex
from babel.dates import format_date, format_skeleton

from gateway.text.readings.language import Language, any_of
from gateway.text.readings.table import Match, Rule

_LEAP_YEAR = 2000


def date_rules(language: Language) -> list[Rule]:
    """The rules that put a language's numeric and shortened dates into their long form."""
    locale = language.locale
    day_first = regex.search("[dM]", locale.date_formats["short"].pattern)[0] == "d"

    def long_form(match: Match, day: str, month: str) -> str:
        """The date in its long form, or the match unchanged if there is no such day."""
        year = match["year"]
        try:
            when = date(int(year) if len(year) == 4 else _LEAP_YEAR, int(month), int(day))
        except ValueError:
            return match[0]
        if not year:
            return str(format_skeleton("MMMMd", when, locale=locale))
        return str(format_date(when, "long", locale)).replace(str(when.year), year)

    def numeric(match: Match) -> str:
        """Reads a date in digits in the region's order, unless only the other can be meant."""
        day, month = (match["a"], match["b"]) if day_first else (match["b"], match["a"])
        return long_form(match, month, day) if int(month) > 12 else long_form(match, day, month)

    short, wide = (locale.months["format"][width] for width in ("abbreviated", "wide"))
    months = {short[number].rstrip("."): name for number, name in wide.items()}
    months |= {name[:4]: name for name in wide.values() if name.lower().startswith("sept")}
    month = any_of(name for name in months if name != months[name])
    return [
        (r"@START(?:(?P<year>@YEAR)[-/]|(?P<year>)--)([01][0-9])[-/](@DAY)@END", lambda m: long_form(m, m[3], m[2])),
        (r"@START(?P<a>@DAY)(?P<mark>[-./])(?P<b>@DAY)(?P=mark)(?P<year>@YEAR)@END", numeric),
        (r"@START(?P<a>@DAY)/(?P<b>@DAY)/(?P<year>[0-9]{2})@END", numeric),
        (r"(?=[0-9])(?<=\b@DATE_CUE )(?P<a>@DAY)/(?P<b>@DAY)(?P<year>)@END", numeric),
        (rf"@START(@DAY)-({month}|@MONTH)-(?=@YEAR@END)", "{1} {2} "),
        (rf"\b(?<=\b@DAY(?:\.|[a-zº°]{{1,2}})?(?: de| of)? )({month})\b@DOT", lambda m: months[m[1]]),
        (rf"\b(?=\p{{Lu}}|\w+\.)({month})\.?(?= [0-9])", lambda m: months[m[1]]),
    ]
