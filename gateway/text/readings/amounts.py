"""Prices, measures, fractions and ranges."""

from decimal import Decimal
from unicodedata import normalize

import regex
from babel.numbers import get_currency_name
from babel.units import format_compound_unit, format_unit

from gateway.text.readings.language import Language, any_of
from gateway.text.readings.table import Match, Noun, Rule


def _pairs(text: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in text.split())


_CURRENCIES = _pairs("$=USD US$=USD R$=BRL £=GBP €=EUR ₹=INR ¥=JPY ₩=KRW ₽=RUB ₴=UAH ₺=TRY")
_CURRENCIES |= {code: code for code in (*_CURRENCIES.values(), "CHF", "CAD", "AUD", "MXN")}
_UNITS = _pairs(
    "%=concentr-percent ‰=concentr-permille mm=millimeter cm=centimeter m=length-meter km=length-kilometer "
    "m²=square-meter km²=square-kilometer cm²=square-centimeter m³=cubic-meter mg=milligram g=mass-gram kg=kilogram "
    "ml=milliliter mL=milliliter cl=centiliter l=volume-liter L=volume-liter kcal=kilocalorie ms=millisecond "
    "min=duration-minute h=duration-hour km/h=kilometer-per-hour m/s=speed-meter-per-second mph=mile-per-hour "
    "kB=kilobyte KB=kilobyte MB=megabyte GB=gigabyte TB=terabyte Mbit=megabit Gbit=gigabit Mbps=megabit/second "
    "Gbps=gigabit/second W=power-watt kW=power-kilowatt MW=megawatt kWh=energy-kilowatt-hour V=electric-volt "
    "Hz=frequency-hertz kHz=kilohertz MHz=megahertz GHz=gigahertz °C=celsius ºC=celsius °F=fahrenheit °=angle-degree"
)
_PERIODS = _pairs("s=second sec=second min=minute h=hour hr=hour wk=week mo=month yr=year")


