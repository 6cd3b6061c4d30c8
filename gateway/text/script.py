"""Reads a script, in which each turn starts on a line such as `Speaker 1: Hello.`"""

from typing import NamedTuple

import regex

from gateway.errors import ApiError
from gateway.text.clean import LINE_ENDS

MAX_SPEAKERS = 4

# Chat models like to make their labels bold.
_LABEL = regex.compile(
    rf"(?<![^{LINE_ENDS}])[\h\ufeff]*+(?P<bold>\*\*)?Speaker\h*+(?P<number>[0-9]{{1,9}})\h*+(?(bold)(?:\*\*[:：]|[:：]\*\*)|[:：])",
    regex.IGNORECASE,
)


class ScriptLine(NamedTuple):
    """One speaker's turn in a script."""

    speaker: int
    """From 0."""
    text: str


def read_script(text: str) -> list[ScriptLine]:
    """Splits a script into its speakers' turns.

    What comes before any label is the first speaker's.

    Labels count from 1, or from 0 if one is 0. If they then run past the last speaker, only their order counts.
    """
    labels = list(_LABEL.finditer(text))
    numbers = sorted({int(label["number"]) for label in labels})
    if len(numbers) > MAX_SPEAKERS:
        message = f"The script has {len(numbers)} speakers; the limit is {MAX_SPEAKERS}."
        raise ApiError(message, "limit_exceeded", param="input")
    first = min([1, *numbers])
    if numbers and numbers[-1] - first < MAX_SPEAKERS:
        numbers = list(range(first, first + MAX_SPEAKERS))
    speakers = [0, *(numbers.index(int(label["number"])) for label in labels)]
    starts, ends = [0, *(label.end() for label in labels)], [*(label.start() for label in labels), len(text)]
    return [ScriptLine(speaker, text[start:end]) for speaker, start, end in zip(speakers, starts, ends, strict=True)]


def label_spans(text: str) -> list[tuple[int, int]]:
    """Where the speakers' labels are, which `read_script` leaves out."""
    return [label.span() for label in _LABEL.finditer(text)]
