"""Rotary positions on three axes: time, row and column. Text and sound advance all three together."""

from collections.abc import Iterable

import numpy as np


def grid_offsets(times: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """The three-axis positions, (tokens, 3), of pictures at `times`, which are in positions and need not be whole."""
    return np.stack(np.meshgrid(times, np.arange(rows), np.arange(columns), indexing="ij"), -1).reshape(-1, 3)


def line_offsets(count: int) -> np.ndarray:
    """The three-axis positions of `count` tokens of text or sound, which advance on all axes together."""
    return np.arange(count, dtype=float)[:, None].repeat(3, 1)


class Positions:
    """The three-axis rotary positions of one sequence, however far it grows."""

    def __init__(self, files: Iterable[tuple[int, np.ndarray]]) -> None:
        """Each file is the index of its first feature, and its features' offsets from that one's position."""
        parts, end, self._shift = [line_offsets(0)], 0, 0.0
        for start, offsets in files:
            parts += [line_offsets(start - end) + end + self._shift, offsets + start + self._shift]
            end = start + len(offsets)
            self._shift = parts[-1][-1].max() + 1 - end
        self._to_last_file = np.concatenate(parts)

    def take(self, start: int, count: int) -> np.ndarray:
        """The positions of `count` tokens from index `start`."""
        positions, known = line_offsets(count) + start + self._shift, self._to_last_file[start : start + count]
        positions[: len(known)] = known
        return positions
