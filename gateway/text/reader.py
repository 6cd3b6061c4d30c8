"""Decides what one speaker says for each piece of a text, and in which language."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate

import regex

from gateway.text.languages import detect, is_in_latin, language_of_tag, load_detector, romanised, script_runs
from gateway.text.lexicon import TYPED_IPA, Lexicon
from gateway.text.markup import GIVEN_PHONEMES
from gateway.text.readings import is_loaded, load_readings, write_out
from gateway.text.split import Piece, Splitter, size_of

_LATIN = regex.compile(r"\p{Latin}")
_OTHER_LETTER = regex.compile(r"(?!\p{Latin})\p{L}")
# Enough to tell any language, and little enough to follow a change.
_DETECTED_CHARS = 200


@dataclass
class Reader:
    """Turns one speaker's text, as it arrives, into pieces that are ready to say, each with its language.

    However the text is divided between calls to `push`, the pieces are the same.
    """

    splitter: Splitter = field(default_factory=Splitter)
    language: str | None = "en"
    regions: Mapping[str, str | None] = field(default_factory=dict)
    """By language."""
    lexicon: Lexicon = field(default_factory=lambda: Lexicon({}))
    detected: Collection[str] = ()
    """The languages to listen for. With none, `language` holds throughout."""
    served: Collection[str] | None = None
    """For a voice that reads only its own script, the languages of the voices that can stand in for it."""
    ahead: str = ""
    """The whole text, if it is known, so that a short piece is judged with what follows it."""
    _behind: str = ""
    _last_spoken: str = ""
    _offset: int = 0
    _is_latin: bool = True

    @property
    def is_loaded(self) -> bool:
        """Whether `load` has nothing slow to do."""
        return len(self.detected) <= 1 and is_loaded(self.language, self.regions.get(self.language or ""))

    def load(self) -> None:
        """Loads the language detector and the reading rules that the text may need.

        It is slow the first time, so call it on a thread.
        """
        if len(self.detected) > 1:
            load_detector()
        for language in {self.language, *self.detected} if self.splitter.clean else ():
            load_readings(language, self.regions.get(language or ""))

    def push(self, text: str) -> list[Piece]:
        return [ready for piece in self.splitter.push(text) for ready in self._prepare(piece)]

    def flush(self) -> list[Piece]:
        return [ready for piece in self.splitter.flush() for ready in self._prepare(piece)]

    def _prepare(self, piece: Piece) -> list[Piece]:
        """Finds a piece's language, applies the lexicon, splits it by script, and writes out its numbers."""
        self._offset += len(piece.source)
        if not piece.spoken:
            return [piece]
        language, region = language_of_tag(piece.language or "")
        if not language or (self.served is not None and language not in self.served):
            if self.language and len(self.detected) > 1:
                self.language = detect(self._text_to_detect(piece.spoken), self.language, self.detected)
            language, region = self.language or "", None
        piece = replace(self._pronounced(piece), language=language or None)
        return [self._written_out(part, region) for part in self._by_script(piece)]

    def _pronounced(self, piece: Piece) -> Piece:
        """The piece with the lexicon's respellings, and the IPA that it or a `<phoneme>` gives."""
        spoken, phonemes = self.lexicon.apply(piece.spoken)

        def given(match: regex.Match[str]) -> str:
            """The words of one `<phoneme>`, whose IPA is noted if the voice takes any."""
            if self.served is None or not match["words"]:
                return match["words"] or ""
            # The key stays on the words, so that the same ones can be said in two ways.
            phonemes[match["words"] + match["key"]] = piece.phonemes[match["key"]].translate(TYPED_IPA)
            return match["words"] + match["key"]

        return replace(piece, spoken=GIVEN_PHONEMES.sub(given, spoken) if piece.phonemes else spoken, phonemes=phonemes)

    def _text_to_detect(self, spoken: str) -> str:
        """The text from which to detect a piece's language: itself or, if it is short, what surrounds it too."""
        self._behind = f"{self._behind} {spoken}"[-_DETECTED_CHARS:]
        if size_of(spoken) > _DETECTED_CHARS // 5:
            return spoken
        return self._behind + self.ahead[self._offset : self._offset + _DETECTED_CHARS]

    def _by_script(self, piece: Piece) -> list[Piece]:
        """Splits a piece where its script changes, for a voice that can read each part. What none can is romanised."""
        if self.served is None or piece.language is None or piece.spoken.isascii():
            return [piece]
        sources, runs = (script_runs(text, piece.language, self.served) for text in (piece.source, piece.spoken))
        # They differ if cleaning or the lexicon took a run out. Then any one part may stand for the whole source.
        if len(sources) != len(runs):
            sources = [(piece.source, None), *[("", None)] * (len(runs) - 1)]
        parts: list[Piece] = []
        for (source, _), (spoken, language) in zip(sources, runs, strict=True):
            if language is None:
                spoken, language = f" {romanised(spoken)} ", piece.language
            if parts and (parts[-1].language == language or not _has_words(spoken)):
                parts[-1] = replace(parts[-1], source=parts[-1].source + source, spoken=parts[-1].spoken + spoken)
            elif parts and not _has_words(parts[-1].spoken):
                parts[-1] = replace(piece, source=parts[-1].source + source, spoken=spoken, language=language)
            else:
                parts.append(replace(piece, source=source, spoken=spoken, language=language))
        starts = accumulate((len(part.source) for part in parts), initial=0)
        return [
            replace(
                part,
                spoken=" ".join(part.spoken.split()),
                pause_before_s=0 if start else piece.pause_before_s,
                shown=piece.shown[start : start + len(part.source)],
            )
            for part, start in zip(parts, starts, strict=False)
        ]

    def _written_out(self, piece: Piece, region: str | None) -> Piece:
        """The piece with its numbers and symbols in words.

        One with no letters goes by the script of the one before it.
        """
        latin, other = len(_LATIN.findall(piece.spoken)), size_of("".join(_OTHER_LETTER.findall(piece.spoken)))
        self._is_latin = latin >= other if latin or other else self._is_latin
        if not self.splitter.clean:
            return piece
        language = piece.language if self._is_latin or not is_in_latin(piece.language) else None
        region = region or self.regions.get(language or "")
        before, self._last_spoken = self._last_spoken, piece.spoken
        return replace(piece, spoken=write_out(piece.spoken, language, region, piece.phonemes, before))


def _has_words(text: str) -> bool:
    return any(map(str.isalnum, text))
