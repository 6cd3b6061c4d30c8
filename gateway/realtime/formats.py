"""The audio formats of a call, to and from the samples that models use."""

from functools import cache
from typing import Literal, cast

import av
import numpy as np

from gateway.media.pcm import OUTPUT_RATE, Framer, Resampler, from_pcm16, to_pcm16
from gateway.wire import live
from gateway.wire.realtime import ALaw, MuLaw, Pcm

Format = Pcm | live.Pcm | MuLaw | ALaw

_TELEPHONE_RATE = 8000
_CODECS: dict[type, str] = {MuLaw: "pcm_mulaw", ALaw: "pcm_alaw"}


class InputDecoder:
    """Turns one stream from a client into float samples at `rate`, however it is divided."""

    def __init__(self, wire_format: Format, rate: int) -> None:
        self.format = wire_format
        self._resampler = Resampler(_rate(wire_format), rate)
        self._whole_samples = Framer(2)

    def push(self, data: bytes) -> np.ndarray:
        if type(self.format) not in _CODECS:
            return self._resampler.push(from_pcm16(self._whole_samples.push(data)))
        return self._resampler.push(_expansion(_CODECS[type(self.format)])[np.frombuffer(data, np.uint8)])

    def flush(self) -> np.ndarray:
        return self._resampler.flush()


class OutputEncoder:
    """Turns one stream of a model's PCM into what a client asked for."""

    def __init__(self, wire_format: Format) -> None:
        self._codec = _CODECS.get(type(wire_format))
        self._resampler = Resampler(OUTPUT_RATE, _rate(wire_format))
        self._converts = _rate(wire_format) != OUTPUT_RATE

    def push(self, pcm: bytes) -> bytes:
        return self._compress(self._resampler.push(from_pcm16(pcm))) if self._converts else pcm

    def flush(self) -> bytes:
        return self._compress(self._resampler.flush()) if self._converts else b""

    def _compress(self, samples: np.ndarray) -> bytes:
        pcm = to_pcm16(samples)
        return _compression(self._codec)[np.frombuffer(pcm, "<u2")].tobytes() if self._codec else pcm


def _rate(wire_format: Format) -> int:
    return wire_format.rate if isinstance(wire_format, Pcm | live.Pcm) else _TELEPHONE_RATE


# G.711 has no state, so FFmpeg's answer for every possible input makes a lookup table.


@cache
def _expansion(codec: str) -> np.ndarray:
    (frame,) = _context(codec, "r").decode(av.Packet(bytes(range(256))))
    return from_pcm16(frame.to_ndarray().tobytes())


@cache
def _compression(codec: str) -> np.ndarray:
    frame = av.AudioFrame.from_ndarray(np.arange(1 << 16, dtype="<u2").view("<i2")[None], "s16", "mono")
    frame.sample_rate = _TELEPHONE_RATE
    return np.frombuffer(b"".join(map(bytes, _context(codec, "w").encode(frame))), np.uint8)


def _context(codec: str, mode: Literal["r", "w"]) -> av.AudioCodecContext:
    context = cast(av.AudioCodecContext, av.CodecContext.create(codec, mode))
    context.sample_rate, context.layout, context.format = _TELEPHONE_RATE, "mono", "s16"
    return context
