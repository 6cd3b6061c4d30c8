"""Reads a multipart form as it arrives. Its one file goes to disk once it is large."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from tempfile import SpooledTemporaryFile
from typing import Any, BinaryIO, TypeVar, cast

from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from gateway.errors import ApiError, invalid
from gateway.http.exchange import Exchange
from gateway.pipelines.context import ThreadPool
from gateway.wire.decoding import convert

T = TypeVar("T")

_MEMORY_BYTES = 1 << 20
_MAX_PARTS = 1000
# Fields that hold short recordings as text, with a limit of their own: four clips of 10 s, as 48 kHz stereo wav.
_CLIP_FIELDS, _CLIP_BYTES = ("known_speaker_references",), 16 << 20


@dataclass
class Form:
    """A multipart form's one file and its text fields."""

    file: BinaryIO | None = None
    fields: defaultdict[str, list[bytearray]] = field(default_factory=lambda: defaultdict(list))
    """By name, without the brackets that mark a list."""

    def read(self, shape: type[T], lists: frozenset[str] = frozenset()) -> T:
        """Converts the fields to a `shape`.

        An empty field counts as absent. Of a repeated field that is not in `lists`, the last counts.
        """
        values: dict[str, Any] = {}
        for name, parts in self.fields.items():
            if texts := [part.decode(errors="replace") for part in parts if part]:
                values[name] = texts if name in lists else texts[-1]
        return convert(values, shape, from_text=True)


@asynccontextmanager
async def read_form(exchange: Exchange, file_field: str, pool: ThreadPool) -> AsyncIterator[Form]:
    """Parses a request's multipart body as it arrives. The file lasts as long as the block."""
    kind, options = parse_options_header(exchange.request.headers.get("content-type", ""))
    if kind != "multipart/form-data":
        raise ApiError(f"Send multipart/form-data, with the audio in a part named `{file_field}`.", "invalid_form")
    with _Upload(_MEMORY_BYTES) as file:
        reader = _FormBuilder(file_field, cast(BinaryIO, file))
        try:
            with PushMultipartParser(options.get("boundary", ""), max_segment_count=_MAX_PARTS) as parser:
                async with aclosing(exchange.body()) as pieces:
                    async for piece in pieces:
                        if not piece or parser.closed:
                            continue
                        if file.tell() + len(piece) > _MEMORY_BYTES:
                            await pool.run(reader.feed, parser, piece)
                        else:
                            reader.feed(parser, piece)
        except MultipartError as error:
            raise ApiError(f"The multipart form cannot be read: {error}", "invalid_form") from None
        yield reader.form


class _Upload(SpooledTemporaryFile[bytes]):
    """An uploaded file, which reads as empty once it is closed."""

    def read(self, size: int = -1, /) -> bytes:
        """Reads, or gives nothing if the file is closed: after a hang-up a thread may still be decoding it."""
        try:
            return super().read(size)
        except ValueError:
            return b""


class _FormBuilder:
    """Builds a `Form` from the pieces of a multipart body, within the limits."""

    def __init__(self, file_field: str, file: BinaryIO) -> None:
        self.form = Form()
        self._file_field = file_field
        self._file = file
        self._name = ""
        self._text_bytes = self._clip_bytes = 0

    def feed(self, parser: PushMultipartParser, piece: bytes) -> None:
        for event in parser.parse(piece):
            if isinstance(event, MultipartSegment):
                self._begin_part((event.name or "").removesuffix("[]"))
            elif event and self._name == self._file_field:
                self._file.write(event)
            elif event:
                self._add_text(event)

    def _begin_part(self, name: str) -> None:
        self._name = name
        if name != self._file_field:
            self.form.fields[name].append(bytearray())
        elif self.form.file is None:
            self.form.file = self._file
        else:
            raise invalid(name, "a request takes one file")

    def _add_text(self, text: bytes | bytearray) -> None:
        if self._name in _CLIP_FIELDS:
            self._clip_bytes += len(text)
        else:
            self._text_bytes += len(text)
        if self._clip_bytes > _CLIP_BYTES:
            raise ApiError(
                f"`{self._name}` exceeds the limit of {_CLIP_BYTES:,} bytes.", "limit_exceeded", param=self._name
            )
        if self._text_bytes > _MEMORY_BYTES:
            message = f"The form's parts other than `{self._file_field}` exceed the limit of {_MEMORY_BYTES:,} bytes."
            raise ApiError(message, "limit_exceeded")
        self.form.fields[self._name][-1] += text
