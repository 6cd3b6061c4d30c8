"""Decide where pieces end. The first is short because the time to first audio grows with its length."""

import math
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import regex

from gateway.text.breaks import MAX_BREAK_S, MAX_TOTAL_S
from gateway.text.clean import FINAL_PUNCTUATION, LINE_ENDS, strip_markup, with_full_stop
from gateway.text.markup import Markup, MarkupScanner, NeedsMoreText, look_ahead
from gateway.text.pauses import AFTER_ORDINAL, GAP, MAY_BE_ORDINAL, PHRASE_START, UNSPACED, Pause, pause_before

MAX_SIZE = 200
"""The longest piece, in characters; those that take long to say count as three."""

_SLOW_TO_SAY = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\d]")
# Each branch ends on a definite character, so text that arrives later cannot change a match.
_BLOCK = regex.compile(
    r"(?P<heading>\#{1,6}[ \t])|(?P<row>\|)"
    r"|(?P<scene>\*{3,80}\s|\* \* \*|⁂)|(?P<rule>---|===|___)"
    r"|(?P<item>(?:[-+•]|\d{1,3}[.)])[ \t]|\*[ \t](?:[^*]|\*[^ ]))"
    rf"|(?P<fence>(?:`{{3,9}}|~~~)[^`{LINE_ENDS}]{{0,40}}[{LINE_ENDS}])"
)
# Links, and emphasis that opens as "*67" does, are only known whole. The bounds limit how long a stream is held back.
_UNBROKEN = regex.compile(
    r"(?<![A-Za-z0-9])\[(?P<label>[^\[\]]{0,200})\]"
    r"\([^\s()]{0,500}+(?:\([^\s()]{0,100}+\)[^\s()]{0,100}+)?(?: \"[^\"]{0,200}\")?\)"
    rf"|(?<![\w*])\*(?P<label>[0-9](?:[^*.!?{LINE_ENDS}]|\.[0-9]){{0,60}})(?<=\S)\*"
)
_LONE_SIGN = regex.compile(r"[*#%\p{Sc}]")
# These add to the pause that a voice makes after any sentence.
_PARAGRAPH_S, _AFTER_HEADING_S, _BEFORE_HEADING_S, _SCENE_S = 0.4, 0.8, 1.0, 1.6
# Cutting a piece off copies the rest of the buffer, so a long push is taken in small slices.
_SLICE_CHARS = 1024


@dataclass(frozen=True)
class Piece:
    """As much of a text as is said in one go, both as it was written and as it is spoken."""

    source: str
    """A slice of the input. The sources of all pieces concatenate to exactly the input."""
    spoken: str
    """What to say; empty when nothing in the source is speakable."""
    silence_s: float | None = None
    """Set for a break."""
    language: str | None = field(default=None, compare=False)
    """From a splitter, the language tag that markup gave it. From a reader, the language that it is said in."""
    phonemes: dict[str, str] = field(default_factory=dict)
    """The IPA to say for some of its words."""
    pause_before_s: float = 0.0
    """The silence that sets off a paragraph, a heading or a scene, at normal speed."""
    shown: str = ""
    """If the source has tags, links' targets or hidden text, the source with spaces in their place."""


class Opening(Enum):
    """How short the first pieces may be. For each: the words from which a clause mark ends it, and the most words."""

    WORDS = ((2, 7), (6, 14))
    FEW_WORDS = ((2, 5), (3, 8), (6, 14))
    CLAUSE = ((2, math.inf),)
    SENTENCE = ()


class _Boundary(NamedTuple):
    """A point at which a piece could end. The counts run from the start of the input."""

    offset: int
    words: float
    size: int
    pause: Pause
    starts_line: bool


