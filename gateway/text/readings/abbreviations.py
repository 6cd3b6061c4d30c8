"""Titles, streets, Latin abbreviations and initials."""

from gateway.text.readings.numbers import DOT, Rule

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
_LEADING = {"e.g": "for example", "i.e": "that is", "vs": "versus", "approx": "approximately"}
_TRAILING = {"etc": "et cetera", "Jr": "Junior", "Sr": "Senior", "Inc": "Incorporated", "Ltd": "Limited"}
_STREETS = {"St": "Street", "Dr": "Drive", "Ave": "Avenue", "Rd": "Road", "Blvd": "Boulevard"}
_STREET = "|".join(_STREETS)

ABBREVIATIONS: list[Rule] = [
    (r"(?<!(?:\w \p{Lu}\w+|[0-9](?:st|nd|rd|th)) )\bSt\.(?= \p{Lu})", "Saint"),
    (rf"(?<=(?:\p{{Lu}}\w+|[0-9](?:st|nd|rd|th)) )(?!Dr\.? \p{{Lu}})({_STREET})\b{DOT}", lambda m: _STREETS[m[1]]),
    (rf"\b({'|'.join(TITLES)})(?:\.(?= \w)|(?<=Dr|Mrs?)(?= \p{{Lu}}))", lambda m: TITLES[m[1]]),
    (r"\b([eE]\.g|[iI]\.e|[vV]s|[aA]pprox)\b\.?", lambda m: _LEADING[m[1].lower()]),
    (rf"(?<!/)\b({'|'.join(_TRAILING)})\b{DOT}", lambda m: _TRAILING[m[1]]),
    (r"\bNo\. ?(?=[0-9])|(?<!\S)#(?=[0-9]+\b)", "number "),
]

INITIALS: list[Rule] = [
    # Front ends take the dots of "U.S. Army" and "J. K. Rowling" for sentence ends.
    (rf"(?<![\w.])(\p{{Lu}}(?:\.\p{{Lu}})+)\b{DOT}", lambda m: m[1].replace(".", "-")),
    (r"(?<!\S)(?!A)(\p{Lu})\.(?= \p{Lu})", r"\1"),
]
