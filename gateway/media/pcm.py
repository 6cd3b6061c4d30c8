"""Raw samples: conversion to and from 16-bit PCM, and streaming resampling."""

import numpy as np
import soxr

OUTPUT_RATE = 24000

_FULL_SCALE = 32768
_QUIET_LEVEL = _FULL_SCALE // 100
_GLANCE_STRIDE = 241


def to_pcm16(samples: np.ndarray) -> bytes:
    """Little-endian 16-bit PCM. Samples beyond full scale are clipped, and NaN becomes silence."""
    bounded = np.minimum(np.maximum(np.asarray(samples, np.float32), -1), (_FULL_SCALE - 1) / _FULL_SCALE)
    bounded[np.isnan(bounded)] = 0
    return np.rint(bounded * _FULL_SCALE).astype("<i2").tobytes()


def from_pcm16(pcm: bytes | bytearray | memoryview) -> np.ndarray:
    """Float32 samples in [-1, 1). A trailing half sample is ignored."""
    return np.frombuffer(pcm, "<i2", len(pcm) // 2).astype(np.float32) / _FULL_SCALE


def is_quiet(pcm: bytes) -> bool:
    """Whether no sample is above -40 dB of full scale."""
    # A few samples give most speech away, for far less than a call to numpy.
    if max(memoryview(pcm).cast("h")[::_GLANCE_STRIDE]) > _QUIET_LEVEL:
        return False
    samples = np.frombuffer(pcm, "<i2")
    # For a frame, these are quicker than `max` and `min`.
    return max(int(samples[samples.argmax()]), -int(samples[samples.argmin()])) <= _QUIET_LEVEL


def seconds_of(pcm: bytes) -> float:
    """The length of 16-bit PCM at the output rate."""
    return len(pcm) / (2 * OUTPUT_RATE)


class Framer:
    """Divides a stream of bytes at multiples of a frame's size."""

    def __init__(self, frame_bytes: int) -> None:
        self._frame_bytes = frame_bytes
        self._rest = b""

    def push(self, data: bytes) -> bytes:
        """Returns the frames that `data` completes, joined."""
        data = self._rest + data
        whole = len(data) - len(data) % self._frame_bytes
        self._rest = data[whole:]
        return data[:whole]

    def pad(self) -> bytes:
        """Completes a frame that has been begun, with silence."""
        return self.push(bytes(-len(self._rest) % self._frame_bytes))


class Resampler:
    """Resamples one mono float32 stream. The result does not depend on how the input is divided."""

    def __init__(self, in_rate: int, out_rate: int, *, low_delay: bool = True) -> None:
        # The shorter filter holds back half as much audio or less, and softens only the top of the band.
        quality = "LQ" if low_delay else "HQ"
        self._stream = None if in_rate == out_rate else soxr.ResampleStream(in_rate, out_rate, 1, quality=quality)

    def push(self, samples: np.ndarray) -> np.ndarray:
        samples = np.ascontiguousarray(samples, np.float32)
        return samples if self._stream is None else self._stream.resample_chunk(samples)

    def flush(self) -> np.ndarray:
        """Returns what the filter still holds. A later push starts a new stream."""
        nothing = np.zeros(0, np.float32)
        if self._stream is None:
            return nothing
        tail = self._stream.resample_chunk(nothing, last=True)
        self._stream.clear()
        return tail
