"""What a family gives the transcription runner.

It writes one clip's transcription as a generator, which yields wherever the clip needs the network: an `Encode`, a
`Decode`, or None just to end a step. The runner batches those of many clips, and resumes each with its result.
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import msgspec
import numpy as np
import torch
from torch import Tensor

from gateway.broker.messages import Transcribe
from gateway.engine.linear import Precision
from gateway.media.vad import RATE
from gateway.runners.base import ModelSpec

WINDOW_S = 30
MOST_CLIPS = 16
"""More than this many at once make a step longer and no cheaper."""

Span = tuple[float, float]
"""A start and an end, in seconds."""


class TranscriptionOptions(msgspec.Struct, forbid_unknown_fields=True):
    precision: Precision = "auto"
    fallback: bool | None = None
    """Whether a doubtful result, or speech that a result leaves out, is decoded again."""
    max_jobs: Annotated[int, msgspec.Meta(ge=1)] | None = None

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        """The model's settings, with what was left out chosen to suit the device."""
        options = spec.read_options(cls)
        has_kernels = spec.device == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        if options.precision == "auto" and has_kernels and spec.random_weights != "tiny":
            options.precision = "int8"
        if options.fallback is None:
            options.fallback = not spec.random_weights  # Retrying all their results would distort a load test.
        return options


class Encode(NamedTuple):
    """A clip's request to have its features run through the encoder."""

    features: Tensor
    """(bands, frames), at 100 frames a second."""


class Decode(NamedTuple):
    """A clip's request for one step of the decoder, which reads that many tokens."""

    state: Any
    tokens: int = 1
    """How many tokens the decoder has to read."""


Result = TypeVar("Result")
Work = Generator[Encode | Decode | None, Any, Result]


@dataclass(frozen=True)
class Clip:
    """At most `WINDOW_S` of 16 kHz audio."""

    task: Transcribe
    samples: np.ndarray
    speech: list[Span]
    """Where the voice detector hears speech."""
    slot: int

    @property
    def duration_s(self) -> float:
        return len(self.samples) / RATE

    def part(self, start_s: float, end_s: float, **changes: Any) -> "Clip":
        """A stretch of the clip, with times from its own start, and `changes` to its task."""
        speech = [(max(start, start_s) - start_s, min(end, end_s) - start_s) for start, end in self.speech]
        samples = self.samples[round(start_s * RATE) : round(end_s * RATE)]
        task = msgspec.structs.replace(self.task, **changes)
        return Clip(task, samples, [(start, end) for start, end in speech if start < end], self.slot)


@dataclass
class TimedToken:
    id: int
    piece: bytes
    """Its text, which may begin or end in the middle of a character."""
    logprob: float
    start_s: float = 0.0
    end_s: float = 0.0


@dataclass(eq=False)
class Hypothesis:
    """What one pass of a model made of a clip."""

    language: str = ""
    no_speech_prob: float = 0.0
    temperature: float = 0.0
    tokens: list[TimedToken] = field(default_factory=list)
    prompt_tokens: int = 0
    end_logprob: float | None = None
    """For a model that has a token to end its text, and came to it."""
    is_cut: bool = False
    """Whether decoding had to be stopped."""
    language_changes_s: list[float] = field(default_factory=list)
    """In place of tokens, from a model that writes one language at a time: where the clip has to be divided."""

    @property
    def avg_logprob(self) -> float:
        logprobs = [token.logprob for token in self.tokens] + ([] if self.end_logprob is None else [self.end_logprob])
        return sum(logprobs) / max(1, len(logprobs))

    @property
    def compression_ratio(self) -> float:
        text = b"".join(token.piece for token in self.tokens)
        return len(text) / len(zlib.compress(text))


class Transcriber(ABC):
    """What a speech recognition family implements for `TranscriptionRunner`."""

    languages: dict[str, str]
    """English names by code."""
    translates = False
    device: torch.device
    least_fill = 1.0
    """Clips are encoded together only if the shortest is this share of the longest."""

    def check(self, task: Transcribe) -> None:  # noqa: B027
        """Raises `TaskError` for a task that only the family can tell is bad."""

    @abstractmethod
    def transcribe(self, clip: Clip) -> Work[Hypothesis]:
        """One pass over the clip.

        It may leave speech out. The runner finds that by the tokens' times, and asks again for the rest.
        """

    @abstractmethod
    def encode(self, features: list[Tensor]) -> Generator[None, None, list[Tensor]]:
        """Runs the encoder on a batch of clips. Yields now and then, to keep steps short."""

    @abstractmethod
    def decode(self, states: list[Any]) -> list[Any]:
        """Runs one step of the decoder, and returns a result for each state."""

    @abstractmethod
    def capture(self) -> None:
        """From now on, replays the decoder."""
