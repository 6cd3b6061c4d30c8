"""One utterance: its rows so far, in the delay pattern, and how much of them has been decoded.

A row is a text id and one code from each codebook. Row n holds frame n - k in codebook k, so a frame is complete
only once as many rows as there are codebooks have been written, and so many must follow the last frame's first code.

To keep a speaker, an utterance begins with earlier frames, as in the maker's continuation mode: their rows up to the
last frame's first code are given, and the model goes on from there. Only the new frames are decoded.
"""

import numpy as np

from gateway.broker.messages import Audio, EarlierSpeech, Event
from gateway.engine.noise import as_int64
from gateway.media.pcm import to_pcm16
from gateway.models.moss.codec import LONG_CHUNK_FRAMES, SHORT_CHUNK_FRAMES, Chunk
from gateway.models.moss.config import LanguageConfig
from gateway.runners.frame_speech.base import FrameBounds, SpeechStream

# -50 dB of full scale.
_SILENT_PEAK = 0.003
_MAX_TRIES = 2
# Three seconds. Until there is that much to go on from, each utterance is added to it.
_ENOUGH_FRAMES = 38


class MossStream(SpeechStream):
    """One MOSS utterance: its rows of codes in the delay pattern, and how many frames have been decoded."""

    # A reused prefix rounds differently, and a repeated seed would give another voice.
    shared_tokens = 0

    def __init__(
        self,
        config: LanguageConfig,
        prompt: list[int],
        seed: int,
        bounds: FrameBounds,
        text: str = "",
        earlier_codes: bytes = b"",
    ) -> None:
        """`text` is all that the prompt asks for, including what `earlier_codes` say."""
        super().__init__(prompt, "", seed, bounds)
        self.tries = 0
        self._config = config
        self._text = text
        self._earlier = np.frombuffer(earlier_codes, "<i2").reshape(-1, config.n_vq)
        self._begin()

    def _begin(self) -> None:
        """Resets the stream to its prompt, for a new try."""
        config = self._config
        self.tries += 1
        self.tokens = [*self.tokens[: self.prompt_tokens], config.audio_start_token_id]
        self.rows = [np.array([token, *[config.audio_vocab_size] * config.n_vq]) for token in self.tokens]
        self.frames = self.written = self._due_frames = 0
        self.total_frames: int | None = None
        """How many there will be, once the model has chosen to end."""
        self.used_codes = np.zeros((2, config.audio_vocab_size + 1), bool)
        """For the repetition penalty. The first codebook has a history of its own, and the others share one."""
        self._unsent = b""
        given = np.full((len(self._earlier), 1 + config.n_vq), config.audio_vocab_size)
        given[:, 0] = config.audio_assistant_gen_slot_token_id
        for codebook in range(min(config.n_vq, len(given))):
            given[codebook:, 1 + codebook] = self._earlier[: len(given) - codebook, codebook]
        self.used_codes[0, given[:, 1]] = self.used_codes[1, given[:, 2:]] = True
        self.tokens += given[:, 0].tolist()
        self.rows.extend(given)

    @property
    def complete_frames(self) -> int:
        """How many frames have a code from every codebook."""
        return max(0, self.written - self._config.n_vq + 1)

    @property
    def is_finished(self) -> bool:
        return self.frames == self.total_frames

    @property
    def most_positions(self) -> int:
        return super().most_positions + len(self._earlier) + self._config.n_vq

    def record(self, *sampled: np.ndarray) -> list[Event]:
        """Adds a row from the codes that were sampled. Those outside the utterance stay padding."""
        config, wants_to_end, codes = self._config, sampled[0][0], sampled[0][1:]
        self.written += 1
        if self.total_frames is None and self.written >= (self.bounds.least if wants_to_end else self.bounds.most):
            self.total_frames, self.was_cut = self.written, not wants_to_end
        row = np.full(1 + config.n_vq, config.audio_vocab_size)
        is_ending = self.total_frames is not None
        row[0] = config.audio_assistant_delay_slot_token_id if is_ending else config.audio_assistant_gen_slot_token_id
        first, end = self.written - (self.total_frames or self.written), len(self._earlier) + self.written
        row[1 + first : 1 + end] = codes[first:end]
        self.used_codes[0, row[1]] = self.used_codes[1, row[2:]] = True
        self.rows.append(row)
        if self.complete_frames != self.total_frames:
            self.tokens.append(int(row[0]))
        return []

    def frame_codes(self, start: int, count: int) -> np.ndarray:
        """The codes of some frames, (count, codebooks), with the delay removed.

        The earlier frames come before frame 0.
        """
        rows = np.array(self.rows[self.prompt_tokens + 1 + len(self._earlier) + start :])
        codebooks = np.arange(self._config.n_vq)
        return rows[np.arange(count)[:, None] + codebooks, 1 + codebooks]

    def due_chunk(self) -> Chunk | None:
        """The frames to decode now, if enough are complete.

        The first frames leave at once. Longer chunks cost far less, and begin once the listener can wait for one.
        """
        done = self.frames
        self._due_frames = min(self.complete_frames - done, LONG_CHUNK_FRAMES)
        wanted = LONG_CHUNK_FRAMES if done >= 2 * LONG_CHUNK_FRAMES else min(SHORT_CHUNK_FRAMES, 1 + done // 2)
        if self._due_frames < (1 if self.complete_frames == self.total_frames else wanted):
            return None
        return Chunk(self.slot, done, self.frame_codes(done, self._due_frames))

    def accept(self, samples: np.ndarray) -> list[Event]:
        """Takes decoded samples.

        Audio is held back until some of it can be heard, so that a silent try can be dropped unnoticed.
        """
        self.frames += self._due_frames
        self._unsent += to_pcm16(samples)
        self.is_audible = self.is_audible or bool(np.abs(samples).max() > _SILENT_PEAK)
        if not self.is_audible:
            return []
        pcm, self._unsent = self._unsent, b""
        return [Audio(pcm)]

    def to_continue_from(self) -> EarlierSpeech | None:
        """The text and codes that a later utterance begins with, to keep this speaker.

        Later utterances all go on from the first, so that the voice does not drift.
        """
        if (earlier := len(self._earlier)) >= _ENOUGH_FRAMES:
            return None
        return EarlierSpeech(self._text, self.frame_codes(-earlier, earlier + self.frames).astype("<i2").tobytes())

    def restart(self) -> bool:
        if self.tries == _MAX_TRIES:
            return False
        self.seed = as_int64(self.seed + 1)
        self._begin()
        return True
