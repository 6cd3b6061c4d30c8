"""Pauses that a text asks for, as in SSML: `<break time="500ms"/>`."""

import regex

from gateway.errors import ApiError, quoted

MAX_BREAK_S = 10
MAX_TOTAL_S = 600

BREAK = regex.compile(r"<break(?P<attributes>\s[^<>]{0,80}|/?)>", regex.IGNORECASE)
"""It ends on a definite character, so text that arrives later cannot change a match."""

_QUOTE = "[\"'“”‘’]?"
_TIME = regex.compile(rf"(?i)time\s*=\s*{_QUOTE}\s*([0-9]+(?:\.[0-9]+)?|\.[0-9]+)\s*(m?s)\s*{_QUOTE}")
_STRENGTH = regex.compile(rf"(?i)strength\s*=\s*{_QUOTE}([a-z-]+){_QUOTE}")
_STRENGTHS_S = {"none": 0.0, "x-weak": 0.1, "weak": 0.25, "medium": 0.5, "strong": 0.75, "x-strong": 1.25}


def break_s(tag: regex.Match[str]) -> float | None:
    """The length of a `<break>` tag's pause, or None if it cannot be read."""
    attributes = tag["attributes"].strip().removesuffix("/").strip()
    if time := _TIME.search(attributes):
        return float(time[1]) / (1000 if time[2].lower() == "ms" else 1)
    if strength := _STRENGTH.fullmatch(attributes):
        return _STRENGTHS_S.get(strength[1].lower())
    return None if attributes else _STRENGTHS_S["medium"]


def check_breaks(text: str) -> None:
    """Raises if a whole text's `<break>` tags are unreadable or too long.

    One that a model is still writing has them cut to the limits instead.
    """
    total_s = 0.0
    for tag in BREAK.finditer(text):
        if (seconds := break_s(tag)) is None:
            raise ApiError(f'{quoted(tag[0])} needs a time such as "500ms" or "2s".', "invalid_value", param="input")
        total_s += seconds
        if seconds > MAX_BREAK_S or total_s > MAX_TOTAL_S:
            message = f"{quoted(tag[0])} passes the limit of {MAX_BREAK_S} s for a break, or {MAX_TOTAL_S} s for all."
            raise ApiError(message, "limit_exceeded", param="input")
