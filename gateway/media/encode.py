"""Encodes 24 kHz mono 16-bit PCM in the six formats of OpenAI's speech API, as a stream or as a whole file."""

import io
import struct
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Literal, cast

import av
import numpy as np

from gateway.media.pcm import OUTPUT_RATE

AudioFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]

CONTENT_TYPES: dict[AudioFormat, str] = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}

_UNKNOWN_SIZE = 0xFFFFFFFF
# Players refuse a compressed file with no frames, so 100 ms of silence stands in for no audio.
_SHORT_SILENCE = bytes(2 * OUTPUT_RATE // 10)


@dataclass(frozen=True)
class _Codec:
    muxer: str
    codec: str
    codec_options: dict[str, str]
    muxer_options: dict[str, str] = field(default_factory=dict)


# By default mp3's bit reservoir and flac's long frames each hold back 80 ms more, and Ogg's pages two seconds.
# The compression levels and the fast AAC coder roughly halve the CPU cost of a stream.
_CODECS: dict[AudioFormat, _Codec] = {
    "mp3": _Codec("mp3", "libmp3lame", {"b": "64000", "reservoir": "0", "compression_level": "7"}),
    "opus": _Codec("ogg", "libopus", {"b": "64000", "compression_level": "5"}, {"page_duration": "40000"}),
    "aac": _Codec("adts", "aac", {"b": "64000", "aac_coder": "fast"}),
    "flac": _Codec("flac", "flac", {"frame_size": "960"}, {"metadata_header_padding": "0"}),
}


class _Pipe:
    """A sink that cannot seek, so a muxer never goes back to amend bytes that have been sent."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._parts.append(data)
        return len(data)

    def drain(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)


class _Compressor:
    """One codec and its muxer, writing to a sink."""

    def __init__(self, codec: _Codec, sink: _Pipe | io.BytesIO) -> None:
        # bitexact drops the random Ogg serial number, so equal audio gives equal bytes.
        options = {"flush_packets": "1", "fflags": "+bitexact", **codec.muxer_options}
        self._container = av.open(sink, mode="w", format=codec.muxer, container_options=options)
        stream = self._container.add_stream(codec.codec, OUTPUT_RATE, dict(codec.codec_options), layout="mono")
        self._stream = cast(av.AudioStream, stream)
        self._samples = 0

    def write(self, pcm: bytes) -> None:
        if not pcm:
            return
        frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], format="s16", layout="mono")
        frame.sample_rate = OUTPUT_RATE
        frame.pts = self._samples
        self._samples += frame.samples
        self._container.mux(self._stream.encode(frame))

    def finish(self) -> None:
        if not self._samples:
            self.write(_SHORT_SILENCE)
        self._container.mux(self._stream.encode(None))
        self._container.close()

    def close(self) -> None:
        with suppress(av.FFmpegError):
            self._container.close()


class AudioEncoder:
    """One response's encoder: the bytes from every `push` and from `finish`, joined, are one file."""

    def __init__(self, format: AudioFormat) -> None:
        self._pipe = _Pipe()
        self._compressor = None if format in ("wav", "pcm") else _Compressor(_CODECS[format], self._pipe)
        self._half_sample = b""
        self._closed = False
        if format == "wav":
            self._pipe.write(_wav_header(None))

    def push(self, pcm16_24k_mono: bytes) -> bytes:
        """Returns the bytes that are ready, which may be none."""
        self._require_open()
        pcm, self._half_sample = _split_half_sample(self._half_sample + pcm16_24k_mono)
        (self._compressor or self._pipe).write(pcm)
        return self._pipe.drain()

    def finish(self) -> bytes:
        """Returns the rest of the file, and closes the encoder."""
        self._require_open()
        with closing(self):
            if self._compressor:
                self._compressor.finish()
            return self._pipe.drain()

    def close(self) -> None:
        """Releases the codec without finishing the file. Safe to repeat."""
        self._closed = True
        compressor, self._compressor = self._compressor, None
        if compressor:
            compressor.close()

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("The encoder is closed.")


def encode_whole(pcm: bytes, format: AudioFormat) -> bytes:
    """A complete file, whose header states its exact length where the format has a place for it."""
    pcm, _ = _split_half_sample(pcm)
    if format == "pcm":
        return pcm
    if format == "wav":
        return _wav_header(len(pcm)) + pcm
    file = io.BytesIO()
    with closing(_Compressor(_CODECS[format], file)) as compressor:
        compressor.write(pcm)
        compressor.finish()
    return file.getvalue()


def _split_half_sample(pcm: bytes) -> tuple[bytes, bytes]:
    whole = len(pcm) - len(pcm) % 2
    return pcm[:whole], pcm[whole:]


def _wav_header(data_bytes: int | None) -> bytes:
    riff_size, data_size = (_UNKNOWN_SIZE, _UNKNOWN_SIZE) if data_bytes is None else (36 + data_bytes, data_bytes)
    return (
        struct.pack("<4sI4s", b"RIFF", riff_size, b"WAVE")
        + struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, OUTPUT_RATE, 2 * OUTPUT_RATE, 2, 16)
        + struct.pack("<4sI", b"data", data_size)
    )
