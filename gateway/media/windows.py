"""Cuts a recording of any length into stretches of speech that fit Whisper's 30 seconds."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from gateway.media.audio import in_batches
from gateway.media.levelling import AutomaticGain
from gateway.media.vad import FRAME_SAMPLES, RATE, VoiceDetector


def _frames(seconds: float) -> int:
    """How many of the voice detector's frames last that long."""
    return int(seconds * RATE / FRAME_SAMPLES)


_MAX_WINDOW = _frames(30)
# In noise the detector is up to 0.2 s late, which comes out of the lead.
_LEAD = _frames(0.32)
_TAIL = _frames(0.3)
# Whisper invents words in a pause much longer than this.
_LONG_PAUSE = _frames(2)
# A pause this long is as good a place to cut as any longer one, so the latest of them wins.
_CLEAR_PAUSE = _frames(0.4)
# Anything shorter is a click.
_MIN_SPEECH = _frames(0.1)
# A window opens only on clear speech, but doubtful frames keep it open.
_OPENS, _CONTINUES = 0.5, 0.35
_BATCH_SAMPLES = 64 * FRAME_SAMPLES


@dataclass(frozen=True)
class Window:
    """A stretch of a recording that holds speech, unaltered, and where in the recording it starts."""

    start_s: float
    samples: np.ndarray
    probabilities: np.ndarray
    """That of speech in each of its frames."""
    side: int = 0
    settled_s: float = math.inf
    """In a recording with several sides, the time before which no later window starts."""


class SpeechDetector:
    """The voice detector for a recording, whose level may be anything."""

    def __init__(self) -> None:
        self._gain, self._detector = AutomaticGain(), VoiceDetector()

    def push(self, samples: np.ndarray) -> np.ndarray:
        """The probability of speech in each frame.

        Only the last samples of a recording may be less than whole frames.
        """
        return self._detector.push(self._gain.push(np.pad(samples, (0, -len(samples) % FRAME_SAMPLES))))


def speech_windows(blocks: Iterable[np.ndarray]) -> Iterator[Window]:
    """Lazily yields windows of a 16 kHz recording, in order and without overlap, that hold all of its speech."""
    return filter(None, scan_for_windows(blocks))


def scan_for_windows(blocks: Iterable[np.ndarray]) -> Iterator[Window | None]:
    """Finds the windows of speech in a recording.

    It yields a None after every 2 s of the recording, so that no step takes long even in silence.

    Blocks of (sides, samples) give each side's windows, in the order in which they end.
    """
    detectors: list[SpeechDetector] = []
    cutters: list[_Cutter] = []

    def on_side(window: Window, side: int) -> Window:
        """The window, marked with its channel and with the time before which no later window starts."""
        settled_s = min(cutter.start_s for cutter in cutters) if len(cutters) > 1 else math.inf
        return replace(window, side=side, settled_s=settled_s)

    for number, batch in enumerate(in_batches(blocks, _BATCH_SAMPLES)):
        for _ in batch[len(cutters) :]:
            detectors.append(SpeechDetector())
            cutters.append(_Cutter(number * _BATCH_SAMPLES // FRAME_SAMPLES))
        for side, samples in enumerate(batch):
            is_silent = len(batch) > 1 and not samples.any()
            speech = np.zeros(-(-len(samples) // FRAME_SAMPLES)) if is_silent else detectors[side].push(samples)
            for index, probability in enumerate(speech.tolist()):
                frame = samples[index * FRAME_SAMPLES : (index + 1) * FRAME_SAMPLES]
                if window := cutters[side].push(frame, probability):
                    yield on_side(window, side)
            yield None
    for side, cutter in enumerate(cutters):
        if window := cutter.finish():
            yield on_side(window, side)


class _Cutter:
    """Cuts one channel's frames into windows of speech.

    Holds the frames of the open window or, between windows, just enough of them to lead into the next.
    """

    def __init__(self, first_frame: int) -> None:
        self._frames: list[np.ndarray] = []
        self._probabilities: list[float] = []
        self._dropped = first_frame
        self._open = False
        self._pause = 0

    @property
    def start_s(self) -> float:
        """Where in the recording the audio that is still held begins."""
        return self._dropped * FRAME_SAMPLES / RATE

    def push(self, frame: np.ndarray, probability: float) -> Window | None:
        """Takes a frame and its probability of speech. Returns a window if that ends one."""
        self._frames.append(frame)
        self._probabilities.append(probability)
        self._pause = 0 if probability >= _CONTINUES else self._pause + 1
        if not self._open:
            self._drop(max(0, len(self._frames) - _LEAD - _MIN_SPEECH))
            self._open = sum(recent >= _OPENS for recent in self._probabilities[-_MIN_SPEECH:]) == _MIN_SPEECH
            return None
        full = len(self._frames) >= _MAX_WINDOW
        if self._pause >= (_TAIL if full else _LONG_PAUSE):
            return self.finish()
        return self._split() if full else None

    def finish(self) -> Window | None:
        """Ends the open window shortly after its last speech."""
        if not self._open:
            return None
        self._open = False
        return self._take(len(self._frames) - max(0, self._pause - _TAIL))

    def _split(self) -> Window:
        """Ends a full window at its best pause. Whatever speech follows that pause opens the next."""
        window = self._take(_best_cut(self._probabilities))
        speech = [index for index, probability in enumerate(self._probabilities) if probability >= _CONTINUES]
        self._open = bool(speech)
        if speech:
            self._drop(max(0, speech[0] - _LEAD))
        return window

    def _take(self, count: int) -> Window:
        """Makes a window of the first `count` frames, and drops them."""
        samples, probabilities = np.concatenate(self._frames[:count]), np.array(self._probabilities[:count])
        window = Window(self.start_s, samples, probabilities)
        self._drop(count)
        return window

    def _drop(self, count: int) -> None:
        del self._frames[:count], self._probabilities[:count]
        self._dropped += count


def _best_cut(probabilities: list[float]) -> int:
    """How many frames of a full window to keep, so that it ends at its best pause."""
    # A window costs Whisper the same however short it is, so an early pause is a last resort.
    for earliest in (_frames(20), _frames(5)):
        pauses = []
        start = 0
        for quiet, run in groupby(probabilities, key=lambda probability: probability < _CONTINUES):
            length = len(list(run))
            if quiet and length >= _MIN_SPEECH and start + length > earliest:
                pauses.append((min(length, _CLEAR_PAUSE), start + min(_TAIL, length // 2)))
            start += length
        if pauses:
            return max(pauses)[1]
    return min(reversed(range(_frames(15), len(probabilities))), key=probabilities.__getitem__)
