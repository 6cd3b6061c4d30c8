"""Tells channels that carry one sound from those that each carry their own, such as the two sides of a call."""

from itertools import combinations

import numpy as np

_FRAME_S = 0.04
# A frame counts if it is within this of the block's loudest, and above the hiss of 16 bits.
_ACTIVE_DB, _FLOOR_DB = 25, -85
# No pair of microphones in one room differs this much, in this share of the frames.
_ONE_SIDED_DB, _ONE_SIDED_SHARE = 22, 0.1
# A channel that stays this far below another holds only its echo, which may come this many frames late.
_ECHO_DB, _ECHO_FRAMES = 20, 8
# Two voices that talk at once correlate by up to about 0.25, by chance.
_SAME_WAVE, _MAX_LAG_S = 0.4, 0.05
# Over a few frames, chance gives more.
_SAME_WAVE_BRIEFLY, _MIN_SHARED_FRAMES = 0.8, 4
_SAME_RHYTHM = 0.8
# The correlation below which two channels are taken to carry the same sound with opposite signs.
_OPPOSED = -0.5


def to_mono(channels: np.ndarray) -> np.ndarray:
    """Mixes (channels, samples) down to one channel.

    A channel that is wired the other way round from the loudest is turned over, or the two would cancel.
    """
    if len(channels) == 1:
        return channels[0]
    centred = channels - channels.mean(1, keepdims=True)
    energies = np.einsum("ij,ij->i", centred, centred)
    loudest = energies.argmax()
    is_opposed = np.einsum("ij,j->i", centred, centred[loudest]) < _OPPOSED * np.sqrt(energies * energies[loudest])
    # The first channel keeps its sign, so that the mix keeps its own from block to block.
    return (
        np.where((is_opposed != is_opposed[0])[:, None], -channels, channels) if is_opposed.any() else channels
    ).mean(0)


class SideSplitter:
    """Keeps a recording's channels apart while they carry different sounds, and mixes them while they do not."""

    def __init__(self, rate: int) -> None:
        self._rate, self._frame = rate, round(rate * _FRAME_S)
        self._apart: set[tuple[int, int]] = set()
        self._has_sides = False
        self._earlier_db: np.ndarray | None = None

    def push(self, channels: np.ndarray) -> np.ndarray:
        """From (channels, samples) to one row, or from the first block that has sides, a row for each channel.

        Channels that are mixed are in the row of the first of them, and the others' rows are silent.
        """
        count, frames = len(channels), channels.shape[1] // self._frame
        if count > 1 and frames:
            framed = channels[:, : frames * self._frame].reshape(count, frames, -1)
            levels_db = 10 * np.log10(framed.var(2) + 1e-12)
            peaks_db = self._peaks_db(levels_db)
            for first, second in combinations(range(count), 2):
                self._compare_pair(first, second, channels, levels_db, peaks_db)
        self._has_sides |= bool(self._apart)
        if not self._has_sides:
            return to_mono(channels)[None]
        rows = [next(row for row in range(count) if (row, each) not in self._apart) for each in range(count)]
        sides = np.zeros_like(channels)
        for row in set(rows):
            members = np.equal(rows, row)
            sides[row] = to_mono(channels[members])
            if frames:
                is_echo = peaks_db[members].max(0) < peaks_db.max(0) - _ECHO_DB
                sides[row, is_echo[np.minimum(np.arange(sides.shape[1]) // self._frame, frames - 1)]] = 0
        return sides

    def _peaks_db(self, levels_db: np.ndarray) -> np.ndarray:
        """For each frame, the level of the loudest one near it."""
        silence = np.full((len(levels_db), _ECHO_FRAMES), -120.0)
        known = np.hstack([silence if self._earlier_db is None else self._earlier_db, levels_db])
        self._earlier_db = known[:, -_ECHO_FRAMES:]
        return np.lib.stride_tricks.sliding_window_view(np.hstack([known, silence]), 2 * _ECHO_FRAMES + 1, 1).max(2)

    def _compare_pair(
        self, first: int, second: int, channels: np.ndarray, levels_db: np.ndarray, peaks_db: np.ndarray
    ) -> None:
        """Decides whether two channels carry the same sound.

        Where a block does not show, as in a pause, they stay as they were.
        """
        pair = [first, second]
        louder_db = levels_db[pair].max(0)
        is_active = louder_db > max(_FLOOR_DB, louder_db.max() - _ACTIVE_DB)
        if not is_active.any():
            return
        is_one_sided = np.abs(levels_db[first] - levels_db[second]) > _ONE_SIDED_DB
        if is_one_sided[is_active].mean() >= _ONE_SIDED_SHARE:
            is_alone = (np.abs(peaks_db[first] - peaks_db[second])[is_active] > _ECHO_DB).all()
            is_apart = is_alone or not self._share_a_sound(channels[pair], is_active & ~is_one_sided)
        elif (first, second) in self._apart:
            is_apart = _pearson(*levels_db[pair]) < _SAME_RHYTHM and self._correlation(channels[pair]) < _SAME_WAVE
        else:
            return
        (self._apart.add if is_apart else self._apart.discard)((first, second))

    def _share_a_sound(self, pair: np.ndarray, in_both: np.ndarray) -> bool:
        """Whether two channels hold the same waveform. A loud sound on one may hide that the frames `in_both` do."""
        if self._correlation(pair) >= _SAME_WAVE:
            return True
        shared = pair[:, np.flatnonzero(np.repeat(in_both, self._frame))]
        return in_both.sum() >= _MIN_SHARED_FRAMES and self._correlation(shared) >= _SAME_WAVE_BRIEFLY

    def _correlation(self, pair: np.ndarray) -> float:
        """Two channels' correlation at the delay that fits best, since codecs or microphones' distances may differ."""
        lag = round(self._rate * _MAX_LAG_S)
        centred = pair - pair.mean(1, keepdims=True)
        first, second = np.fft.rfft(centred, 1 << (pair.shape[1] + lag).bit_length())
        by_lag = np.roll(np.fft.irfft(first * second.conj()), lag)[: 2 * lag + 1]
        return float(np.abs(by_lag).max() / (np.linalg.norm(centred, axis=1).prod() + 1e-12))


def _pearson(first: np.ndarray, second: np.ndarray) -> float:
    """The correlation coefficient of two series."""
    first, second = first - first.mean(), second - second.mean()
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-12))
