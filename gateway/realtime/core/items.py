"""The things that a conversation is made of."""

import asyncio
from dataclasses import dataclass, field
from typing import Literal

import regex

from gateway.broker.messages import Logprob, Media
from gateway.errors import ApiError
from gateway.ids import new_id
from gateway.pipelines.speech.timing import WordEnd
from gateway.text.words import ends_sentence

Status = Literal["completed", "incomplete", "in_progress"]

# An ordinary pace, for words whose times are not known.
_CHARS_PER_S = 15
_SLOW_TO_SAY = r"\p{Han}\p{Hiragana}\p{Katakana}"
_WORD = regex.compile(r"[^\s。！？]+[。！？]*")
_WORD_END = regex.compile(rf"(?r)[{_SLOW_TO_SAY}]|\S(?=\s)")


@dataclass(eq=False)
class Utterance:
    """Something that the caller said. Only the recognizer writes to it, as the transcript comes."""

    seconds: float
    held_bytes: int = 0
    """The size of its audio, which is let go once it is transcribed, unless the chat model hears."""
    started_at: float = 0.0
    recording: Media | None = None
    pieces: list[str] = field(default_factory=list)
    """The transcript so far, after any captions."""
    transcript: str | None = None
    language: str = ""
    has_words: bool = False
    """False for a noise, even one that the transcriber has given a name, such as "(coughs)"."""
    transcribed_at: float | None = None
    logprobs: list[Logprob] = field(default_factory=list)
    error: ApiError | None = None
    """Why there is no transcript."""
    wait_ms: int | None = None
    """How long a pause after it must last to end the turn, once `semantic_vad` has judged it."""
    recorded: asyncio.Event = field(default_factory=asyncio.Event)
    done: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(frozen=True)
class Turn:
    """A committed utterance, with the times when its last speech arrived and when it was found to be over."""

    utterance: Utterance
    spoke_at: float
    ended_at: float


class SpokenText:
    """A spoken reply's text, and how much of it has been said by any moment of its audio."""

    def __init__(self, speed: float = 1.0) -> None:
        self.written = ""
        """All that the model has written, which runs ahead of the audio."""
        self.sent = 0
        """How much of that the client has been sent."""
        self.audio_s = 0.0
        self.word_ends: list[WordEnd] = []
        """Times go back where a retry repeats a sentence, and then the later entries hold."""
        self.interrupted_s: float | None = None
        """How much of the audio had played when the caller cut in, if they did."""
        self._chars_per_s = _CHARS_PER_S * speed
        self._heard: int | None = None
        self.is_complete = False

    @property
    def transcript(self) -> str:
        """The words that the caller has heard, or will."""
        return self.written[: self.sent][: self._heard]

    def complete(self) -> None:
        """Notes that all of the text has its audio."""
        self.is_complete = True

    def cut_sentence_start(self) -> int:
        """Where in the text the sentence starts during which the caller cut in."""
        heard = self.said_by(self.interrupted_s or 0.0) if self._heard is None else self._heard
        ends = [word.end() for word in _WORD.finditer(self.written, 0, heard) if ends_sentence(word[0])]
        return ends[-1] if ends else 0

    def truncate(self, audio_s: float) -> None:
        """Cuts the transcript to the words that were heard by `audio_s`."""
        heard = min(self.said_by(audio_s), self.sent)
        self._heard = heard if self._heard is None else min(self._heard, heard)

    def said_by(self, audio_s: float) -> int:
        """How many characters of the text, in whole words, had been said by that moment of the audio."""
        if self.is_complete and audio_s >= self.audio_s:
            return len(self.written)
        count = len(self.word_ends)
        while count and self.word_ends[count - 1].audio_s > audio_s:
            count -= 1
        last = self.word_ends[count - 1] if count else WordEnd(0, 0)
        pace = self._chars_per_s
        if count < len(self.word_ends):
            following = self.word_ends[count]
            pace = (following.text_offset - last.text_offset) / (following.audio_s - last.audio_s or 1)
        elif self.is_complete:
            pace = (len(self.written) - last.text_offset) / (self.audio_s - last.audio_s)
        # Between two known times this only finds a word in a script that has no spaces.
        reached = last.text_offset + int((audio_s - last.audio_s) * pace)
        word = _WORD_END.search(self.written, last.text_offset, reached)
        return word.end() if word else last.text_offset


Part = str | Media | Utterance | SpokenText


@dataclass(eq=False)
class MessageItem:
    role: Literal["user", "assistant", "system"]
    parts: list[Part]
    id: str = field(default_factory=lambda: new_id("item_"))
    status: Status = "completed"
    idle: bool = False
    """Whether it holds only the silence that set off the idle timeout."""


@dataclass(eq=False)
class FunctionCall:
    name: str
    arguments: str = ""
    call_id: str = field(default_factory=lambda: new_id("call_"))
    id: str = field(default_factory=lambda: new_id("item_"))
    status: Status = "completed"


@dataclass(eq=False)
class FunctionOutput:
    call_id: str
    output: str
    id: str = field(default_factory=lambda: new_id("item_"))
    status: Status = "completed"


Item = MessageItem | FunctionCall | FunctionOutput


def size_bytes(item: Item) -> int:
    """Roughly the memory that an item holds for as long as it is in the conversation."""
    if isinstance(item, MessageItem):
        return sum(map(_part_bytes, item.parts))
    return len(item.arguments if isinstance(item, FunctionCall) else item.output)


def _part_bytes(part: Part) -> int:
    if isinstance(part, Utterance):
        return len(part.recording.data if part.recording else part.transcript or "")
    return len(part if isinstance(part, str) else part.data if isinstance(part, Media) else part.written)
