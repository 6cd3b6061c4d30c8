"""Checks and decodes recordings, whatever their container, codec, rate or channel count."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby, zip_longest
from typing import BinaryIO, NamedTuple, cast

import av
import numpy as np
from av.container import InputContainer

from gateway.errors import MediaError
from gateway.media.containers import (
    SharedFile,
    declared_seconds,
    elapsed_seconds,
    open_container,
    read_packets,
    start_seconds,
)
from gateway.media.limits import check_duration
from gateway.media.pcm import Resampler
from gateway.media.sides import SideSplitter, to_mono
from gateway.media.tracks import sound_tracks

# Beyond these a header is damaged, and the resampler's buffers would grow with the ratio.
_MIN_RATE, _MAX_RATE = 1_000, 1_536_000
_BLOCK_SAMPLES = 32_768
# Timestamps that are out by less than this are a recorder's jitter.
_MIN_GAP_S, _MIN_RESTART_S = 0.15, 1.0
# The clock of a broadcast may jump. As in FFmpeg, a jump of more than this is not waited for.
_BROADCAST_FORMATS, _BROADCAST_JUMP_S = ("mpeg", "mpegts"), 10.0
# More channels than this are a film's surround sound, in which each holds some of the same speech.
_MAX_SIDES = 4
_SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


def check_recording(source: bytes | BinaryIO, *, max_seconds: float) -> None:
    """Raises unless `source` has a sound track within the limit. Decodes nothing, and rewinds a file object."""
    with open_container(source, "audio") as container:
        stream = sound_tracks(container)[0]
        declared = declared_seconds(container, stream)
        check_duration("recording", declared or 0, max_seconds, is_whole=True)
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
    """Yields all tracks mixed, in mono float32 blocks. Damaged parts are skipped, unless nothing else is left.

    With `keep_time`, there is silence wherever a player would wait, so each sample comes at the time that it shows.
    """
    for tracks in _decode_tracks(source, _Decoding(max_seconds, rate, keep_time), None):
        yield tracks[0] if len(tracks) == 1 else np.clip(tracks.sum(0), -1, 1)


def decode_sides(
    source: bytes | BinaryIO, *, max_seconds: float, language: str | None = None, rate: int = 16000
) -> Iterator[np.ndarray]:
    """Decodes a recording, keeping apart the tracks or channels that have different speakers.

    As `decode_audio` with `keep_time`, but each block is (sides, samples), and the sides may grow in number.

    A side is a track or a channel with a sound of its own. `language` chooses among tracks in different languages.
    """
    return _decode_tracks(source, _Decoding(max_seconds, rate, keep_time=True, splits=True), language)


def in_batches(blocks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Regroups blocks of samples into (rows, `size`), but for the last batch.

    A row is silent where a block lacks it.
    """
    held = np.zeros((1, 0), np.float32)
    for block in map(np.atleast_2d, blocks):
        if len(block) != len(held):
            rows = max(len(block), len(held))
            held, block = (np.pad(each, ((0, rows - len(each)), (0, 0))) for each in (held, block))
        held = np.concatenate([held, block], 1, dtype=np.float32)
        while held.shape[1] >= size:
            yield held[:, :size]
            held = held[:, size:]
    if held.size:
        yield held


class _Decoding(NamedTuple):
    """How to decode a recording. With `splits`, channels that carry different sounds are kept apart."""

    max_seconds: float
    rate: int
    keep_time: bool
    splits: bool = False


def _decode_tracks(source: bytes | BinaryIO, how: _Decoding, language: str | None) -> Iterator[np.ndarray]:
    """Yields blocks of (rows, samples) from all of a file's chosen tracks. Raises if none could be decoded."""
    origin_s, is_empty = start_seconds(source) if how.keep_time else 0.0, True
    with open_container(source, "audio") as container:
        tracks = sound_tracks(container, language)
        if len(tracks) == 1:
            blocks = _decode_track(container, tracks[0], how, origin_s)
        else:
            blocks = _decode_in_step(source, [track.index for track in tracks], how, origin_s)
        for block in blocks:
            is_empty = False
            yield block
    if is_empty:
        raise MediaError("No audio could be decoded: the recording is empty, damaged or cut short.", "invalid_audio")


def _decode_in_step(
    source: bytes | BinaryIO, indices: list[int], how: _Decoding, origin_s: float
) -> Iterator[np.ndarray]:
    """Decodes several tracks into the rows of one block.

    Each has a reader of its own, so that none has to be held while another catches up.
    """

    def batches(index: int) -> Iterator[np.ndarray]:
        with open_container(SharedFile.of(source), "audio") as container:
            track = cast(av.AudioStream, container.streams[index])
            yield from in_batches(_decode_track(container, track, how._replace(splits=False), origin_s), _BLOCK_SAMPLES)

    splitter = SideSplitter(how.rate)
    for parts in zip_longest(*map(batches, indices), fillvalue=np.zeros((1, 0), np.float32)):
        length = max(part.shape[1] for part in parts)
        tracks = np.vstack([np.pad(part, ((0, 0), (0, length - part.shape[1]))) for part in parts])
        yield splitter.push(tracks) if how.splits else tracks


def _decode_track(
    container: InputContainer, track: av.AudioStream, how: _Decoding, origin_s: float
) -> Iterator[np.ndarray]:
    """Decodes one track into blocks of (rows, samples), mixed or split, resampled and within the limit on length."""
    seconds, frames = 0.0, _decode_frames(container, track)
    pieces = _with_gaps(frames, container, origin_s, how.max_seconds) if how.keep_time else map(_Piece.of, frames)
    for (native_rate, channels), run in groupby(pieces, key=lambda piece: (piece.rate, len(piece.channels))):
        mix = SideSplitter(native_rate).push if how.splits and channels <= _MAX_SIDES else _mixed
        # Float formats can hold anything, and one NaN would spread through every filter after this.
        blocks = (
            mix(np.nan_to_num(block.clip(-1, 1), copy=False)) for block in _gather(piece.channels for piece in run)
        )
        for rows, alike in groupby(blocks, key=len):
            resamplers = [Resampler(native_rate, how.rate, low_delay=False) for _ in range(rows)]
            for block in alike:
                seconds += block.shape[1] / native_rate
                # Rounded so that the sum's float error cannot refuse a recording of exactly the limit.
                check_duration("recording", round(seconds, 6), how.max_seconds)
                if (resampled := np.stack(list(map(Resampler.push, resamplers, block)))).size:
                    yield resampled
            if (tail := np.stack([resampler.flush() for resampler in resamplers])).size:
                yield tail


def _mixed(channels: np.ndarray) -> np.ndarray:
    return to_mono(channels)[None]


def _decode_frames(container: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    """A stream's decoded frames, skipping packets that are damaged."""
    for packet in chain(read_packets(container, stream), [None]):
        with suppress(av.FFmpegError):
            yield from stream.codec_context.decode(packet)


class _Piece(NamedTuple):
    """Some decoded audio, at its own sample rate."""

    rate: int
    channels: np.ndarray
    """(channels, samples) float32."""

    @classmethod
    def of(cls, frame: av.AudioFrame) -> "_Piece":
        """Converts a frame of any sample format to float32."""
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
