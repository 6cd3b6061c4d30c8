"""Reads a client's JSON into a struct: strict about limits, forgiving about what clients commonly get wrong."""

import json
import math
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import inspect

from gateway.errors import ApiError, invalid, quoted

T = TypeVar("T")

# An empty list takes 3 bytes to send and 64 to hold, so the body limit alone does not bound memory.
_MAX_VALUES = 1_000_000
MAX_TEXT_BYTES = 8_000_000
"""About two million tokens."""
_SCAN_BYTES = 1 << 18
_WIDE_ESCAPE = re.compile(rb"\\u(?:[^0]|0[^0]|00[^0-7])")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_BRACKETS = bytes.maketrans(b"{}", b"[]")
_LOCATION = re.compile(r" - at (?:`key` in )?`\$\.?([^`]*)`$")
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_ANYTHING = inspect.AnyType()
_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)


def decode(raw: bytes | bytearray, shape: type[T], max_depth: int) -> T:
    """Parses a client's JSON into a `shape`, within the limits. Raises an `ApiError` that names the fault."""
    _check_structure(raw, max_depth)
    _check_wide_text(raw)
    try:
        try:
            value = msgspec.json.decode(memoryview(raw)[len(BOM_UTF8) * raw.startswith(BOM_UTF8) :])
        except msgspec.DecodeError:
            if len(raw) > MAX_TEXT_BYTES and not raw.isascii():
                raise  # As one string, it could take four times its size.
            # Slower, but it takes lone surrogates and NaN, which are then mended or named.
            value = json.loads(raw.decode("utf-8-sig", "surrogatepass"))
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ApiError(f"The request is not valid JSON: {error}", "invalid_json") from None
    return convert(value, shape)


def convert(value: Any, shape: type[T], *, from_text: bool = False) -> T:
    """Converts parsed JSON to a `shape`, or raises an `ApiError` that names the field.

    Null means the default, and choices may be in any letter case. `from_text` reads numbers from a form's text.
    """
    try:
        return msgspec.convert(_normalize(value, _type_info(shape), ""), shape, strict=not from_text, str_keys=True)
    except msgspec.ValidationError as error:
        problem, *location = _LOCATION.split(str(error))
    param = location[0] if location else ""
    if absent := _MISSING.fullmatch(problem):
        raise missing(_field_path(param, absent[1]))
    raise invalid(param, problem[:200])


def missing(param: str) -> ApiError:
    return ApiError(f"The parameter `{param}` is required.", "missing_required_parameter", param=param)


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(f"`{param}` is not supported: {reason}.", "unsupported_parameter", param=param)


def _check_structure(raw: bytes | bytearray, max_depth: int) -> None:
    """Raises if the JSON is nested too deeply or has too many values, without building any."""
    if len(raw) <= _SCAN_BYTES and raw.count(b"[") + raw.count(b"{") <= max_depth:
        return
    depth = values = quotes = 0
    for piece in _pieces(raw):
        marks = np.frombuffer(piece.translate(_BRACKETS, _NOT_STRUCTURE), np.uint8)
        is_quote = marks == ord('"')
        marks = marks[((quotes + np.cumsum(is_quote)) % 2 == 0) & ~is_quote]
        steps = (marks == ord("[")).astype(np.int64) - (marks == ord("]"))
        if depth + np.cumsum(steps).max(initial=0) > max_depth:
            raise ApiError(f"The JSON is nested more deeply than the limit of {max_depth} levels.", "limit_exceeded")
        quotes += int(is_quote.sum())
        depth += int(steps.sum())
        values += int((steps >= 0).sum())
        if values > _MAX_VALUES:
            raise ApiError(f"The JSON has more values than the limit of {_MAX_VALUES:,}.", "limit_exceeded")


def _check_wide_text(raw: bytes | bytearray) -> None:
    """Raises if the strings that are not ASCII, and so are not files, are too long.

    Python may hold one at four bytes a character.
    """
    if len(raw) <= MAX_TEXT_BYTES:
        return
    total = length = 0
    is_wide = False
    for piece in _pieces(raw):
        # The strings that lie wholly inside a piece are short, and are counted as one.
        head, _, rest = piece.partition(b'"')
        middle, _, tail = rest.rpartition(b'"')
        for index, part in enumerate([head, middle, tail] if b'"' in piece else [head]):
            if index:
                total, length, is_wide = total + length * is_wide, 0, False
            length += len(part)
            is_wide = is_wide or not part.isascii() or bool(_WIDE_ESCAPE.search(part))
        if total + length * is_wide > MAX_TEXT_BYTES:
            message = f"The request has more than {MAX_TEXT_BYTES:,} bytes of text, which no model can read."
            raise ApiError(message, "limit_exceeded")


def _pieces(raw: bytes | bytearray) -> Iterator[bytes]:
    """The JSON a little at a time, without its escaped backslashes and quotes."""
    escape = b""
    for start in range(0, len(raw), _SCAN_BYTES):
        piece = (escape + raw[start : start + _SCAN_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        yield piece


def _normalize(value: Any, expected: inspect.Type, path: str) -> Any:
    """Mends what clients commonly get wrong in a value, and leaves wrong types for msgspec to report."""
    options = expected.types if isinstance(expected, inspect.UnionType) else (expected,)
    if isinstance(value, str):
        for option in options:
            if isinstance(option, inspect.LiteralType):
                return _choice(value, option.values, path)
        return _without_lone_surrogates(value)
    if isinstance(value, list):
        item = next((option.item_type for option in options if isinstance(option, inspect.ListType)), _ANYTHING)
        return [_normalize(each, item, f"{path}[{index}]") for index, each in enumerate(value)]
    if isinstance(value, dict):
        if structs := [option for option in options if isinstance(option, inspect.StructType)]:
            return _normalize_struct(value, structs, path)
        return {_without_lone_surrogates(key): _normalize(each, _ANYTHING, path) for key, each in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        raise invalid(path, "a number must be finite")
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise invalid(path, "a whole number must fit in 64 bits")
    return value


def _normalize_struct(value: dict[str, Any], structs: list[inspect.StructType], path: str) -> dict[str, Any]:
    """Normalizes an object's fields, drops its nulls, and fills in its tag.

    In a tagged union, an object without a tag is of the first kind, unless it has just what another requires.
    """
    struct, tidied = structs[0], {}
    if tag_field := struct.tag_field:
        if not value.get(tag_field) and (names := {name for name, each in value.items() if each is not None}):
            exact = (
                each for each in structs if names == {field.encode_name for field in each.fields if field.required}
            )
            struct = next(exact, struct)
        by_tag = {option.tag: option for option in structs}
        tag = _choice(str(value.get(tag_field) or struct.tag), tuple(by_tag), _field_path(path, tag_field))
        struct, tidied[tag_field] = by_tag[tag], tag
    for field in struct.fields:
        if (given := value.get(field.encode_name)) is not None:
            tidied[field.encode_name] = _normalize(given, field.type, _field_path(path, field.encode_name))
    return tidied


def _choice(value: str, choices: tuple[Any, ...], path: str) -> str:
    """The value in small letters. Raises unless that is one of `choices`."""
    if (choice := value.lower()) not in choices:
        raise invalid(path, f"{quoted(value)} is not one of {', '.join(map(str, choices))}")
    return choice


def _without_lone_surrogates(text: str) -> str:
    """Replaces half a surrogate pair, which JavaScript leaves where it cuts a string and UTF-8 cannot carry."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _field_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
