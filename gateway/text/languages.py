"""Which language a text is in, and which of its letters a voice can read."""

from collections.abc import Collection
from functools import cache
from typing import Any

import regex
from anyascii import anyascii

# A greeting or a name must not change the voice, so another language has to be this many times as likely.
_ODDS_TO_SWITCH = 15

_LANGUAGES_OF_SCRIPT = {
    "Arabic": "ar fa ur",
    "Armenian": "hy",
    "Bengali": "bn",
    "Cyrillic": "ru uk bg sr kk mk be",
    "Devanagari": "hi ne mr",
    "Georgian": "ka",
    "Greek": "el",
    "Han": "zh ja",
    "Hangul": "ko",
    "Hebrew": "he",
    "Kana": "ja",
    "Malayalam": "ml",
    "Tamil": "ta",
    "Telugu": "te",
    "Thai": "th",
}
_KANA = r"\p{Hiragana}\p{Katakana}ー"
# A run goes on over spaces, digits and marks. Han near kana is Japanese.
_RUNS = [
    rf"(?P<Kana>(?=\P{{Latin}}*?[{_KANA}])[{_KANA}\p{{Han}}][{_KANA}\p{{Han}}\P{{L}}]*)",
    *(rf"(?P<{name}>(?=\p{{L}})\p{{{name}}}[\p{{{name}}}\P{{L}}]*)" for name in _LANGUAGES_OF_SCRIPT if name != "Kana"),
    r"(?P<other>[^\P{L}\p{Latin}\p{Common}]\P{Latin}*)",
]
_RUN = regex.compile("|".join(_RUNS))
_WORD = regex.compile(r"(?:[^\P{L}\p{Latin}\p{Common}]|ー)(?:[^\P{L}\p{Latin}]|\p{M})*")
_SYLLABLE = regex.compile(r"(?<=[a-z])(?=[A-Z])")


def language_of_tag(tag: str) -> tuple[str, str | None]:
    """The language and region of a tag such as en-GB. `auto` is no language."""
    language, *rest = tag.strip().lower().removeprefix("auto").replace("_", "-").split("-")
    return language, next((part.upper() for part in rest if len(part) == 2), None)


def is_in_latin(language: str | None) -> bool:
    """Whether the language is written in Latin letters."""
    return not any(language in languages.split() for languages in _LANGUAGES_OF_SCRIPT.values())


@cache
def load_detector() -> Any:
    """The language identifier. It is slow the first time, so call it on a thread before `detect`."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def detect(text: str, usual: str, languages: Collection[str]) -> str:
    """The one of `languages` that `text` is clearly in, or else the `usual` one."""
    chances = dict(load_detector().rank(text))
    best = max(languages, key=lambda language: chances.get(language, 0))
    return best if usual in chances and chances.get(best, 0) > _ODDS_TO_SWITCH * chances[usual] else usual


def script_runs(text: str, language: str, languages: Collection[str]) -> list[tuple[str, str | None]]:
    """Splits a text into runs by writing system.

    Cuts `text` where a voice of `language` cannot read on. Each run has that of `languages` that can, if any.

    Every voice makes something of Latin letters.
    """
    runs: list[tuple[str, str | None]] = []
    position = 0
    for run in _RUN.finditer(text):
        readers = _LANGUAGES_OF_SCRIPT.get(run.lastgroup or "", "").split()
        if language not in readers:
            runs += [(text[position : run.start()], language)]
            runs += [(run[0], next((reader for reader in readers if reader in languages), None))]
            position = run.end()
    return [*runs, (text[position:], language)]


def romanised(text: str) -> str:
    """The text, with the words of other scripts in Latin letters."""
    spelt = _WORD.sub(lambda word: f" {_SYLLABLE.sub(' ', anyascii(word[0]))} ", text)
    spelt = regex.sub(r"[。，、！？；：]", lambda mark: f"{anyascii(mark[0])} ", spelt)
    return regex.sub(r" (?=[,.;:!?])", "", " ".join(spelt.split()))
