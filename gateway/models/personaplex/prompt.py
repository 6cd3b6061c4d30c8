"""Lays out a call's prompt: the voice, a gap, the role, and another gap.

The model reads columns, not frames. A column has the text and each side's first code from its own frame, and the
other codes from the frame before.
"""

import hashlib
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from gateway.broker.messages import Converse
from gateway.engine.features import Features
from gateway.models.personaplex.config import CODEBOOKS, PAD, STREAMS, Sizes
from gateway.models.personaplex.tokenizer import Tokenizer
from gateway.runners.base import TaskError
from gateway.runners.duplex import DuplexSequence

_GAP_FRAMES = 6
_TEXT_TEMPERATURE, _AUDIO_TEMPERATURE = 0.7, 0.8
# Far more than any role that fits has, so that a huge one is refused without being tokenised.
_MAX_ROLE_CHARS = 50_000
_TAG = "<system>"
_DEFAULT_ROLE = "You enjoy having a good conversation."
_DELAYED = ~np.isin(np.arange(STREAMS), [0, 1, 1 + CODEBOOKS])


@dataclass(frozen=True)
class VoicePrompt:
    """The start of a prompt, which sets the voice: stored embeddings, columns of ids, or both."""

    embeddings: Tensor | None
    """Stands for the columns before `columns`, whose ids a published voice does not keep."""
    columns: np.ndarray
    last_frame: np.ndarray
    """Only its delayed streams are read."""

    @classmethod
    def from_codes(cls, codes: np.ndarray, sizes: Sizes) -> "VoicePrompt":
        start = [sizes.text_vocabulary] + [sizes.codebook_size] * (STREAMS - 1)
        # The start ids take the place of the first frame, as they did in training.
        frames = np.array([start, start, *([PAD, *frame, *sizes.sine] for frame in codes[1:])])
        return cls(None, _columns(frames), frames[-1])

    @property
    def embedded(self) -> int:
        """How many of its frames are given as embeddings."""
        return 0 if self.embeddings is None else len(self.embeddings)

    @property
    def frames(self) -> int:
        return self.embedded + len(self.columns)

    def with_role(self, role: list[int], sizes: Sizes) -> np.ndarray:
        """All of the prompt's columns that come after `embeddings`."""
        gap = [PAD] * _GAP_FRAMES
        frames = np.array([self.last_frame, *([text, *sizes.silence, *sizes.sine] for text in [*gap, *role, *gap])])
        return np.concatenate([self.columns, _columns(frames)])


class PersonaPlexSequence(DuplexSequence):
    """One call: its voice and role, and the column of ids that its next tick reads."""

    def __init__(
        self, task: Converse, tenant: str, voice: str | Features[int], voice_frames: int, role: list[int], sizes: Sizes
    ) -> None:
        name = f"voice:{task.voice}" if isinstance(task.voice, str) else task.voice.digest
        mark = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], signed=True)
        # The prompt's last column is left for the first tick.
        tokens = [mark] * voice_frames + [PAD] * _GAP_FRAMES + role + [PAD] * (_GAP_FRAMES - 1)
        super().__init__(tokens, tenant, task, voice)
        self.role = role
        self.temperatures = _TEXT_TEMPERATURE * task.temperature, _AUDIO_TEMPERATURE * task.temperature
        self.column = np.array([PAD, *sizes.silence, *sizes.sine])
        """What the next tick reads."""
        self._last_heard = np.array(sizes.sine)

    def advance(self, spoken: np.ndarray, heard: np.ndarray) -> None:
        """Takes a tick's text id and codes, and the codes of what it heard."""
        self.column = np.concatenate([spoken, heard[:1], self._last_heard[1:]])
        self._last_heard = heard


def encode_role(role: str, tokenizer: Tokenizer, voice_frames: int, window_frames: int) -> list[int]:
    """The role's token ids. Raises unless they leave half of the window for the conversation."""
    tokens = tokenizer.encode(tagged(role[:_MAX_ROLE_CHARS]))
    room = window_frames // 2 - voice_frames - (2 * _GAP_FRAMES - 1)
    if len(tokens) > room or len(role) > _MAX_ROLE_CHARS:
        message = f"The instructions are too long: beside this voice, the model has room for {max(0, room)} tokens."
        raise TaskError(message, "context_length_exceeded", "instructions")
    return tokens


def _columns(frames: np.ndarray) -> np.ndarray:
    """Applies the codebooks' delay: one column of the model's input for each frame but the first."""
    return np.where(_DELAYED, frames[:-1], frames[1:])


def tagged(role: str) -> str:
    """The role between its two tags. They are spelt in ordinary pieces, so any inside the role are spelt otherwise."""
    role = role.strip()
    if role.startswith(_TAG) and role.endswith(_TAG):
        role = role.removeprefix(_TAG).removesuffix(_TAG).strip()
    return f"{_TAG} {role.replace(_TAG, '< system >') or _DEFAULT_ROLE} {_TAG}"
