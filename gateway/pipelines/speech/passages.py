"""Divides a text into passages, each of which is one job for a speech model."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from gateway.text.reader import Reader
from gateway.text.script import ScriptLine
from gateway.text.split import Piece

TextStream = asyncio.Queue[str | None]
"""A text that is still being written. None ends it."""

# Little enough to split on the event loop.
_SLICE_CHARS = 200


@dataclass
class Passage:
    """As much of a text as one speech job says, or a break."""

    source: str = ""
    """The sources of all passages concatenate to the text."""
    lines: list[ScriptLine] = field(default_factory=list)
    """What to say. Empty if nothing in the source is speakable."""
    language: str | None = None
    phonemes: dict[str, str] = field(default_factory=dict)
    silence_s: float | None = None
    """Set for a break, which has no lines."""
    pause_before_s: float = 0.0
    shown: str = ""
    """The source, with spaces for its tags."""

    @property
    def speakers(self) -> list[int]:
        return list(dict.fromkeys(line.speaker for line in self.lines))

    @property
    def size(self) -> int:
        return sum(_size(line.text) for line in self.lines)

    @property
    def piece(self) -> Piece:
        """The whole passage as one piece of text, written and spoken."""
        return Piece(self.source, "\n".join(line.text for line in self.lines), shown=self.shown)

    @property
    def script(self) -> str:
        """The text as a model takes it: with labels if there are several speakers, who count from 1 as they come."""
        speakers = self.speakers
        if len(speakers) == 1:
            return self.piece.spoken
        return "\n".join(f"Speaker {speakers.index(speaker) + 1}: {text}" for speaker, text in self.lines)

    def add(self, speaker: int, piece: Piece) -> None:
        """Appends a speaker's next piece of text."""
        gap = self.shown[len(self.shown.rstrip()) :]
        self.shown += piece.shown or piece.source
        self.pause_before_s += piece.pause_before_s
        self.source += piece.source
        self.silence_s = piece.silence_s
        if not piece.spoken:
            return
        self.language, self.phonemes = piece.language, self.phonemes | piece.phonemes
        # A line end is kept, since a heading or a verse may have no other mark to pause at.
        if self.lines and self.lines[-1].speaker == speaker and not gap.strip(" \t"):
            self.lines[-1] = ScriptLine(speaker, f"{self.lines[-1].text}{' ' if gap else ''}{piece.spoken}")
        else:
            self.lines.append(ScriptLine(speaker, piece.spoken))


async def passages(
    text: Sequence[ScriptLine] | TextStream, readers: Sequence[Reader], max_size: int, max_speakers: int
) -> AsyncGenerator[Passage, None]:
    """Divides a text into passages.

    Joins the pieces of each speaker's reader, up to `max_size`, but never waits for more to be written.

    Of a text that is being written, the first piece goes alone, so that the listener soon hears something.
    """
    pieces = _streamed_pieces(text, readers[0]) if isinstance(text, asyncio.Queue) else _script_pieces(text, readers)
    passage, hurried = Passage(), isinstance(text, asyncio.Queue)
    async with aclosing(pieces):
        async for entry in pieces:
            if entry:
                speaker, piece = entry
                too_long = passage.size + _size(piece.spoken) > max_size
                is_full = piece.spoken and (too_long or len({speaker, *passage.speakers}) > max_speakers)
                if passage.lines and (is_full or piece.pause_before_s or piece.silence_s is not None):
                    yield passage
                    passage = Passage()
                passage.add(speaker, piece)
            if passage.silence_s is not None or (
                passage.lines and (entry is None or hurried or passage.size >= max_size)
            ):
                yield passage
                passage, hurried = Passage(), False
    if passage.source or passage.lines:
        yield passage


async def _script_pieces(
    lines: Sequence[ScriptLine], readers: Sequence[Reader]
) -> AsyncGenerator[tuple[int, Piece], None]:
    """Each piece of a whole script with its speaker, split a little at a time so as not to block the event loop."""
    for index, (speaker, text) in enumerate(lines):
        for start in range(0, len(text), _SLICE_CHARS):
            if index or start:
                await asyncio.sleep(0)
            for piece in readers[speaker].push(text[start : start + _SLICE_CHARS]):
                yield speaker, piece
        for piece in readers[speaker].flush():
            yield speaker, piece


async def _streamed_pieces(text: TextStream, reader: Reader) -> AsyncGenerator[tuple[int, Piece] | None, None]:
    """Each piece of a text that is being written, and None whenever it has caught up with the writer."""
    while (more := await text.get()) is not None:
        for piece in reader.push(more):
            yield 0, piece
        if text.empty():
            yield None
    for piece in reader.flush():
        yield 0, piece


def _size(text: str) -> int:
    """Length in bytes, so that a Chinese character, which takes about three times as long to say, counts as three."""
    return len(text.encode(errors="replace"))
