"""Finds strings and patterns in text that arrives in pieces."""

from collections.abc import Collection
from typing import NamedTuple

import regex


class Scanned(NamedTuple):
    """Text split at a match. With no match, `before` has all that could be released."""

    before: str
    found: str = ""
    after: str = ""


class Scanner:
    """Searches streamed text.

    Holds back the end of the text for as long as it could be the beginning of a string that is looked for.
    """

    def __init__(self) -> None:
        self._held = ""

    def feed(self, text: str, wanted: Collection[str], last: bool) -> Scanned:
        """Adds text, and looks for any of the `wanted` strings.

        Of several matches, the one that ends first wins, so that where the pieces are cut makes no difference.
        """
        text, self._held = self._held + text, ""
        if matches := [(start + len(string), start) for string in wanted if (start := text.find(string)) >= 0]:
            end, start = min(matches)
            return Scanned(text[:start], text[start:end], text[end:])
        cut = len(text) if last else min((_beginning(string, text) for string in wanted), default=len(text))
        self._held = text[cut:]
        return Scanned(text[:cut])

    def search(self, text: str, pattern: regex.Pattern[str], last: bool) -> Scanned:
        """Adds text, and looks for the pattern.

        A partial match at its end is held back, unless this is the `last` piece.
        """
        text, self._held = self._held + text, ""
        match = pattern.search(text, partial=not last)
        if not match:
            return Scanned(text)
        if match.partial:
            self._held = match[0]
            return Scanned(text[: match.start()])
        return Scanned(text[: match.start()], match[0], text[match.end() :])


def _beginning(string: str, text: str) -> int:
    """Where the longest ending of `text` that begins `string` starts."""
    start = text.find(string[0], max(0, len(text) - len(string)))
    while start >= 0 and not string.startswith(text[start:]):
        start = text.find(string[0], start + 1)
    return start if start >= 0 else len(text)
