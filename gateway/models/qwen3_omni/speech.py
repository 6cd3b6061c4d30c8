"""One reply's speech: what the talker has read, and what it reads next."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from gateway.broker.messages import Event
from gateway.models.qwen3_omni.positions import Positions
from gateway.models.qwen3_omni.script import Script
from gateway.runners.frame_speech.base import FrameBounds, SpeechStream

# Five and a half minutes, as in transformers.
MAX_FRAMES = 4096
HEADER_TOKENS = 9

Input = tuple[int, ...]
"""A text token, or a negative number for a file's feature, and then the codes whose embeddings are added to it."""


@dataclass(frozen=True)
class Pace:
    """The most frames that a script gets."""

    frames_per_token: int
    spare_frames: int
    is_exact: bool = False
    """Whether it gets no fewer either."""


# About three times the length of ordinary speech, which stops a talker that never ends by itself.
SLOWEST_PACE = Pace(12, 50)
# For random weights, which would stop at random.
FIXED_PACE = Pace(4, 0, is_exact=True)


@dataclass
class TalkerPrompt:
    """The user's turns of the thinker's prompt, which are all that the talker is shown of it."""

    words: list[int]
    media: list[int]
    """The indexes in `words` of the files' features."""
    sources: list[int]
    """Their indexes in the thinker's prompt."""
    positions: Positions
    reply_opening: list[int]


def talker_prompt(prompt: list[int], files: list[tuple[list[int], np.ndarray | None]], config: Any) -> TalkerPrompt:
    """Extracts the user's turns from the thinker's prompt.

    Each file is the indexes of its features, and their offsets, or None if they count as text does.
    """
    tokens = np.array(prompt)
    starts = np.flatnonzero(tokens == config.im_start_token_id)
    turns = starts[np.searchsorted(starts, np.arange(len(tokens)), side="right") - 1]
    kept = tokens[turns + 1] == config.user_token_id
    index_of = kept.cumsum() - 1
    files = [(indexes, offsets) for indexes, offsets in files if kept[indexes[0]]]
    for indexes, _ in files:
        # A feature's state depends on all that the thinker read before it, and not only on what is kept here.
        tokens[indexes] = -1 - hash(tuple(prompt[: indexes[0] + 1])) % 2**60
    sources = [index for indexes, _ in files for index in indexes]
    positions = Positions((index_of[indexes[0]], offsets) for indexes, offsets in files if offsets is not None)
    return TalkerPrompt(tokens[kept].tolist(), index_of[sources].tolist(), sources, positions, prompt[starts[-1] :][:3])


class Speech(SpeechStream):
    """One reply's stream through the talker.

    Frame n is sampled from token n of the script and the codes of frame n - 1.
    """

    def __init__(self, heard: TalkerPrompt, script: Script, speaker: int, seed: int, tenant: str, talker: Any) -> None:
        super().__init__([], tenant, seed, FrameBounds(0, MAX_FRAMES))
        self.heard, self.script = heard, script
        self.inputs: list[Input] = []
        self.media: Tensor | None = None
        """The inputs at `heard.media`, once the thinker has read its prompt."""
        self.has_stopped = False
        """Whether the talker has drawn the code that ends speech."""
        config = self._config = talker.config
        self._pace, self._lag_samples = talker.pace, talker.vocoder.lag_samples
        codec, pad = config.talker_config, config.tts_pad_token_id
        cues = [codec.codec_nothink_id, codec.codec_think_bos_id, codec.codec_think_eos_id, speaker]
        self._opening: list[Input] = [(word,) for word in heard.words + heard.reply_opening]
        self._opening += [*((pad, cue) for cue in cues), (config.tts_bos_token_id, codec.codec_pad_id)]
        self._last_codes: list[int] | None = [codec.codec_bos_id]

    def features(self) -> list[tuple[list[int], Tensor | None]]:
        return [(self.heard.media, self.media)]

    @property
    def is_cut(self) -> bool:
        """Whether it has reached the most frames that its script allows."""
        most = min(self.bounds.most, self._pace.spare_frames + self._pace.frames_per_token * len(self.script.tokens))
        return self.script.has_words and self.frames >= most

    @property
    def is_finished(self) -> bool:
        return self.has_stopped or self.is_cut or (self.script.is_complete and not self.script.has_words)

    def prepare_frame(self) -> bool:
        """Appends the next frame's input, and says whether a frame can be made.

        The talker waits for text, since padding in its place changes the speech.
        """
        if self.media is None or self.is_finished:
            return False
        script = self.script
        if self._last_codes is not None:
            if self.frames < len(script.tokens):
                word = script.tokens[self.frames]
            elif script.is_complete:
                is_end = self.frames == len(script.tokens)
                word = self._config.tts_eos_token_id if is_end else self._config.tts_pad_token_id
            else:
                return False
            more = [*self._opening, (word, *self._last_codes)]
            self.inputs += more
            self.tokens += map(hash, more)
            self._opening, self._last_codes = [], None
        return True

    def record(self, *sampled: np.ndarray) -> list[Event]:
        codes, samples = sampled
        self.has_stopped = bool(codes[0] == self._config.talker_config.codec_eos_token_id)
        if self.has_stopped:
            return []
        self._last_codes = codes.tolist()
        events = self.accept(samples if self.frames else samples[self._lag_samples :])
        self.was_cut = self.is_cut and not self._pace.is_exact
        return events
