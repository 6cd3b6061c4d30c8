"""What a family brings: a stream, which is one utterance on the host, and a network, which steps many on the device."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from gateway.broker.messages import Audio, EarlierSpeech, Event
from gateway.engine.batcher import Sequence
from gateway.engine.features import Features
from gateway.engine.noise import as_int64
from gateway.engine.pages import BlockTable, KVPool
from gateway.engine.slots import PADDING_SLOT
from gateway.media.pcm import to_pcm16


class FrameBounds(NamedTuple):
    """How long an utterance may be. Unbounded, these models now and then stop at once, or never."""

    least: int
    most: int


class SpeechStream(Sequence, ABC):
    """One utterance that a model makes frame by frame: its prompt, its length so far, and how it ends."""

    def __init__(self, prompt: list[int], tenant: str, seed: int, bounds: FrameBounds) -> None:
        super().__init__(prompt, tenant)
        self.prompt_tokens = len(prompt)
        self.seed = as_int64(seed)
        self.bounds = bounds
        self.slot = PADDING_SLOT
        self.frames = 0
        """How many have been decoded."""
        self.is_audible = False
        self.was_cut = False

    @property
    def is_finished(self) -> bool:
        return not self.pending

    @property
    def most_positions(self) -> int:
        """The most KV positions that the utterance can come to need."""
        return self.prompt_tokens + self.bounds.most

    @abstractmethod
    def record(self, *sampled: np.ndarray) -> list[Event]:
        """Takes its row of each tensor that the network sampled, and appends its next token unless it ends here."""

    def accept(self, samples: np.ndarray) -> list[Event]:
        """Takes the samples that the network decoded, and returns the events to send."""
        self.frames += 1
        self.is_audible = True
        return [Audio(to_pcm16(samples))]

    def reservations(self) -> dict[BlockTable, int]:
        """The positions to hold from the start, where lost pages could not be recomputed."""
        return {}

    def unencoded(self) -> Features | None:
        """A recording in its prompt that has yet to be encoded."""
        return None

    def to_continue_from(self) -> EarlierSpeech | None:
        """Once it has ended: what a later stream needs to keep its speaker, if the model has no other way to."""
        return None

    def restart(self) -> bool:
        """After it made no sound: whether it has begun another try."""
        return False


Stream = TypeVar("Stream", bound=SpeechStream)


class FrameNetwork(ABC, Generic[Stream]):
    """A speech model that makes a frame for many streams in each step.

    The methods queue work on the device, and never wait for it.
    """

    pool: KVPool
    max_streams: int
    context_tokens: int

    @abstractmethod
    def capture(self) -> None: ...

    @abstractmethod
    def forward(self, counts: Mapping[Stream, int]) -> Tensor:
        """Runs the layers. Returns a state for each stream that has no token pending afterwards."""

    @abstractmethod
    def sample(self, states: Tensor, streams: list[Stream]) -> list[Tensor]:
        """Samples what those streams say next from their hidden states. Each tensor has a row for each stream."""

    def decode(self, streams: list[Stream]) -> dict[Stream, Tensor]:
        """The audio of the frames that are due, which earlier steps sampled."""
        return {}
