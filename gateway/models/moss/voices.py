"""The stock voices, which are only descriptions, and which description a request gets."""

import re

from gateway.broker.messages import Voice

_WOMEN = {
    "alloy": "A woman in her thirties with a smooth, even, fairly low voice, neutral and clear.",
    "coral": "A young woman with a warm, bright voice, friendly and upbeat.",
    "marin": "A woman in her late twenties with a fresh, natural voice, relaxed and conversational.",
    "nova": "A young woman with a crisp, lively voice, confident and quick.",
    "sage": "A middle-aged woman with a soft, gentle voice, calm and thoughtful.",
    "shimmer": "A woman with a light, airy voice, kind and reassuring.",
}
_MEN = {
    "ash": "A man in his thirties with a slightly husky voice, direct and composed.",
    "ballad": "A young man with a soft, melodic voice, tender and expressive.",
    "cedar": "A man in his forties with a warm, natural voice, relaxed and conversational.",
    "echo": "A man with a clear, steady voice of medium pitch, calm and precise.",
    "fable": "A male storyteller with an animated voice, engaging and a little theatrical.",
    "onyx": "An older man with a deep, resonant voice, authoritative and unhurried.",
    "verse": "A young man with a bright, energetic voice, friendly and dynamic.",
}
_DESCRIPTIONS = _WOMEN | _MEN

VOICES = [Voice(name, gender="female" if name in _WOMEN else "male") for name in sorted(_DESCRIPTIONS)]

# OpenAI's Agents SDK sends these with every request. They describe nobody, so each sentence would get a random speaker.
_READING_ORDERS = re.compile(
    r"\b(you will receive partial sentences|do not complete the sentence|just read out the text)\b[^.,;]*[.,;]?",
    re.IGNORECASE,
)


def describe(voice: str, instructions: str | None) -> str | None:
    """The voice description to prompt with: the instructions', or else a stock voice's. None if there is neither."""
    description = _READING_ORDERS.sub("", instructions or "").strip()
    return description if any(map(str.isalnum, description)) else _DESCRIPTIONS.get(voice)