class Amounts:
    """The rules that write out prices, measures, fractions and ranges in one language."""

    def __init__(self, language: Language) -> None:
        self._language, self._table, self._words = language, language.table, language.words
        self._units = _UNITS | self._table.units
        scales = self._table.scales
        self._scales = scales | {name: names for names in scales.values() for name in names}
        language.patterns |= {
            "SIGN": rf"(?:(?<!\p{{L}})|(?!\p{{L}}))(?:{any_of(_CURRENCIES)})",
            "SCALE": rf" ?(?P<scale>{any_of(self._scales)})(?!\p{{L}})",
            # Without a space, "5m" may be millions or minutes, and "5g" a network.
            "UNIT": rf"(?: ?(?![mglVW](?![\w/²³]))| )(?P<unit>{any_of(self._units)})(?![\w'’]|-\p{{L}})@DOT",
        }

    def first_rules(self) -> list[Rule]:
        """Rules that leave each fraction in digits, with its unit in words, for the language's own rules."""
        return [
            (r"(?P<whole>(?<=[0-9]))?[¼-¾⅐-⅞]", lambda m: " " * (m["whole"] is not None) + normalize("NFKC", m[0])),
            (r"(?<=[0-9])⁄(?=[0-9])", "/"),
            (r"(?<=[0-9] ?[°º]) (?=[CF]\b)", ""),
            (
                r"@START(?P<amount>(?P<whole>[0-9]+ )?[0-9]/[0-9]{1,2})@UNIT",
                lambda m: f"{m['amount']} {self._unit(m['unit'], Decimal(2 if m['whole'] else 1))}",
            ),
        ]

    def joining_rules(self) -> list[Rule]:
        """Rules for fractions, ranges and rates, which need a table's words, such as "to" and "per"."""
        to, per = self._words["to"], self._words["per"]
        return [
            (r"@START(?:(?P<whole>[0-9]{1,3}) )?(?P<above>[0-9]{1,3})/(?P<below>[0-9]{1,3})@END", self._fraction),
            (
                rf"(?P<sign>@SIGN)(?P<low>@NUMBER)(?P<low_scale>@SCALE)?(?:[-–]| {to} (?=@SIGN))@SIGN?"
                r"(?=@NUMBER(?P<high_scale>@SCALE)?)",
                self._price_range,
            ),
            (r"@START(?<!-)(?P<left>(?P<low>@NUMBER)%?)(?P<dash>[-–])(?P<high>@NUMBER)(?=@END|@UNIT)", self._range),
            (
                rf"(?=[ /])(?<=@SIGN ?@NUMBER[kKmM]?|[0-9] ?(?:@SIGN|(?!k?m/)\p{{L}}+)) ?/ ?({any_of(_PERIODS)})\b@DOT",
                lambda m: f" {per} {self._name(f'duration-{_PERIODS[m[1]]}', Decimal(1))}",
            ),
            (
                rf"/(?<=(?:@SIGN ?@NUMBER[kKmM]?|[0-9] ?@SIGN)/)(?:({any_of(self._units)})\b|(?=\p{{L}}))",
                lambda m: f" {per} {self._unit(m[1], Decimal(1)) if m[1] else ''}",
            ),
        ]

    def rules(self) -> list[Rule]:
        """Rules for minus signs, prices and measures, which need only CLDR's data."""
        minus = self._words.get("minus")
        return [
            (r"(?<![^\s(\[])[-−](?=@SIGN?\.?[0-9])", f"{minus} " if minus else "{0}"),
            (r"(?<![0-9] ?)(?P<sign>@SIGN) ?(?P<amount>@NUMBER)@SCALE?@END", self._price),
            (r"@START(?P<amount>@NUMBER)(?:@SCALE(?: d[ei])?)? ?(?P<sign>@SIGN)(?!\w)", self._price),
            (r"(?P<sign>@SIGN) ?(?P<amount>@NUMBER)@SCALE?@END", self._price),
            (r"@START(?P<amount>@NUMBER)@UNIT", self._measure),
        ]

    def lone_rules(self) -> list[Rule]:
        """Rules for a currency or percent sign with no number."""
        return [
            (r"(?<![^\s(])(?:[$£€₹¥₩₽₴₺])(?![\w{(])", lambda m: self._currency(m[0], Decimal(2))),
            (r"(?<![^\s(])%(?!\w)", self._unit("%", Decimal(2))),
        ]

    def _name(self, unit: str, count: Decimal) -> str:
        """The name of a CLDR unit, in the form that goes with `count`."""
        unit, _, period = unit.partition("/")
        locale = self._language.locale
        if period:
            said = format_compound_unit(count, unit, 1, f"duration-{period}", locale=locale)
        else:
            said = format_unit(count, unit, locale=locale)
        return " ".join(regex.sub(r"[0-9](?:[\s.,'’]?[0-9])*", "", said or "").split())

    def _unit(self, symbol: str, count: Decimal) -> str:
        """The name of a unit's symbol, in the form that goes with `count`."""
        return self._name(self._units[symbol], count)

    def _measure(self, match: Match) -> str:
        """Writes out a number with a unit, such as "5 km"."""
        amount, language = match["amount"], self._language
        name = self._unit(match["unit"], language.value(amount))
        if not self._table.rules and (match["unit"] in "%‰" or not regex.search(r"\p{L}{3}", name)):
            return match[0]  # Some languages put the word first, and CLDR lacks others' names.
        return f"{language.number(amount)} {name}" if match["unit"] == "%" else language.counted(amount, name)

    def _currency(self, sign: str, count: Decimal) -> str:
        """The name of a currency's sign, in the form that goes with `count`."""
        if names := self._table.currencies.get(_CURRENCIES[sign]):
            return names[self._language.locale.plural_form(count) != "one"]
        return str(get_currency_name(_CURRENCIES[sign], count, self._language.locale))

    def _counted(self, amount: str, names: Noun | list[str]) -> str:
        """The amount in words, with the singular or the plural of `names`."""
        return self._language.counted(amount, names[not self._language.is_singular(amount)])

    def _price(self, match: Match) -> str:
        """Writes out a price, such as "$2.50" or "€3m"."""
        language, sign, amount = self._language, match["sign"], match["amount"]
        space = " " if match.string[: match.start()][-1:].isalnum() else ""
        if match["scale"]:
            scale = self._scales[match["scale"]]
            of = f" {self._words['of']}" if "of" in self._words and scale[0] != scale[1] else ""
            return f"{space}{self._counted(amount, scale)}{of} {self._currency(sign, Decimal(1000))}"
        whole, fraction = language.parts(amount)
        if len(fraction) == 3 and "," in amount and len(whole) <= 3 and int(whole or 0) > 0 and sign.endswith("$"):
            whole, fraction = whole + fraction, ""  # As in the Americas, whatever the language.
        minor = self._table.currencies.get(_CURRENCIES[sign], [])[2:]
        if len(fraction) > 2 or (fraction.strip("0") and not minor):
            return space + language.counted(amount, self._currency(sign, language.value(amount)))
        cents, whole = int(fraction.ljust(2, "0")), whole or "0"
        said = [language.counted(whole, self._currency(sign, language.value(whole)))]
        if cents:
            said = [*said, self._words["cents"]] * bool(whole.strip("0")) + [self._counted(str(cents), minor)]
        return space + " ".join(said)

    def _price_range(self, match: Match) -> str:
        """Writes out the start of a range of prices.

        The currency is said once, after the second amount, unless the first has cents.
        """
        low, sign = match["low"], match["sign"]
        if match["low_scale"]:
            said = self._counted(low, self._scales[match["low_scale"].strip()])
        elif self._language.parts(low)[1] and not match["high_scale"]:
            said = sign + low
        else:
            said = self._language.number(low)
        return f"{said} {self._words['to']} {sign}"

    def _range(self, match: Match) -> str:
        """Puts "to" between the two numbers of a range."""
        # A falling pair with a hyphen may be a score, a subtraction or a code.
        is_range = self._language.value(match["low"]) < self._language.value(match["high"]) or match["dash"] == "–"
        return f"{match['left']} {self._words['to']} {match['high']}" if is_range else match[0]

    def _fraction(self, match: Match) -> str:
        """Writes out a fraction, such as "1 3/4"."""
        language, whole, above, below = self._language, match["whole"], match["above"], int(match["below"])
        if not 0 < int(above) < below <= 16:
            return match[0] if whole else f"{language.in_words(int(above))} {language.in_words(below)}"
        part = language.ordinal(below)
        said = self._counted(above, self._table.fractions.get(below, (part, f"{part}s")))
        return f"{language.number(whole)} {self._words['and']} {said}" if whole else said
