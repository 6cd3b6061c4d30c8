"""One utterance: the model's choices so far, and its two branches."""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np
from torch import Tensor

from gateway.broker.messages import Event
from gateway.engine.features import Features
from gateway.engine.pages import BlockTable
from gateway.runners.frame_speech.base import FrameBounds, SpeechStream

Clip = Features[list[int]]
"""A voice's embeddings. Its layout has a stand-in token for each, under which the prefix cache knows the voice."""
Part = list[int] | Clip


class Control(IntEnum):
    """The only tokens that the model chooses among."""

    START = 0
    END = 1
    FRAME = 2
    EOS = 3


class VibeVoiceStream(SpeechStream):
    """One VibeVoice utterance.

    It is itself the branch that has read the prompt. Each START and END counts against its bounds too.
    """

    guidance_scale = 1.3
    solver_steps = 10

    def __init__(self, parts: list[Part], control_ids: list[int], tenant: str, seed: int, bounds: FrameBounds) -> None:
        self._clips: list[tuple[list[int], Clip]] = []
        tokens: list[int] = []
        for part in parts:
            if not isinstance(part, list):
                self._clips.append((list(range(len(tokens), len(tokens) + len(part.layout))), part))
            tokens += part if isinstance(part, list) else part.layout
        super().__init__(tokens, tenant, seed, bounds)
        self.shared_tokens = len(tokens)
        self.choice: Control | None = None
        """The model's latest choice, on which the next step acts."""
        self.unprompted = BlockTable()
        """The guidance branch, which hears only the frames since the latest START."""
        self.segment_start = 0
        """The number of the frame at which the codecs start afresh."""
        self._control_ids = control_ids

    def features(self) -> Iterator[tuple[list[int], Tensor | None]]:
        return ((indexes, clip.value) for indexes, clip in self._clips)

    def unencoded(self) -> Clip | None:
        return next((clip for _, clip in self._clips if clip.value is None), None)

    def reservations(self) -> dict[BlockTable, int]:
        return {self: self.most_positions, self.unprompted: self.bounds.most + 1}

    def record(self, *sampled: np.ndarray) -> list[Event]:
        chosen = self.length - self.prompt_tokens
        self.choice = Control.FRAME if chosen < self.bounds.least else Control(int(sampled[0].argmax()))
        if self.choice is Control.EOS or chosen == self.bounds.most:
            self.was_cut = self.choice is not Control.EOS and chosen > self.bounds.least
            return []
        self.tokens.append(self._control_ids[self.choice])
        if self.choice is Control.FRAME:
            self.unprompted.length += 1
        elif self.choice is Control.START:
            self.unprompted.length = 0
        else:
            self.segment_start = self.frames
        return []
