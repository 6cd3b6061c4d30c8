"""Recognises the instructions with which some clients use a call as text-to-speech.

A small chat model would answer their text, and a large one adds delay, so it becomes a `Say` command.
"""

import re

# An order must open its sentence, so that "do not read it verbatim" is not one.
_ORDER = r"(?:^|[.!?\n]\s{0,9})(?:(?:please|just|only|simply) )?(?:read|say|speak|repeat|recite)(?: out| back| aloud)?"
_EXACTLY = r"(?:verbatim|exactly|faithfully|word[ -]for[ -]word|as written)"
_THE_TEXT = r"(?:[\w']{1,20} ){0,3}(?:text|message|words|input)"
_READ_THE_INPUT = re.compile(
    rf"{_ORDER} (?:{_EXACTLY} {_THE_TEXT}[.,]|{_THE_TEXT}(?: aloud| out loud| back)?,? {_EXACTLY}"
    rf"|{_THE_TEXT} (?:aloud|out loud)(?:\.|$))|\bYou are a text-to-speech\b",
    re.IGNORECASE,
)
_THIS = r"(?:this|the following)(?: text)?"
_READ_WHAT_FOLLOWS = re.compile(rf"{_ORDER} (?:{_EXACTLY}(?: {_THIS})?|{_THIS},? {_EXACTLY}):\s*(?=\S)", re.IGNORECASE)
# Such orders come first, and instructions can be very long.
_SEARCHED_CHARS = 2000


def orders_reading(instructions: str) -> bool:
    """Whether the instructions ask for the input to be read aloud as it stands."""
    return _READ_THE_INPUT.search(instructions[:_SEARCHED_CHARS].strip()) is not None


def dictated(instructions: str) -> str | None:
    """The words after an opening such as "Say exactly the following:"."""
    order = _READ_WHAT_FOLLOWS.match(instructions := instructions.strip())
    return instructions[order.end() :] if order else None
