"""What a family gives the transcription runner.

It writes one clip's transcription as a generator, which yields wherever the clip needs the network: an `Encode`, a
`Decode`, or None just to end a step. The runner batches those of many clips, and resumes each with its result.
"""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from gateway.broker.messages import Event, Partial, Transcribe
from gateway.engine.slots import PADDING_SLOT
from gateway.media.pcm import from_pcm16

WINDOW_S = 30


class Encode(NamedTuple):
    features: Tensor


class Decode(NamedTuple):
    state: Any
    tokens: int = 1
    """How many tokens the decoder has to read."""


Result = TypeVar("Result")
Work = Generator[Encode | Decode | None, Any, Result]


class Clip:
    """At most `WINDOW_S` of audio, and the events that have yet to be sent for it."""

    def __init__(self, task: Transcribe) -> None:
        self.task = task
        self.samples = from_pcm16(task.pcm)
        self.slot = PADDING_SLOT
        self.events: list[Event] = []
        self._utf8 = codecs.getincrementaldecoder("utf-8")("ignore")

    def stream(self, piece: bytes) -> None:
        if text := self._utf8.decode(piece):
            self.events.append(Partial(text))


class Transcriber(ABC):
    languages: dict[str, str]
    """English names by code."""
    encoder_batch: int
    """How many clips are worth encoding together."""

    @abstractmethod
    def transcribe(self, clip: Clip, has_speech: bool) -> Work[None]:
        """Raises `TaskError` at once for a bad task. The work ends with a `Transcript` and a `Done` event."""

    @abstractmethod
    def encode(self, features: list[Tensor]) -> Generator[None, None, list[Tensor]]:
        """Yields now and then, to keep steps short."""

    @abstractmethod
    def decode(self, states: list[Any]) -> list[Any]:
        """Advances each by a token."""

    @abstractmethod
    def capture(self) -> None:
        """From now on, replays the decoder."""
