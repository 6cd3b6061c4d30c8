"""Checks videos and samples their frames by time."""

import math
import struct
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from gateway.errors import MediaError
from gateway.media.containers import declared_seconds, elapsed_seconds, open_container, read_packets
from gateway.media.images import fit_within
from gateway.media.limits import check_dimensions, check_duration

# A stream may outgrow the size in its header (recorded calls do), but not past this, which holds 8K.
_UNDECLARED_MAX_PIXELS = 8192 * 4352
# Keyed by the signs of the display matrix's upper-left four entries.
_UPRIGHT: dict[tuple[int, ...], Image.Transpose] = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


@dataclass(frozen=True)
class Frame:
    """What is on screen `time_s` after the first picture."""

    time_s: float
    image: Image.Image


def check_video(data: bytes, *, max_seconds: float, max_pixels: int, max_aspect: float) -> None:
    """Raises unless `data` has a video track within the limits."""
    with open_container(data, "video") as container:
        stream = _video_track(container)
        width, height = stream.codec_context.width, stream.codec_context.height
        check_duration("video", declared_seconds(container, stream) or 0, max_seconds, is_whole=True)
        check_dimensions("video", width, height, max_pixels=max_pixels, max_aspect=max_aspect)
        # Decoding takes no time limit, so a header that understates the length has to be caught here.
        has_packets = False
        for seconds in elapsed_seconds(container, stream):
            has_packets = True
            check_duration("video", round(seconds, 6), max_seconds)
    if not has_packets:
        raise _no_frames()
    if not width or not height:  # Broadcast containers leave the size to the codec.
        size = sample_frames(data, fps=1, max_frames=1)[0].image.size
        check_dimensions("video", *size, max_pixels=max_pixels, max_aspect=max_aspect)


def has_sound(data: bytes) -> bool:
    """Whether the file has a sound track, not empty, in a codec that can be decoded."""
    with open_container(data, "video") as container:
        tracks = [stream for stream in container.streams.audio if stream.codec_context is not None]
        return any(next(read_packets(container, track), None) is not None for track in tracks)


def sample_frames(data: bytes, *, fps: float, max_frames: int, max_side: int | None = None) -> list[Frame]:
    """Upright RGB frames at `fps`, or `max_frames` spread over the whole clip if that is fewer.

    A picture that stays on screen across several sampling times is returned for each of them.
    """
    with open_container(data, "video") as container:
        timeline = _Timeline(container, _video_track(container))
    times_s = timeline.sampling_times(fps, max_frames)
    numbers = [timeline.packet_on_screen(time_s) for time_s in times_s]
    wanted = set(numbers)
    with open_container(data, "video") as container:
        stream = _video_track(container)
        images = {
            frame.pts: _to_image(frame, _pixel_aspect(stream), max_side)
            for frame in _decode(container, stream, timeline.packets_needed_for(wanted))
            if frame.pts in wanted
        }
    if not images:
        raise _no_frames()
    return [Frame(time_s, images[number]) for time_s, number in zip(times_s, numbers, strict=True) if number in images]


