"""Makes a voice's raw samples fit to be joined to other pieces: levelled, trimmed, faded, at 24 kHz."""

import numpy as np
import regex

from gateway.media.pcm import OUTPUT_RATE, Resampler

_TARGET_RMS = 0.1
_KNEE, _CEILING = 0.7, 0.95
_AUDIBLE = 0.01
# Kept around the audible part, for the soft start and end of a word. The fades happen within it.
_LEAD = OUTPUT_RATE * 10 // 1000
_TAIL = OUTPUT_RATE * 30 // 1000
_FADE_IN = np.linspace(0, 1, _LEAD // 2, dtype=np.float32)

_LAST_MARK = regex.compile(r"([\p{Terminal_Punctuation}…—–])[^\w\p{Terminal_Punctuation}…—–]*", regex.REVERSE)
_SENTENCE_MARK = regex.compile(r"[\p{Sentence_Terminal}…]")
SENTENCE_PAUSE_S = 0.3
_CLAUSE_PAUSE_S = 0.15


def pause_after_s(text: str) -> float:
    """How long a pause the text's last punctuation mark calls for."""
    if not (last := _LAST_MARK.match(text)):
        return 0
    return SENTENCE_PAUSE_S if _SENTENCE_MARK.match(last[1]) else _CLAUSE_PAUSE_S


def gain_for(speech: np.ndarray) -> float:
    """The gain that brings a voice to the common level, from a sample of it. Pauses do not count."""
    powers = np.square(speech[: len(speech) // 512 * 512]).reshape(-1, 512).mean(axis=1)
    rms = np.sqrt(powers[powers >= powers.max() / 1000].mean())
    return float(_TARGET_RMS / max(rms, _TARGET_RMS / 10))


class Postprocessor:
    """Resamples, levels, trims and fades one piece of speech.

    The result does not depend on how its samples are divided.
    """

    def __init__(self, rate: int, gain: float) -> None:
        self._resampler = Resampler(rate, OUTPUT_RATE, low_delay=False)
        self._gain = gain
        self._held = np.zeros(0, np.float32)
        self._started = False
        self.trimmed_s = 0.0
        """How much was cut from the start. Final once any samples have come out."""

    def push(self, samples: np.ndarray) -> np.ndarray:
        return self._release(self._resampler.push(samples))

    def flush(self) -> np.ndarray:
        samples = self._release(self._resampler.flush())
        tail = self._held[: _TAIL if self._started else 0]
        return np.concatenate([samples, tail * np.linspace(1, 0, len(tail), dtype=np.float32)])

    def _release(self, samples: np.ndarray) -> np.ndarray:
        """Returns the samples that are safe to send.

        Leading silence is cut, and what may be trailing silence is held.
        """
        held = np.concatenate([self._held, _limit(samples * self._gain)])
        audible = np.flatnonzero(np.abs(held) > _AUDIBLE)
        # Quiet is held back until sound follows it, and so is a little more, to fade if the piece ends abruptly.
        stop = audible[-1] - len(_FADE_IN) if len(audible) else 0
        start = 0
        if not self._started:
            if not len(audible) or stop < audible[0] + len(_FADE_IN):
                self._held = held
                return held[:0]
            start = max(0, audible[0] - _LEAD)
            held[start : start + len(_FADE_IN)] *= _FADE_IN
            self._started, self.trimmed_s = True, float(start / OUTPUT_RATE)
        stop = max(stop, 0)
        self._held = held[stop:]
        return held[start:stop]


def _limit(samples: np.ndarray) -> np.ndarray:
    """Rounds off the rare peak that would clip."""
    below = np.clip(samples, -_KNEE, _KNEE)
    return below + (_CEILING - _KNEE) * np.tanh((samples - below) / (_CEILING - _KNEE))
