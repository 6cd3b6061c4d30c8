"""How long a pause ends a turn under `semantic_vad`, and which words over a reply are no interruption."""

from typing import NamedTuple

import regex

from gateway.realtime.core.session import TurnDetection


class _Waits(NamedTuple):
    """How long a pause must be to end a turn, by how sure it is that the turn is over."""

    sure_ms: int
    """The words read as finished, and the turn model hears them so."""
    likely_ms: int
    """The words read as finished, and there is no turn model."""
    longest_ms: int


_MEDIUM = _Waits(288, 500, 4000)
_WAITS = {"low": _Waits(700, 800, 8000), "medium": _MEDIUM, "auto": _MEDIUM, "high": _Waits(200, 300, 2000)}

# The turn model's least probability for a turn that sounds finished. Most that are finished get over 0.95.
FINISHED = 0.9


class _Words(NamedTuple):
    """A language's words that show that a sentence goes on. Transcribers close nearly everything with a full stop."""

    dangling: str
    """No sentence ends in one."""
    leading_on: str
    """One can close a question, as in "What is it for?", but seldom a statement."""
    opening: str
    """Each opens a clause that needs a main one, as in "To leave a message"."""


_LANGUAGES = {
    "en": _Words(
        "a an the my your our their and or but because if than whether um umm uh uhm er erm hmm i'm i'd i'll i've it's "
        "let's",
        "to of for with from at into about as i is are was were be been has have like currently exactly approximately",
        "to if when unless although after before",
    ),
    "es": _Words(
        "el la los las un una unos unas mi mis tu tus su sus y e o u pero porque que de del al eh em pues",
        "a en con por para sin sobre desde hasta entre como es son hay tiene tengo quiero actualmente",
        "para si cuando aunque después antes",
    ),
    "fr": _Words(
        "le la les une des du mon ma mes ton ta tes sa ses votre vos notre et ou mais que parce je de au aux euh",
        "à en avec pour par sur dans sans chez est sont a ai avez suis voudrais actuellement présentement",
        "pour si quand lorsque après avant",
    ),
    "it": _Words(
        "il lo la i gli le un una e ed o ma che di del della dal al alla nel nella ehm",
        "a da in con su per tra fra è sono ho ha vorrei mio mia suo sua attualmente",
        "per se quando dopo prima",
    ),
    "ru": _Words(
        "и а но или чтобы потому если в на с к о об от из у для по за до ээ эм",
        "я мой моя ваш ваша что как чем хочу составляет находится примерно",
        "чтобы для если когда после",
    ),
}
_LAST_SENTENCE = regex.compile(r"(?r)(?:^|[.!?] )([^.!?]*)[.!?]*$")
_LAST_WORD = regex.compile(r"(?r)\w[\w']*")
_CLOSERS = " \"'”’)」』"
# What a listener says to mean "go on", and what transcribers make of a cough or a laugh.
_ACKNOWLEDGEMENT = regex.compile(
    r"[hm]+|[aeou]+[hm]*|h[aeu]+[hm]*|(?:h[ae])+|ahem|ugh|erm?|uh?huh|coughs?|coughing|you|thank|thanks"
    r"|yeah?|yes|yep|yup|ok|okay|right|alright|all|sure|cool|nice|great|good|wow|true|exactly|i|see|got|it|ja"
    r"|s[iíì]|vale|claro|ya|bueno|bien|aj[aá]|entiendo|gracias|oui|ouais|d|accord|voil[aà]|bon|je|vois|merci"
    r"|certo|va|bene|esatto|capisco|gi[aà]|grazie|да|угу|ага|так|хорошо|понятно|ясно|ладно|спасибо|м+"
)
_NOISE = regex.compile(r"ahem|ugh|p+f+t*|t?sk|s+h+|coughs?|coughing|b[ei]e+p")
_SOUND_LABEL = regex.compile(r"\(.*?\)|\[.*?\]|\*.*?\*|♪.*♪")


def shortest_wait_ms(detection: TurnDetection) -> int:
    return _WAITS[detection.eagerness].likely_ms


def longest_wait_ms(detection: TurnDetection) -> int:
    return _WAITS[detection.eagerness].longest_ms


def wait_ms(
    detection: TurnDetection, transcript: str, sounds_finished: bool | None = None, language: str = "en"
) -> int:
    """How long a pause ends the turn. It is short only if both the words and the sound say that it is over."""
    waits, doubt = _WAITS[detection.eagerness], _doubt(transcript, _LANGUAGES.get(language, _Words("", "", "")))
    if sounds_finished is False:
        doubt = min(1, 2 * doubt) or 1 / 4
    if doubt:
        return round(doubt * waits.longest_ms)
    return waits.sure_ms if sounds_finished else waits.likely_ms


def has_words(transcript: str) -> bool:
    """False for what transcribers make of a cough, a click, music or a tone."""
    return not all(map(_NOISE.fullmatch, regex.findall(r"\w+", _SOUND_LABEL.sub(" ", transcript).casefold())))


def is_backchannel(transcript: str) -> bool:
    """Whether the words only acknowledge, as "mm-hm" and "okay" do."""
    words = regex.findall(r"\w+", _SOUND_LABEL.sub(" ", transcript).casefold())
    return "?" not in transcript and all(map(_ACKNOWLEDGEMENT.fullmatch, words))


def _doubt(transcript: str, words: _Words) -> float:
    """How unfinished a transcript reads, from 0 for a whole sentence to 1 for words that cannot end one."""
    text = transcript.rstrip(_CLOSERS).replace("’", "'").casefold()
    last = _LAST_WORD.search(text)
    if last is None or text.endswith(("?", "？", "؟")):
        return 0
    if text.endswith(("...", "…", ",", "，", "、", "،", "-", "–", "—", ":", ";")) or last[0] in words.dangling.split():
        return 1
    if last[0] in words.leading_on.split():
        return 1 / 2
    clause = sentence[1].split() if (sentence := _LAST_SENTENCE.search(text)) and "," not in sentence[1] else []
    if len(clause) > 2 and clause[0] in words.opening.split():
        return 1 / 4
    return 0 if text.endswith((".", "!", "。", "！", "।")) else 1 / 4
