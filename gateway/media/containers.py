"""Opens uploaded audio and video so that the decoder sees those bytes and nothing else."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import BinaryIO, Literal, cast

import av
from av.container import InputContainer
from av.stream import Stream

from gateway.errors import MediaError

# Self-contained formats only: playlists, concat lists and image sequences name other files.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,gif,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,w64,wav,wv"
)
# No protocol is called "none", so even a listed format (QuickTime has external references) can open nothing.
_CONTAINER_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
# FFmpeg would otherwise decode a picture while opening, before anyone has checked its size.
_PROBE_OPTIONS = {"skip_frame": "all"}
# These have no dependable length field: FFmpeg extrapolates from the first frames' bit rate.
_GUESSED_DURATION = frozenset({"aac", "ac3", "amr", "eac3", "mp3"})
_MAX_WAV_CHUNKS = 1000
_OPENING_PACKETS = 16


class _NamelessFile:
    """A file without its name, which FFmpeg would take as a hint to the format."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.tell = file.tell

    def read(self, size: int) -> bytes:
        return self._file.read(size)

    def seek(self, offset: int, whence: int) -> int:
        # Damaged files hold impossible offsets. Demuxers recover from a failed seek, but not from an exception.
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            return -1


class SharedFile(io.RawIOBase):
    """A view of a file with a read position of its own, so that several readers can take turns."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._position = file, 0

    @classmethod
    def of(cls, source: bytes | BinaryIO) -> bytes | BinaryIO:
        """The source for one more reader. Bytes need no view."""
        return source if isinstance(source, bytes | bytearray | memoryview) else cast(BinaryIO, cls(source))

    def read(self, size: int = -1) -> bytes:
        self._file.seek(self._position)
        data = self._file.read(size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._file.seek(self._position)
        self._position = self._file.seek(offset, whence)
        return self._position

    def tell(self) -> int:
        return self._position


class _WavFile(_NamelessFile):
    """A wav file that limits how many chunks FFmpeg may walk.

    FFmpeg walks every chunk of a wav, asking for the file's size at each, and eight zeros of padding are a chunk.

    Once the walk is too long, the file seems to end, until FFmpeg goes back to the sound.
    """

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self._chunks = self._read_to = 0

    def read(self, size: int) -> bytes:
        data = super().read(size) if self._chunks <= _MAX_WAV_CHUNKS else b""
        self._read_to += len(data)
        return data

    def seek(self, offset: int, whence: int) -> int:
        if whence == io.SEEK_END:
            self._chunks += 1
        else:
            self._chunks, self._read_to = 0 if offset < self._read_to else self._chunks, offset
        return super().seek(offset, whence)


@contextmanager
def open_container(source: bytes | BinaryIO, kind: Literal["audio", "video"]) -> Iterator[InputContainer]:
    """Opens `source` from its start, and leaves a file object open and rewound. `kind` words the errors."""
    file = io.BytesIO(source) if isinstance(source, bytes | bytearray | memoryview) else source
    if file.seek(0, io.SEEK_END) == 0:
        raise MediaError(f"The {kind} file is empty.", f"invalid_{kind}")
    file.seek(0)
    view = _WavFile(file) if file.read(12)[8:] == b"WAVE" else _NamelessFile(file)
    file.seek(0)
    try:
        with av.open(
            view,
            mode="r",
            container_options=_CONTAINER_OPTIONS,
            options=_PROBE_OPTIONS,
            metadata_errors="replace",
        ) as container:
            yield container
    except av.FFmpegError as error:
        raise MediaError(
            f"The file is not {kind} in a supported format, or it is damaged or cut short.", f"invalid_{kind}"
        ) from error
    finally:
        # An abandoned generator may get here after the file's owner has closed it.
        with suppress(ValueError):
            file.seek(0)


def declared_seconds(container: InputContainer, stream: Stream) -> float | None:
    """The length that the header states, if it states one."""
    if container.format.name in _GUESSED_DURATION:
        return None
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return container.duration / av.time_base if container.duration else None


def start_seconds(source: bytes | BinaryIO) -> float:
    """Where a file's timestamps begin.

    The timestamp that a player shows as 0:00. FFmpeg's own figure can miss a video track that starts first.
    """
    with open_container(source, "audio") as container:
        starts_s = [(container.start_time or 0) / av.time_base]
        with suppress(av.FFmpegError):
            for packet in islice(container.demux(), _OPENING_PACKETS):
                if packet.pts is not None and packet.time_base and packet.stream.type == "video":
                    starts_s.append(max(0.0, float(packet.pts * packet.time_base)))
        return min(starts_s)


def read_packets(container: InputContainer, stream: Stream) -> Iterator[av.Packet]:
    """The stream's packets, up to the end of the file or the point where it stops making sense."""
    try:
        for packet in container.demux(stream):
            if packet.size:
                yield packet
    except av.FFmpegError:
        return


def elapsed_seconds(container: InputContainer, stream: Stream) -> Iterator[float]:
    """The stream's length so far after each packet. Nothing is decoded."""
    tick_s = float(stream.time_base or 0)
    first = None
    for packet in read_packets(container, stream):
        if packet.pts is None or packet.is_discard:
            yield 0.0
            continue
        first = packet.pts if first is None else first
        yield (packet.pts + (packet.duration or 0) - first) * tick_s
