"""How long a pause ends a turn under `semantic_vad`, and which words over a reply are no interruption."""

from typing import NamedTuple

import regex

from gateway.realtime.core.session import TurnDetection


class _Waits(NamedTuple):
    sure_ms: int
    """The words read as finished, and the turn model hears them so."""
    likely_ms: int
    """The words read as finished, and there is no turn model."""
    longest_ms: int


_MEDIUM = _Waits(320, 500, 4000)
_WAITS = {"low": _Waits(700, 800, 8000), "medium": _MEDIUM, "auto": _MEDIUM, "high": _Waits(200, 300, 2000)}

# Transcribers close nearly everything with a full stop, so these count whatever follows them.
_DANGLING = frozenset(
    {"a", "an", "the", "my", "your", "our", "their", "and", "or", "but", "because", "if", "than", "whether"}
    | {"um", "umm", "uh", "uhm", "er", "erm", "hmm", "i'm", "i'd", "i'll", "i've", "it's", "let's"}
)
# These can close a question, as in "What is it for?", but seldom a statement.
_LEADING_ON = frozenset(
    {"to", "of", "for", "with", "from", "at", "into", "about", "as", "i", "is", "are", "was", "like"}
)
_LAST_WORD = regex.compile(r"(?r)\w[\w']*")
_CLOSERS = " \"'”’)」』"
# What a listener says to mean "go on", and what transcribers make of a cough or a laugh.
_ACKNOWLEDGEMENT = regex.compile(
    r"[hm]+|[aeou]+[hm]*|h[aeu]+[hm]*|(?:h[ae])+|ahem|ugh|erm?|uh?huh|coughs?|coughing|you|thank|thanks"
    r"|yeah?|yes|yep|yup|ok|okay|right|alright|all|sure|cool|nice|great|good|wow|true|exactly|i|see|got|it|ja|oui|s[ií]"
)
_SOUND_LABEL = regex.compile(r"\(.*?\)|\[.*?\]|\*.*?\*")


def shortest_wait_ms(detection: TurnDetection) -> int:
    return _WAITS[detection.eagerness].likely_ms


def longest_wait_ms(detection: TurnDetection) -> int:
    return _WAITS[detection.eagerness].longest_ms


def wait_ms(detection: TurnDetection, transcript: str, sounds_finished: bool | None = None) -> int:
    """The words and the sound each miss pauses that the other catches, so a turn ends early only if both agree."""
    waits, doubt = _WAITS[detection.eagerness], _doubt(transcript)
    if sounds_finished is False:
        doubt = min(1, 2 * doubt) or 1 / 4
    if doubt:
        return round(doubt * waits.longest_ms)
    return waits.sure_ms if sounds_finished else waits.likely_ms


def is_backchannel(transcript: str) -> bool:
    words = regex.findall(r"\w+", _SOUND_LABEL.sub(" ", transcript).casefold())
    return "?" not in transcript and all(map(_ACKNOWLEDGEMENT.fullmatch, words))


def _doubt(transcript: str) -> float:
    """From 0 for words that read as finished, to 1 for words that cannot be."""
    text = transcript.rstrip(_CLOSERS).replace("’", "'").casefold()
    last = _LAST_WORD.search(text)
    if last is None or text.endswith(("?", "？", "؟")):
        return 0
    if text.endswith(("...", "…", ",", "，", "、", "،", "-", "–", "—", ":", ";")) or last[0] in _DANGLING:
        return 1
    if last[0] in _LEADING_ON:
        return 1 / 2
    return 0 if text.endswith((".", "!", "。", "！", "।")) else 1 / 4
