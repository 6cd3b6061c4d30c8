"""Reads a blend of voices, written as `af_heart(2)+af_sky(1)`."""

import re

MAX_BLENDED = 8

_MEMBER = re.compile(r"\s*([\w.-]+)\s*(?:\(\s*(\d{1,6}(?:\.\d{0,6})?|\.\d{1,6})\s*\)\s*)?")


def read_blend(text: str) -> list[tuple[str, float]]:
    """Parses a blend into voice names, with weights that add up to 1.

    Empty unless `text` is a blend with some weight in it.
    """
    matches = [_MEMBER.fullmatch(member) for member in text.split("+", MAX_BLENDED - 1)]
    members = [(match[1], float(match[2] or 1)) for match in matches if match]
    total = sum(weight for _, weight in members)
    return [(name, weight / total) for name, weight in members] if total and all(matches) else []
