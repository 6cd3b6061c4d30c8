"""Media sent inside a request, as base64 or a data URL."""

import binascii
import io
import re
from contextlib import suppress

import msgspec

from gateway.errors import MediaError

_TO_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n"
# One call over a huge text would copy all of it several times, and hold the GIL throughout.
_PIECE_CHARACTERS = 1 << 20
# Browsers put bare commas in the type ("video/webm;codecs=vp8,opus"), so the first comma need not end the header.
_DATA_URL_HEADER = re.compile(r"data:.{0,1000}?; ?base64,", re.IGNORECASE)


def decode_base64(text: str) -> bytes:
    """Decodes base64 in either alphabet, with or without line breaks and padding."""
    if len(text) <= _PIECE_CHARACTERS:
        with suppress(ValueError, msgspec.ValidationError):
            return msgspec.convert(text, bytes)
    return _decode_from(text, 0)


def decode_data_url(url: str) -> bytes:
    """The payload of a base64 data URL. The declared type is ignored, since clients so often get it wrong."""
    header = _DATA_URL_HEADER.match(url)
    if header is None:
        raise MediaError("A data URL must have the form data:<type>;base64,<data>.", "invalid_url")
    return _decode_from(url, header.end())


def _decode_from(text: str, start: int) -> bytes:
    """Decodes the base64 from `start` on, a piece at a time."""
    decoded = io.BytesIO()
    held = b""
    try:
        for position in range(start, len(text), _PIECE_CHARACTERS):
            piece = text[position : position + _PIECE_CHARACTERS].encode("ascii")
            held += piece.translate(_TO_STANDARD_ALPHABET, _WHITESPACE)
            # The last group waits, because only the end of the text may be short or padded.
            ready = max(0, len(held) - 4) // 4 * 4
            if held.find(b"=", 0, ready) >= 0:
                raise ValueError("padding before the end")
            decoded.write(binascii.a2b_base64(held[:ready], strict_mode=True))
            held = held[ready:]
        held = held.rstrip(b"=")
        decoded.write(binascii.a2b_base64(held + b"=" * (-len(held) % 4), strict_mode=True))
    except ValueError as error:
        raise MediaError("The data is not valid base64.", "invalid_base64") from error
    return decoded.getvalue()
