"""Checks and decodes recordings, whatever their container, codec, rate or channel count."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby
from typing import BinaryIO, NamedTuple, cast

import av
import numpy as np
from av.container import InputContainer

from gateway.errors import MediaError
from gateway.media.containers import declared_seconds, elapsed_seconds, open_container, read_packets, start_seconds
from gateway.media.limits import check_duration
from gateway.media.pcm import Resampler

# Beyond these a header is damaged, and the resampler's buffers would grow with the ratio.
_MIN_RATE, _MAX_RATE = 1_000, 1_536_000
_BLOCK_SAMPLES = 32_768
# Timestamps that are out by less than this are a recorder's jitter.
_MIN_GAP_S, _MIN_RESTART_S = 0.15, 1.0
# The clock of a broadcast may jump. As in FFmpeg, a jump of more than this is not waited for.
_BROADCAST_FORMATS, _BROADCAST_JUMP_S = ("mpeg", "mpegts"), 10.0
# The correlation below which two channels are taken to carry the same sound with opposite signs.
_OPPOSED = -0.5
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


def decode_audio(
    source: bytes | BinaryIO, *, max_seconds: float, rate: int = 16000, keep_time: bool = False
) -> Iterator[np.ndarray]:
    """Yields mono float32 blocks at `rate`. Damaged parts are skipped; it is an error only if nothing is left.

    With `keep_time`, there is silence wherever a player would wait, so each sample comes at the time that it shows.
    """
    seconds, origin_s = 0.0, start_seconds(source) if keep_time else 0.0
    with open_container(source, "audio") as container:
        frames = _decode_frames(container, _sound_track(container))
        pieces = _with_gaps(frames, container, origin_s, max_seconds) if keep_time else map(_Piece.of, frames)
        for (native_rate, _), run in groupby(pieces, key=lambda piece: (piece.rate, len(piece.channels))):
            resampler = Resampler(native_rate, rate, low_delay=False)
            for block in map(_to_mono, _gather(piece.channels for piece in run)):
                seconds += len(block) / native_rate
                # Rounded so that the sum's float error cannot refuse a recording of exactly the limit.
                check_duration("recording", round(seconds, 6), max_seconds)
                if len(resampled := resampler.push(block)):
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


class _Piece(NamedTuple):
    rate: int
    channels: np.ndarray
    """(channels, samples) float32."""

    @classmethod
    def of(cls, frame: av.AudioFrame) -> "_Piece":
        if not _MIN_RATE <= (rate := frame.sample_rate) <= _MAX_RATE:
            raise MediaError(f"The recording's sample rate of {rate} Hz is not supported.", "invalid_audio")
        # The planes are read directly because `to_ndarray` lacks 64-bit integers.
        dtype = np.dtype(_SAMPLE_TYPES[frame.format.packed.name])
        planes, count = cast(Sequence[bytes], frame.planes), frame.layout.nb_channels
        samples = [np.frombuffer(plane, dtype, frame.samples * count // len(planes)) for plane in planes]
        with np.errstate(invalid="ignore", over="ignore"):
            channels = np.array(samples if frame.format.is_planar else samples[0].reshape(-1, count).T, np.float32)
        if dtype.kind != "f":
            channels /= 2.0 ** (frame.format.bits - 1)
        return cls(rate, channels - 1 if dtype.kind == "u" else channels)


def _with_gaps(
    frames: Iterable[av.AudioFrame], container: InputContainer, origin_s: float, max_seconds: float
) -> Iterator[_Piece]:
    """Puts silence before each frame whose timestamp is later than the end of the sound so far."""
    played_s = 0.0
    longest_gap_s = _BROADCAST_JUMP_S if container.format.name in _BROADCAST_FORMATS else math.inf
    for frame in frames:
        piece = _Piece.of(frame)
        gap_s = 0 if frame.time is None else frame.time - origin_s - played_s
        if gap_s < -_MIN_RESTART_S or (played_s and gap_s > longest_gap_s):
            origin_s += gap_s  # The clock was set anew, as where two files were joined.
        elif gap_s > _MIN_GAP_S:
            check_duration("recording", played_s + gap_s, max_seconds)
            missing = round(gap_s * piece.rate)
            for start in range(0, missing, _BLOCK_SAMPLES):
                shape = len(piece.channels), min(_BLOCK_SAMPLES, missing - start)
                yield _Piece(piece.rate, np.zeros(shape, np.float32))
            played_s += missing / piece.rate
        yield piece
        played_s += frame.samples / piece.rate


def _to_mono(channels: np.ndarray) -> np.ndarray:
    """A channel that is wired the other way round from the loudest is turned over, or the two would cancel."""
    # Float formats can hold anything, and one NaN would spread through every filter after this.
    channels = np.clip(np.nan_to_num(channels), -1, 1)
    if len(channels) == 1:
        return channels[0]
    centred = channels - channels.mean(1, keepdims=True)
    energies = np.square(centred).sum(1)
    loudest = energies.argmax()
    is_opposed = (centred * centred[loudest]).sum(1) < _OPPOSED * np.sqrt(energies * energies[loudest])
    # The first channel keeps its sign, so that the mix keeps its own from block to block.
    return np.where((is_opposed != is_opposed[0])[:, None], -channels, channels).mean(0)


def _gather(pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Joins codec frames, which may last a few milliseconds, so that later stages pay their overhead rarely."""
    held: list[np.ndarray] = []
    count = 0
    for piece in pieces:
        held.append(piece)
        count += piece.shape[1]
        if count >= _BLOCK_SAMPLES:
            yield from np.array_split(np.concatenate(held, 1), count // _BLOCK_SAMPLES, 1)
            held, count = [], 0
    if count:
        yield np.concatenate(held, 1)
