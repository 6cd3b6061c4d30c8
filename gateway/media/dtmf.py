"""Hears a telephone's keypad in audio. Each key is two tones at once (DTMF, ITU-T Q.23)."""

import numpy as np

KEYS = "123A456B789C*0#D"

_PITCHES_HZ = 697, 770, 852, 941, 1209, 1336, 1477, 1633
_WINDOW_S = 0.016
# Windows overlap by half, so this many fit in the shortest press that must count, of 40 ms.
_WINDOWS_TO_CHANGE = 3
_QUIETEST_LEVEL = 0.005
# Of a window's energy, the two tones hold this much between them, and each holds the lesser share.
_SHARE_OF_BOTH, _SHARE_OF_EACH = 0.8, 0.1


class KeypadDetector:
    """Finds key presses in a stream of telephone audio."""

    def __init__(self, rate: int) -> None:
        self._size = round(_WINDOW_S * rate)
        phases = 2 * np.pi * np.outer(_PITCHES_HZ, np.arange(self._size) / rate)
        self._waves = np.stack([np.cos(phases), np.sin(phases)]).astype(np.float32)
        self._rest = np.zeros(0, np.float32)
        self._held = self._latest = ""
        self._count = 0

    @property
    def hears_key(self) -> bool:
        """Whether a key's tones are sounding now."""
        return bool(self._held or self._latest)

    def push(self, samples: np.ndarray) -> str:
        """Returns the keys that were pressed during these samples."""
        samples, hop, pressed = np.concatenate([self._rest, samples]), self._size // 2, ""
        starts = range(0, len(samples) - self._size + 1, hop)
        self._rest = samples[len(starts) * hop :]
        if not self.hears_key and (not starts or abs(samples).max() < _QUIETEST_LEVEL):
            return ""
        for key in self._keys(
            np.array([samples[start : start + self._size] for start in starts]).reshape(-1, self._size)
        ):
            self._latest, self._count = key, self._count + 1 if key == self._latest else 1
            if self._count == _WINDOWS_TO_CHANGE and key != self._held:
                self._held, pressed = key, pressed + key
        return pressed

    def _keys(self, windows: np.ndarray) -> list[str]:
        """The key that sounds in each window, or an empty string."""
        energies = np.maximum((windows**2).sum(1), self._size * _QUIETEST_LEVEL**2)
        powers = (np.einsum("ws,cps->cwp", windows, self._waves) ** 2).sum(0)
        shares = (powers * (2 / self._size / energies[:, None])).tolist()
        keys = []
        for each in shares:
            row, column = max(each[:4]), max(each[4:])
            is_key = row + column > _SHARE_OF_BOTH and min(row, column) > _SHARE_OF_EACH
            keys.append(KEYS[4 * each.index(row) + each.index(column, 4) - 4] if is_key else "")
        return keys
