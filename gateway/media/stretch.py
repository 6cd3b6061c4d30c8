"""Changes the pace of a stream of speech, and not its pitch."""

import math
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np

from gateway.media.pcm import OUTPUT_RATE, Framer

# More than the filters hold back. Left to end a stream themselves, they lose or add some of its last moments.
_PADDING = bytes(OUTPUT_RATE)
# A filter holds its output until it has a frame's worth, so long frames would delay it.
_FRAME_SAMPLES = OUTPUT_RATE // 50


class Stretcher:
    """Changes the speed of one stream of 24 kHz mono 16-bit PCM, given in whole samples.

    How it is divided changes nothing.
    """

    def __init__(self, speed: float) -> None:
        self._speed = speed
        self._taken = self._given = 0
        self._framer = Framer(2 * _FRAME_SAMPLES)
        self._held = b""
        self._graph = graph = av.filter.Graph()
        source = graph.add_abuffer(
            format="s16", sample_rate=OUTPUT_RATE, layout="mono", time_base=Fraction(1, OUTPUT_RATE)
        )
        # One filter cannot go below half speed, and above double it skips sound rather than blending it.
        stages = max(1, math.ceil(abs(math.log2(speed))))
        tempos = [graph.add("atempo", str(speed ** (1 / stages))) for _ in range(stages)]
        graph.link_nodes(source, *tempos, graph.add("abuffersink")).configure()

    def push(self, pcm: bytes) -> bytes:
        self._taken += len(pcm) // 2
        return self._filter(pcm)

    def finish(self) -> bytes:
        """The rest, which brings the whole to the input's length divided by the speed."""
        return self._filter(_PADDING)

    def _filter(self, pcm: bytes) -> bytes:
        """Runs audio through the filters, and returns as much as the input so far should come to."""
        # Only whole frames go in, because the filter's output can depend on where its frames end.
        samples = np.frombuffer(self._framer.push(pcm), "<i2")[None]
        for start in range(0, samples.size, _FRAME_SAMPLES):
            frame = av.AudioFrame.from_ndarray(samples[:, start : start + _FRAME_SAMPLES], format="s16", layout="mono")
            frame.sample_rate = OUTPUT_RATE
            self._graph.push(frame)
        with suppress(BlockingIOError):
            while True:
                self._held += self._graph.pull().to_ndarray().tobytes()
        due_bytes = 2 * (round(self._taken / self._speed) - self._given)
        ready, self._held = self._held[:due_bytes], self._held[due_bytes:]
        self._given += len(ready) // 2
        return ready
