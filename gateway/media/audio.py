"""Checks and decodes recordings, whatever their container, codec, rate or channel count."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby
from typing import BinaryIO, cast

import av
import numpy as np
from av.container import InputContainer

from gateway.errors import MediaError
from gateway.media.containers import declared_seconds, elapsed_seconds, open_container, read_packets
from gateway.media.limits import check_duration
from gateway.media.pcm import Resampler

# Beyond these a header is damaged, and the resampler's buffers would grow with the ratio.
_MIN_RATE, _MAX_RATE = 1_000, 1_536_000
_BLOCK_SAMPLES = 32_768
_SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


def check_recording(source: bytes | BinaryIO, *, max_seconds: float) -> None:
    """Raises unless `source` has a sound track within the limit. Decodes nothing, and rewinds a file object."""
    with open_container(source, "audio") as container:
        stream = _sound_track(container)
        declared = declared_seconds(container, stream)
        check_duration("recording", declared or 0, max_seconds)
        has_packets = False
        for seconds in elapsed_seconds(container, stream):
            has_packets = True
            if declared is not None:
                break
            check_duration("recording", seconds, max_seconds)
        if not has_packets:
            raise MediaError("The recording is empty: it has a header but no audio.", "invalid_audio")


def decode_audio(source: bytes | BinaryIO, *, max_seconds: float, rate: int = 16000) -> Iterator[np.ndarray]:
    """Yields mono float32 blocks at `rate`. Damaged parts are skipped; it is an error only if nothing is left."""
    seconds = 0.0
    with open_container(source, "audio") as container:
        frames = _decode_frames(container, _sound_track(container))
        for native_rate, run in groupby(frames, key=lambda frame: frame.sample_rate):
            if not _MIN_RATE <= native_rate <= _MAX_RATE:
                raise MediaError(f"The recording's sample rate of {native_rate} Hz is not supported.", "invalid_audio")
            resampler = Resampler(native_rate, rate, low_delay=False)
            for block in _gather(map(_to_mono, run)):
                seconds += len(block) / native_rate
                # Rounded so that the sum's float error cannot refuse a recording of exactly the limit.
                check_duration("recording", round(seconds, 6), max_seconds)
                # Float formats can hold anything, and one NaN would spread through every filter after this.
                if len(resampled := resampler.push(np.clip(np.nan_to_num(block), -1, 1))):
                    yield resampled
            if len(tail := resampler.flush()):
                yield tail
    if not seconds:
        raise MediaError("No audio could be decoded: the recording is empty, damaged or cut short.", "invalid_audio")


def _sound_track(container: InputContainer) -> av.AudioStream:
    if not container.streams.audio:
        raise MediaError("The file has no sound track.", "invalid_audio")
    # Phones add tracks in codecs that FFmpeg lacks, such as spatial audio, beside an ordinary one.
    decodable = [stream for stream in container.streams.audio if stream.codec_context is not None]
    if not decodable:
        raise MediaError("The sound track's codec is not supported.", "invalid_audio")
    return max(decodable, key=lambda stream: av.stream.Disposition.default in stream.disposition)


def _decode_frames(container: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    for packet in chain(read_packets(container, stream), [None]):
        with suppress(av.FFmpegError):
            yield from stream.codec_context.decode(packet)


def _to_mono(frame: av.AudioFrame) -> np.ndarray:
    # The planes are read directly because `to_ndarray` lacks 64-bit integers.
    dtype = np.dtype(_SAMPLE_TYPES[frame.format.packed.name])
    planes, count = cast(Sequence[bytes], frame.planes), frame.layout.nb_channels
    samples = [np.frombuffer(plane, dtype, frame.samples * count // len(planes)) for plane in planes]
    channels = samples if frame.format.is_planar else samples[0].reshape(-1, count).T
    with np.errstate(invalid="ignore", over="ignore"):
        mono = np.ascontiguousarray(channels, np.float32).sum(axis=0) / count
    if dtype.kind == "f":
        return mono
    mono /= 2.0 ** (frame.format.bits - 1)
    return mono - 1 if dtype.kind == "u" else mono


def _gather(pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Joins codec frames, which may last a few milliseconds, so that later stages pay their overhead rarely."""
    held: list[np.ndarray] = []
    count = 0
    for piece in pieces:
        held.append(piece)
        count += len(piece)
        if count >= _BLOCK_SAMPLES:
            yield from np.array_split(np.concatenate(held), count // _BLOCK_SAMPLES)
            held, count = [], 0
    if count:
        yield np.concatenate(held)
