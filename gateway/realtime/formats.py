"""The audio formats of a call, to and from the samples that models use."""

from functools import cache
from typing import Literal, cast

import av
import numpy as np

from gateway.media.pcm import OUTPUT_RATE, Framer, Resampler, from_pcm16, to_pcm16
from gateway.realtime.core.session import AudioFormat

_CODECS = {"audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}


class InputDecoder:
    """Turns one stream from a client into float samples at `rate`, however it is divided."""

    def __init__(self, audio_format: AudioFormat, rate: int) -> None:
        self.format = audio_format
        self._resampler = Resampler(audio_format.rate, rate)
        self._whole_samples = Framer(2)

    def push(self, data: bytes) -> np.ndarray:
        if self.format.type not in _CODECS:
            return self._resampler.push(from_pcm16(self._whole_samples.push(data)))
        return self._resampler.push(_expansion(_CODECS[self.format.type])[np.frombuffer(data, np.uint8)])

    def flush(self) -> np.ndarray:
        return self._resampler.flush()


class OutputEncoder:
    """Turns one stream of a model's PCM into what a client asked for."""

    def __init__(self, audio_format: AudioFormat) -> None:
        self._codec = _CODECS.get(audio_format.type)
        self._resampler = Resampler(OUTPUT_RATE, audio_format.rate)
        self._converts = audio_format.rate != OUTPUT_RATE

    def push(self, pcm: bytes) -> bytes:
        return self._compress(self._resampler.push(from_pcm16(pcm))) if self._converts else pcm

    def flush(self) -> bytes:
        return self._compress(self._resampler.flush()) if self._converts else b""

    def _compress(self, samples: np.ndarray) -> bytes:
        pcm = to_pcm16(samples)
        return _compression(self._codec)[np.frombuffer(pcm, "<u2")].tobytes() if self._codec else pcm


# G.711 has no state, so FFmpeg's answer for every possible input makes a lookup table.


@cache
def _expansion(codec: str) -> np.ndarray:
    """The table from each G.711 byte to its sample."""
    (frame,) = _context(codec, "r").decode(av.Packet(bytes(range(256))))
    return from_pcm16(frame.to_ndarray().tobytes())


@cache
def _compression(codec: str) -> np.ndarray:
    """The table from each 16-bit sample to its G.711 byte."""
    frame = av.AudioFrame.from_ndarray(np.arange(1 << 16, dtype="<u2").view("<i2")[None], "s16", "mono")
    frame.sample_rate = 8000
    return np.frombuffer(b"".join(map(bytes, _context(codec, "w").encode(frame))), np.uint8)


def _context(codec: str, mode: Literal["r", "w"]) -> av.AudioCodecContext:
    """An FFmpeg decoder ("r") or encoder ("w") for 8 kHz mono."""
    context = cast(av.AudioCodecContext, av.CodecContext.create(codec, mode))
    context.sample_rate, context.layout, context.format = 8000, "mono", "s16"
    return context
