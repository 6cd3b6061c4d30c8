"""Automatic gain for the voice detector, which misses speech that is very quiet."""

import numpy as np

from gateway.media.vad import FRAME_SAMPLES, RATE

_TARGET_DB = -26.0
_MAX_GAIN_DB = 50.0
# Fast enough to catch a quiet speaker who answers a loud one, slow enough to keep the rhythm of syllables.
_RELEASE_DB_PER_FRAME = 40 * FRAME_SAMPLES / RATE


class AutomaticGain:
    """Raises quiet passages of one stream towards an ordinary speaking level, and leaves loud ones alone."""

    def __init__(self) -> None:
        self._envelope_db = _TARGET_DB - _MAX_GAIN_DB

    def push(self, samples: np.ndarray) -> np.ndarray:
        """Takes and returns a whole number of the detector's frames."""
        frames = samples.reshape(-1, FRAME_SAMPLES)
        # A constant offset would pass for loudness and then be amplified.
        frames = frames - frames.mean(axis=1, keepdims=True)
        levels_db = 10 * np.log10(np.square(frames).mean(axis=1) + 1e-12)
        gains_db = np.empty_like(levels_db)
        for index, level_db in enumerate(levels_db.tolist()):
            self._envelope_db = max(level_db, self._envelope_db - _RELEASE_DB_PER_FRAME)
            gains_db[index] = _TARGET_DB - self._envelope_db
        return (frames * 10 ** (np.clip(gains_db, 0, _MAX_GAIN_DB)[:, None] / 20)).reshape(-1)
