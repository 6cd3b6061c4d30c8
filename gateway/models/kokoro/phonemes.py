"""Text to the phonemes that Kokoro was trained on: IPA, with one letter for each diphthong and affricate."""

import logging
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import regex
from piper import PiperConfig, PiperVoice
from piper.config import PhonemeType

from gateway.models.kokoro.planner import MAX_IDS
from gateway.runners.sentence.phonemes import Phonemizer


def _pairs(text: str) -> dict[str, str]:
    """Reads a table that is written as "from>to from>to"."""
    return dict(pair.split(">") for pair in text.split())


_JOINED = _pairs("aɪ>I aʊ>W eɪ>A oʊ>O əʊ>Q ɔɪ>Y dʒ>ʤ tʃ>ʧ g>ɡ")
_ENGLISH = _JOINED | _pairs("ɚ>əɹ ɚɹ>əɹ r>ɹ x>k ɬ>l ʲ> ɾ>T ʔ>t n̩>ᵊn")
_AMERICAN = _ENGLISH | _pairs("ɜːɹ>ɜɹ ɜː>ɜɹ ɪə>iə o>ɔ ː>")
_BRITISH = _ENGLISH | _pairs("eə>ɛː iə>ɪə")
_OTHER = _JOINED | _pairs("dz>ʣ ts>ʦ c\u0327>ç")
_JAPANESE = _pairs("dʑ>ʥ tɕ>ʨ ts>ʦ w>β ↑> ↓>") | {"#": " ", ",": ", "}
_NOT_CHINESE = regex.compile(r"(\[\[.*?\]\]|\p{Latin}[\p{Latin}' ]*)")


class Language(NamedTuple):
    """One of Kokoro's languages: its espeak voice, how to respell espeak's phonemes, and the packages that it needs."""

    code: str
    espeak: str
    spellings: dict[str, str]
    region: str | None = None
    packages: tuple[str, ...] = ()
    """Those of the extra `cjk`, without which its voices are not served."""

    @property
    def is_installed(self) -> bool:
        return all(map(find_spec, self.packages))


LANGUAGES = {
    "a": Language("en", "en-us", _AMERICAN, "US"),
    "b": Language("en", "en", _BRITISH, "GB"),
    "e": Language("es", "es", _OTHER),
    "f": Language("fr", "fr", _OTHER),
    "h": Language("hi", "hi", _OTHER),
    "i": Language("it", "it", _OTHER),
    "p": Language("pt", "pt-br", _OTHER, "BR"),
    "j": Language("ja", "ja", _JAPANESE, packages=("pyopenjtalk",)),
    "z": Language("zh", "en-us", {}, packages=("misaki", "jieba", "pypinyin", "cn2an")),
}
"""By the first letter of a voice's name."""


class KokoroPhonemizer(Phonemizer):
    opening_ids = 1
    max_sentence = MAX_IDS - 2

    def __init__(self, language: Language, vocabulary: dict[str, int]) -> None:
        self.widths = dict.fromkeys(vocabulary, 1)
        self._vocabulary = vocabulary
        self._language = language
        self._spelling = regex.compile(r"\L<spellings>", spellings=language.spellings)
        # piper-tts has the front ends, and one lock around espeak for both families.
        kind = PhonemeType.JAPANESE if language.code == "ja" else PhonemeType.ESPEAK
        self._front_end = PiperVoice(session=None, config=PiperConfig(0, 1, 0, language.espeak, {}, kind))

    def transcribe(self, text: str) -> list[list[str]]:
        """The text's phonemes, as one sentence, since the model reads the marks between sentences itself."""
        if self._language.code != "zh":
            return [list(self._read(text))]
        parts = enumerate(_NOT_CHINESE.split(text))
        return [list(" ".join(self._read(part) if index % 2 else _chinese()(part)[0] for index, part in parts).strip())]

    def encode(self, sentence: list[str]) -> list[int]:
        return [0, *(self._vocabulary[phoneme] for phoneme in sentence), 0]

    def _read(self, text: str) -> str:
        """The text's phonemes from espeak, respelt in Kokoro's symbols."""
        phonemes = " ".join("".join(sentence).strip() for sentence in self._front_end.phonemize(text))
        return self._spelling.sub(lambda match: self._language.spellings.get(match[0], ""), phonemes)


@cache
def _chinese() -> Callable[[str], tuple[str, None]]:
    """Loads the converter from Chinese text to phonemes."""
    import jieba
    from misaki.zh import ZHG2P

    jieba.setLogLevel(logging.WARNING)
    return ZHG2P()