class _Timeline:
    """When each packet is shown and which are keyframes, found without decoding. Packets are numbered in file order.

    Skipping packets by this table does the work of seeking, and also works in the many files that have no index,
    no duration, or less video than their header promises.
    """

    def __init__(self, container: InputContainer, stream: av.VideoStream) -> None:
        starts, keyframes, shown = array("d"), array("q"), array("q")
        start = following = end = 0.0
        for number, packet in enumerate(read_packets(container, stream)):
            start = next(time for time in (packet.pts, packet.dts, following) if time is not None)
            following = start + (packet.duration or 0)
            starts.append(start)
            if packet.is_keyframe:
                keyframes.append(number)
            if not packet.is_discard:  # A trimmed clip keeps hidden pictures that the visible ones depend on.
                end = max(end, following) if shown else following
                shown.append(number)
        if not shown:
            raise _no_frames()
        ticks = np.array(starts)
        self._keyframes = np.array(keyframes)
        self._shown = np.array(shown)[np.argsort(ticks[shown], kind="stable")]
        first, tick_s = ticks[self._shown[0]], float(stream.time_base or 0)
        self._starts_s = (ticks - first) * tick_s
        self._shown_starts_s = self._starts_s[self._shown]
        self._duration_s = float(end - first) * tick_s

    def sampling_times(self, fps: float, max_frames: int) -> list[float]:
        """The times at which to take frames: at `fps`, or `max_frames` spread evenly if that is fewer."""
        count = math.ceil(round(self._duration_s * fps, 2)) if len(self._shown) > 1 else 1
        if count <= max_frames:
            return [index / fps for index in range(max(1, count))]
        return np.linspace(0, max(self._shown_starts_s[-1], (count - 1) / fps), max_frames).tolist()

    def packet_on_screen(self, time_s: float) -> int:
        """The number of the packet whose picture shows at that time."""
        # Matroska rounds times to the millisecond.
        return int(self._shown[np.searchsorted(self._shown_starts_s, time_s + 0.001, side="right") - 1])

    def packets_needed_for(self, wanted: set[int]) -> np.ndarray:
        """A mask over packet numbers: each wanted packet, and those back to the keyframe it depends on."""
        needed = np.zeros(max(wanted) + 1, bool)
        for number in wanted:
            # In an open group, a picture stored after a keyframe but shown before it depends on the previous group.
            usable = (self._keyframes <= number) & (self._starts_s[self._keyframes] <= self._starts_s[number])
            needed[self._keyframes[usable].max(initial=0) : number + 1] = True
        return needed


def _no_frames() -> MediaError:
    return MediaError("No frame could be decoded: the video is empty, damaged or cut short.", "invalid_video")


def _video_track(container: InputContainer) -> av.VideoStream:
    cover_art = av.stream.Disposition.attached_pic
    tracks = [stream for stream in container.streams.video if cover_art not in stream.disposition]
    if not tracks:
        raise MediaError("The file has no video track.", "invalid_video")
    if tracks[0].codec_context is None:
        raise MediaError("The video track's codec is not supported.", "invalid_video")
    return tracks[0]


def _decode(container: InputContainer, stream: av.VideoStream, needed: np.ndarray) -> Iterator[av.VideoFrame]:
    """Decodes the needed packets. Each frame's `pts` is the number of the packet it came from."""
    decoder = stream.codec_context
    # Decoders round each side up for alignment before they compare.
    decoder.options = {"max_pixels": str(max(_UNDECLARED_MAX_PIXELS, (decoder.width + 128) * (decoder.height + 128)))}
    # Callers bound their own threads; the default would start one per core for every video.
    decoder.thread_count = 1
    for number, packet in zip(range(len(needed)), read_packets(container, stream), strict=False):
        if not needed[number]:
            continue
        packet.pts = number
        with suppress(av.FFmpegError):
            yield from decoder.decode(packet)
        if number + 1 == len(needed) or not needed[number + 1]:
            with suppress(av.FFmpegError):
                yield from decoder.decode(None)
            decoder.flush_buffers()


def _pixel_aspect(stream: av.VideoStream) -> float:
    """A pixel's width over its height.

    It is the container's figure, or else the codec's, which is known only once a frame is decoded.
    """
    return float(stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1)


def _to_image(frame: av.VideoFrame, pixel_aspect: float, max_side: int | None) -> Image.Image:
    """A frame as an upright RGB picture with square pixels, within `max_side`."""
    # Pixels are made square by shrinking a side, so that the result never exceeds the size that was checked.
    square = max(1, round(frame.width * min(1, pixel_aspect))), max(1, round(frame.height / max(1, pixel_aspect)))
    width, height = fit_within(square, max_side)
    image = Image.fromarray(frame.reformat(width, height, "rgb24", interpolation="BICUBIC", threads=1).to_ndarray())
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    turn = _UPRIGHT.get(tuple(np.sign([a, b, c, d]).tolist()))
    return image if turn is None else image.transpose(turn)