class Splitter:
    """Cuts a text, as it arrives, into pieces to be spoken.

    However it is divided between calls to `push`, the pieces are the same.

    `clean` removes Markdown, tags, emoji and invisible characters, and makes a piece of each `<break>`.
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
            more = text[start : start + _SLICE_CHARS]
            for part in self._markup.push(more) if self.clean else [more]:
                self._add(part)
        ready, self._ready = self._ready, []
        return ready

    def flush(self) -> list[Piece]:
        """End the text and return its remaining pieces. The splitter can then take a new text."""
        for part in self._markup.push("", ended=True):
            self._add(part)
        self._cut_all(Pause.BLOCK)
        ready, self._ready = self._ready, []
        self._reset()
        return ready

    def _reset(self) -> None:
        self._markup = MarkupScanner()
        self._text = ""  # From the start of the open piece, with its markup replaced.
        self._sources: list[str] = []  # What each of those characters stands for in the input,
        self._shown: list[str] = []  # and the same with spaces for tags.
        self._pending_markup: list[Markup] = []  # Markup that waits for a character to stand for it.
        self._language: str | None = None
        self._phonemes: dict[str, str] = {}
        self._last_spoken = ""  # Empty after a break, which takes the place of any other pause.
        self._pause_s = 0.0
        self._cursor = 0
        self._ended = False
        self._spoken_pieces = 0
        self._words = 0.0
        self._size = 0
        self._in_word = False
        self._line_ends = 1  # Since the last visible character; the text begins on a fresh line.
        self._block: str | None = None  # A group name of _BLOCK, or None in a paragraph.
        self._in_fence = False
        self._start = _Boundary(0, 0, 0, Pause.BLOCK, starts_line=True)
        self._boundaries: list[_Boundary] = []

    def _add(self, part: str | Markup) -> None:
        """Takes the next plain text or markup from the scanner."""
        if isinstance(part, str):
            self._append(part, list(part))
            return
        if part.silence_s is not None:
            self._add_break(part.source, part.silence_s)
            return
        if part.language is not None:
            self._cut_all(Pause.SPACE)
            self._language = part.language or None
        self._phonemes |= part.phonemes
        self._pending_markup.append(part)
        if part.text:
            self._append(part.text, [""] * len(part.text))

    def _append(self, text: str, sources: list[str]) -> None:
        """Adds text to the buffer, with what each character stands for in the input, and scans it."""
        source, shown = self._take_pending_markup()
        self._text += text
        self._sources += [source + sources[0], *sources[1:]]
        self._shown += [shown + sources[0], *sources[1:]]
        self._scan()

    def _take_pending_markup(self) -> tuple[str, str]:
        """The source and the shown form of markup that no character stands for yet."""
        parts, self._pending_markup = self._pending_markup, []
        return "".join(part.source for part in parts), "".join(part.shown.ljust(len(part.source)) for part in parts)

    def _add_break(self, source: str, silence_s: float) -> None:
        """Ends the open piece, and adds a silence within the limits."""
        self._cut_all(Pause.SENTENCE)
        silence_s = min(silence_s, MAX_BREAK_S, self._break_room_s)
        self._break_room_s -= silence_s
        self._ready.append(Piece(source, "", silence_s, shown=" " * len(source)))
        self._last_spoken, self._pause_s = "", 0.0

    def _cut_all(self, pause: Pause) -> None:
        """Ends the open piece at the end of the buffer, without waiting for more text."""
        self._ended = True
        self._scan()
        self._ended = False
        self._cut(self._here(pause))
        source, shown = self._take_pending_markup()
        if source:
            self._ready.append(Piece(source, "", shown=shown))

    def _scan(self) -> None:
        """Steps through the buffer until it ends, or more text is needed."""
        try:
            while self._cursor < len(self._text):
                self._step()
        except NeedsMoreText:
            pass

    def _step(self) -> None:
        """Move over one character or one link. A step that is left undecided is safe to repeat."""
        char = self._text[self._cursor]
        if char.isspace() or (self._line_ends and char in ">\ufeff"):
            self._pass_space(char)
        else:
            last_seen = self._boundaries[-1] if self._boundaries else self._start
            if last_seen.offset < self._start.offset + self._cursor and GAP.match(self._text, self._cursor):
                self._consider(self._here(self._pause()))
            self._pass_visible(char)
        while self._size - self._start.size > MAX_SIZE:
            self._cut(self._best(self._boundaries) if self._boundaries else self._here(Pause.GLUED))

    def _pass_space(self, char: str) -> None:
        """Moves over one space or line end."""
        if char in LINE_ENDS and not self._text.endswith("\r\n", 0, self._cursor + 1):
            self._line_ends += 2 if char == "\u2029" else 1
        self._in_word = False
        self._size += 1
        self._cursor += 1

    def _pass_visible(self, char: str) -> None:
        """Moves over one visible character or link, counting words, and cuts if it begins a new block."""
        link = self._look_ahead(_UNBROKEN) if char in "[*" else None
        if self._line_ends:
            block = self._next_block()
            if block or self._ends_block():
                self._cut(self._here(Pause.BLOCK))
                self._pause_s = max(self._pause_s, self._block_pause_s(block))
                self._block = block
                self._in_fence ^= block == "fence"
            self._line_ends = 0
        if link:
            said = link["label"] if self.clean else link[0]
            self._words += len(said.split())
            self._size += size_of(said) + len("[]")
            if self.clean and char == "[":
                for index in (link.start(), *range(link.end("label"), link.end())):
                    self._shown[index] = " " * len(self._shown[index])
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
        return look_ahead(pattern, self._text, self._cursor, ended=self._ended)

    def _block_pause_s(self, block: str | None) -> float:
        """The pause before the next block. A paragraph that ends with no punctuation is taken for a heading."""
        is_apart = self._line_ends > 1
        if not (self.clean and self._last_spoken) or self._in_fence:
            return 0
        if block == "scene" or (block == "rule" and is_apart):
            return _SCENE_S
        if block == "heading":
            return _BEFORE_HEADING_S
        if self._block in ("heading", "rule") or (is_apart and not FINAL_PUNCTUATION.search(self._last_spoken)):
            return _AFTER_HEADING_S
        return _PARAGRAPH_S * is_apart

    def _next_block(self) -> str | None:
        """The kind of Markdown block that starts at the cursor, if any."""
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
        """How natural a pause is at the cursor."""
        if self._line_ends and self._ends_block():
            return Pause.BLOCK
        pause = pause_before(self._text, self._cursor)
        may_be_ordinal = pause is Pause.SENTENCE and MAY_BE_ORDINAL.match(self._text, 0, self._cursor)
        if may_be_ordinal and self._look_ahead(AFTER_ORDINAL):
            return Pause.GLUED
        if self._line_ends and pause < Pause.SENTENCE and self._next_block():
            return Pause.BLOCK
        return pause

    def _consider(self, boundary: _Boundary) -> None:
        """Cut here, cut at a better boundary already passed, or remember this one."""
        self._in_word = False
        words = boundary.words - self._start.words
        if not words:
            return
        clause_words, max_words = self._budgets[min(self._spoken_pieces, len(self._budgets) - 1)]
        self._boundaries.append(boundary)
        if boundary.pause >= Pause.SENTENCE or (boundary.pause is Pause.CLAUSE and words >= clause_words):
            self._cut(boundary)
        elif words >= max_words:
            enough = self._start.words + max_words // 2
            if boundaries := [p for p in self._boundaries if p.pause > Pause.GLUED and p.words >= enough]:
                self._cut(self._best(boundaries))

    def _best(self, boundaries: list[_Boundary]) -> _Boundary:
        """The last of the boundaries with the strongest pause."""

        def strength(boundary: _Boundary) -> Pause:
            index = boundary.offset - self._start.offset
            if boundary.pause is Pause.SPACE and PHRASE_START.match(self._text, index, self._cursor):
                return Pause.PHRASE
            return boundary.pause

        return max(reversed(boundaries), key=strength)

    def _here(self, pause: Pause) -> _Boundary:
        """The boundary at the cursor."""
        return _Boundary(self._start.offset + self._cursor, self._words, self._size, pause, self._line_ends > 0)

    def _cut(self, boundary: _Boundary) -> None:
        """Ends the open piece at the boundary, and makes it ready."""
        length = boundary.offset - self._start.offset
        if not length:
            return
        text, source, shown = self._text[:length], "".join(self._sources[:length]), "".join(self._shown[:length])
        self._text = self._text[length:]
        del self._sources[:length], self._shown[:length]
        spoken = self._spoken_text(text, ends_block=boundary.pause is Pause.BLOCK)
        phonemes = {key: ipa for key, ipa in self._phonemes.items() if key in spoken}
        pause_s, shown = self._pause_s * bool(spoken), "" if shown == source else shown
        if source or spoken:
            self._ready.append(Piece(source, spoken, None, self._language, phonemes, pause_s, shown))
        if spoken:
            self._last_spoken, self._pause_s = spoken, 0.0
        self._spoken_pieces += bool(spoken)
        self._cursor -= length
        self._start = boundary
        self._boundaries = [p for p in self._boundaries if p.offset > boundary.offset]

    def _spoken_text(self, source: str, *, ends_block: bool) -> str:
        """What to say for a piece's text, or nothing if it has no words."""
        text = strip_markup(source, starts_line=self._start.starts_line) if self.clean else " ".join(source.split())
        has_sign = self.clean and not self._start.starts_line and self._block != "heading" and _LONE_SIGN.search(text)
        if not (has_sign or any(char.isalnum() for char in text)):
            return ""
        if self.clean and ends_block and self._block in ("heading", "row", "item"):
            text = with_full_stop(text)
        return text


def size_of(text: str) -> int:
    """A text's length in characters, of which those that take long to say count as three."""
    return len(text) + 2 * len(_SLOW_TO_SAY.findall(text))
