"""Encodes 24 kHz mono 16-bit PCM in the formats of OpenAI's speech API and of telephones, as a stream or a file."""

import io
import struct
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import IO, Literal, cast

import av
import numpy as np

from gateway.media.pcm import OUTPUT_RATE, Resampler, from_pcm16, to_pcm16

AudioFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm", "ulaw", "alaw"]

CONTENT_TYPES: dict[AudioFormat, str] = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "ulaw": "audio/PCMU",
    "alaw": "audio/PCMA",
}

_UNKNOWN_SIZE = 0xFFFFFFFF


@dataclass(frozen=True)
class _Codec:
    """FFmpeg's muxer and codec for one audio format, with their options."""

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
    "ulaw": _Codec("mulaw", "pcm_mulaw", {}),
    "alaw": _Codec("alaw", "pcm_alaw", {}),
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

    def __init__(self, codec: _Codec, sink: _Pipe | IO[bytes], rate: int) -> None:
        # bitexact drops the random Ogg serial number, so equal audio gives equal bytes.
        options = {"flush_packets": "1", "fflags": "+bitexact", **codec.muxer_options}
        self._container = av.open(sink, mode="w", format=codec.muxer, container_options=options)
        stream = self._container.add_stream(codec.codec, rate, dict(codec.codec_options), layout="mono")
        self._stream = cast(av.AudioStream, stream)
        self._rate = rate
        self._samples = 0

    def write(self, pcm: bytes) -> None:
        if not pcm:
            return
        frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], format="s16", layout="mono")
        frame.sample_rate = self._rate
        frame.pts = self._samples
        self._samples += frame.samples
        self._container.mux(self._stream.encode(frame))

    def finish(self) -> None:
        # Players refuse a compressed file with no frames, so 100 ms of silence stands in for no audio.
        if not self._samples:
            self.write(bytes(self._rate // 10 * 2))
        self._container.mux(self._stream.encode(None))
        self._container.close()

    def close(self) -> None:
        with suppress(av.FFmpegError):
            self._container.close()


class AudioEncoder:
    """One response's encoder: the bytes from every `push` and from `finish`, joined, are one file.

    Given a `file`, it writes there instead, and the header states the exact length where the format has a field for it.
    """

    def __init__(self, format: AudioFormat, rate: int = OUTPUT_RATE, file: IO[bytes] | None = None) -> None:
        self._pipe, self._file = _Pipe(), file
        self._sink = file or self._pipe
        self._compressor = None if format in ("wav", "pcm") else _Compressor(_CODECS[format], self._sink, rate)
        self._format, self._rate = format, rate
        self._resampler = None if rate == OUTPUT_RATE else Resampler(OUTPUT_RATE, rate, low_delay=False)
        self._half_sample = b""
        self._closed = False
        if format == "wav":
            self._sink.write(_wav_header(None, rate))

    def push(self, pcm16_24k_mono: bytes) -> bytes:
        """Encodes more audio, and returns the bytes that are ready, which may be none."""
        self._require_open()
        pcm, self._half_sample = _split_half_sample(self._half_sample + pcm16_24k_mono)
        if self._resampler:
            pcm = to_pcm16(self._resampler.push(from_pcm16(pcm)))
        (self._compressor or self._sink).write(pcm)
        return self._pipe.drain()

    def finish(self) -> bytes:
        """Returns the rest of the file, and closes the encoder."""
        self._require_open()
        with closing(self):
            if self._resampler:
                (self._compressor or self._sink).write(to_pcm16(self._resampler.flush()))
            if self._compressor:
                self._compressor.finish()
            if self._file and self._format == "wav":
                header = _wav_header(self._file.tell() - len(_wav_header(None, self._rate)), self._rate)
                self._file.seek(0)
                self._file.write(header)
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
    file = io.BytesIO()
    encoder = AudioEncoder(format, file=file)
    encoder.push(pcm)
    encoder.finish()
    return file.getvalue()


def _split_half_sample(pcm: bytes) -> tuple[bytes, bytes]:
    """The whole 16-bit samples, and the odd byte that is left."""
    whole = len(pcm) - len(pcm) % 2
    return pcm[:whole], pcm[whole:]


def _wav_header(data_bytes: int | None, rate: int) -> bytes:
    riff_size, data_size = (_UNKNOWN_SIZE, _UNKNOWN_SIZE) if data_bytes is None else (36 + data_bytes, data_bytes)
    return (
        struct.pack("<4sI4s", b"RIFF", riff_size, b"WAVE")
        + struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16)
        + struct.pack("<4sI", b"data", data_size)
    )
