"""Decide where pieces end. The first is short because the time to first audio grows with its length."""

import math
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import regex

from gateway.text.breaks import BREAK, MAX_BREAK_S, MAX_TOTAL_S, break_s
from gateway.text.clean import LINE_ENDS, LINK, strip_markup, with_full_stop
from gateway.text.pauses import GAP, PHRASE_START, UNSPACED, Pause, pause_before

MAX_SIZE = 200
"""The longest piece, in characters; those that take long to say count as three."""

_SLOW_TO_SAY = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\d]")
# Each branch ends on a definite character, so text that arrives later cannot change a match.
_BLOCK = regex.compile(
    r"(?P<title>\#{1,6}[ \t]|\|)"
    r"|(?P<item>(?:[-*+•]|\d{1,3}[.)])[ \t])"
    r"|(?P<rule>---|===|___|\*{3,80}\s)"
    rf"|(?P<fence>(?:`{{3,9}}|~~~)[^`{LINE_ENDS}]{{0,40}}[{LINE_ENDS}])"
)
# Cutting a piece off copies the rest of the buffer, so a long push is taken in small slices.
_SLICE_CHARS = 1024


@dataclass(frozen=True)
class Piece:
    source: str
    """A slice of the input. The sources of all pieces concatenate to exactly the input."""
    spoken: str
    """What to say; empty when nothing in the source is speakable."""
    silence_s: float | None = None
    """Set for a break."""
    language: str | None = field(default=None, compare=False)
    phonemes: dict[str, str] = field(default_factory=dict)
    """The IPA to say for some of its words."""


class Opening(Enum):
    """How short the first pieces may be. For each: the words from which a clause mark ends it, and the most words."""

    WORDS = ((2, 7), (6, 14))
    CLAUSE = ((2, math.inf),)
    SENTENCE = ()


class _Place(NamedTuple):
    """A possible cut. The counts run from the start of the input."""

    offset: int
    words: float
    size: int
    pause: Pause
    starts_line: bool


class _Undecided(Exception):
    """The answer depends on text that has not arrived."""


class Splitter:
    """Splits one text. However it is divided between calls to `push`, the pieces are the same.

    `clean` removes Markdown, emoji and invisible characters, and makes a piece of each `<break>`.
    """

    def __init__(self, *, clean: bool = True, opening: Opening = Opening.WORDS) -> None:
        self.clean = clean
        self._budgets = (*opening.value, (math.inf, math.inf))
        self._break_room_s: float = MAX_TOTAL_S
        self._ready: list[Piece] = []
        self._reset()

    def push(self, text: str) -> list[Piece]:
        """Add text and return the pieces that it completes."""
        for start in range(0, len(text), _SLICE_CHARS):
            self._text += text[start : start + _SLICE_CHARS]
            self._scan()
        ready, self._ready = self._ready, []
        return ready

    def flush(self) -> list[Piece]:
        """End the text and return its remaining pieces. The splitter can then take a new text."""
        self._ended = True
        self._scan()
        self._cut(self._here(Pause.BLOCK))
        ready, self._ready = self._ready, []
        self._reset()
        return ready

    def _reset(self) -> None:
        self._text = ""  # From the start of the open piece.
        self._cursor = 0
        self._ended = False
        self._spoken_pieces = 0
        self._words = 0.0
        self._size = 0
        self._in_word = False
        self._line_ends = 1  # Since the last visible character; the text begins on a fresh line.
        self._block: str | None = None  # A group name of _BLOCK, or None in a paragraph.
        self._in_fence = False
        self._start = _Place(0, 0, 0, Pause.BLOCK, starts_line=True)
        self._places: list[_Place] = []

    def _scan(self) -> None:
        try:
            while self._cursor < len(self._text):
                self._step()
        except _Undecided:
            pass

    def _step(self) -> None:
        """Move over one character or one link. A step that is left undecided is safe to repeat."""
        char = self._text[self._cursor]
        if char.isspace() or (self._line_ends and char in ">\ufeff"):
            self._pass_space(char)
        elif char == "<" and self.clean and (tag := self._look_ahead(BREAK)):
            self._pass_break(tag)
        else:
            last_seen = self._places[-1] if self._places else self._start
            if last_seen.offset < self._start.offset + self._cursor and GAP.match(self._text, self._cursor):
                self._consider(self._here(self._pause()))
            self._pass_visible(char)
        while self._size - self._start.size > MAX_SIZE:
            self._cut(self._best(self._places) if self._places else self._here(Pause.GLUED))

    def _pass_space(self, char: str) -> None:
        if char in LINE_ENDS and not self._text.endswith("\r\n", 0, self._cursor + 1):
            self._line_ends += 2 if char == "\u2029" else 1
        self._in_word = False
        self._size += 1
        self._cursor += 1

    def _pass_break(self, tag: regex.Match[str]) -> None:
        self._cut(self._here(Pause.SENTENCE))
        silence_s = min(break_s(tag) or 0, MAX_BREAK_S, self._break_room_s)
        self._break_room_s -= silence_s
        self._ready.append(Piece(tag[0], "", silence_s))
        self._text = self._text[len(tag[0]) :]
        self._start = self._start._replace(offset=self._start.offset + len(tag[0]))

    def _pass_visible(self, char: str) -> None:
        link = self._look_ahead(LINK) if char == "[" else None
        if self._line_ends:
            block = self._next_block()
            if block or self._ends_block():
                self._cut(self._here(Pause.BLOCK))
                self._block = block
                self._in_fence ^= block == "fence"
            self._line_ends = 0
        if link:
            said = link["label"] if self.clean else link[0]
            self._words += len(said.split())
            self._size += size_of(said) + len("[]")
            self._cursor += len(link[0])
            return
        if UNSPACED.match(char):
            self._words += 0.5
            self._in_word = False
        elif char.isalnum() and not self._in_word:
            self._words += 1
            self._in_word = True
        self._size += size_of(char)
        self._cursor += 1

    def _look_ahead(self, pattern: regex.Pattern[str]) -> regex.Match[str] | None:
        match = pattern.match(self._text, self._cursor, partial=not self._ended)
        if match and match.partial:
            raise _Undecided
        return match

    def _next_block(self) -> str | None:
        match = self._look_ahead(_BLOCK)
        return match.lastgroup if match else None

    def _ends_block(self) -> bool:
        """Whether the line end just passed closes its block, whatever mark the next line opens with."""
        if self._line_ends > 1 or self._in_fence:
            return True
        if self._block == "item":
            char = self._text[self._cursor]
            indented = self._text.endswith((" ", "\t"), 0, self._cursor)
            return not (char.islower() or (indented and char.isalnum() and not char.isdigit()))
        return self._block is not None

    def _pause(self) -> Pause:
        if self._line_ends and self._ends_block():
            return Pause.BLOCK
        pause = pause_before(self._text, self._cursor)
        if self._line_ends and pause < Pause.SENTENCE and self._next_block():
            return Pause.BLOCK
        return pause

    def _consider(self, place: _Place) -> None:
        """Cut here, cut at a better place already passed, or remember this one."""
        self._in_word = False
        words = place.words - self._start.words
        if not words:
            return
        clause_words, max_words = self._budgets[min(self._spoken_pieces, len(self._budgets) - 1)]
        self._places.append(place)
        if place.pause >= Pause.SENTENCE or (place.pause is Pause.CLAUSE and words >= clause_words):
            self._cut(place)
        elif words >= max_words:
            enough = self._start.words + max_words // 2
            if places := [p for p in self._places if p.pause > Pause.GLUED and p.words >= enough]:
                self._cut(self._best(places))

    def _best(self, places: list[_Place]) -> _Place:
        """The last of the places with the strongest pause."""

        def strength(place: _Place) -> Pause:
            index = place.offset - self._start.offset
            if place.pause is Pause.SPACE and PHRASE_START.match(self._text, index, self._cursor):
                return Pause.PHRASE
            return place.pause

        return max(reversed(places), key=strength)

    def _here(self, pause: Pause) -> _Place:
        return _Place(self._start.offset + self._cursor, self._words, self._size, pause, self._line_ends > 0)

    def _cut(self, place: _Place) -> None:
        length = place.offset - self._start.offset
        if not length:
            return
        source, self._text = self._text[:length], self._text[length:]
        spoken = self._say(source, ends_block=place.pause is Pause.BLOCK)
        self._ready.append(Piece(source, spoken))
        self._spoken_pieces += bool(spoken)
        self._cursor -= length
        self._start = place
        self._places = [p for p in self._places if p.offset > place.offset]

    def _say(self, source: str, *, ends_block: bool) -> str:
        text = strip_markup(source, starts_line=self._start.starts_line) if self.clean else " ".join(source.split())
        if not any(char.isalnum() for char in text):
            return ""
        if self.clean and ends_block and self._block in ("title", "item"):
            text = with_full_stop(text)
        return text


def size_of(text: str) -> int:
    return len(text) + 2 * len(_SLOW_TO_SAY.findall(text))
