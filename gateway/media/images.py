"""Checks and decodes pictures into upright RGB."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFilter, UnidentifiedImageError

from gateway.errors import MediaError
from gateway.media.limits import check_dimensions

pillow_heif.register_heif_opener()
# Pillow's own limit is process-wide and lower than ours may be; `check_image` takes its place.
Image.MAX_IMAGE_PIXELS = None

# Pillow knows dozens more, some of which (EPS) run another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "BMP", "TIFF")
_SAMPLED_SIDE, _NOTICEABLE_SHARE = 512, 0.05
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def check_image(data: bytes, *, max_pixels: int, max_aspect: float) -> None:
    """Raises unless the header is that of a picture within the limits. No pixel is decoded."""
    with _as_media_error():
        # Merely opening an animated GIF or PNG makes Pillow fill a canvas, so their sizes are read by hand first.
        for size in _canvas_sizes(data):
            check_dimensions("image", *size, max_pixels=max_pixels, max_aspect=max_aspect)
        with _open(data) as image:
            check_dimensions("image", *image.size, max_pixels=max_pixels, max_aspect=max_aspect)


def decode_image(data: bytes, *, max_side: int | None = None) -> Image.Image:
    """The picture, or an animation's first frame, as a person sees it. Call `check_image` first: this has no limit."""
    with _as_media_error(), _open(data) as source:
        if max_side is not None:
            source.draft(None, fit_within(source.size, max_side))
        source.load()
        image = _to_rgb(source)
        image = image.resize(fit_within(image.size, max_side), Image.Resampling.BICUBIC, reducing_gap=3)
        image.info.clear()
        turn = _upright_turn(source)
        return image if turn is None else image.transpose(turn)


def fit_within(size: tuple[int, int], max_side: int | None) -> tuple[int, int]:
    """`size`, shrunk in proportion if its longer side exceeds `max_side`."""
    if max_side is None or max(size) <= max_side:
        return size
    scale = max_side / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


@contextmanager
def _as_media_error() -> Iterator[None]:
    """Turns whatever Pillow raises in the block into a `MediaError`."""
    try:
        yield
    except MediaError:
        raise
    except UnidentifiedImageError as error:
        raise MediaError(
            f"The file is not an image in a supported format ({', '.join(_FORMATS)}).", "invalid_image"
        ) from error
    except Exception as error:  # Pillow's parsers report damage with almost every built-in exception.
        raise MediaError("The image is damaged or cut short.", "invalid_image") from error


def _open(data: bytes) -> Image.Image:
    if not data:
        raise MediaError("The image file is empty.", "invalid_image")
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _canvas_sizes(data: bytes) -> Iterator[tuple[int, int]]:
    """The sizes that a GIF's or a PNG's header states, read without Pillow."""
    if data.startswith(b"GIF8"):
        yield _gif_size(data)
    elif data.startswith(b"\x89PNG"):
        position, kind = 8, b""
        while kind not in (b"IDAT", b"fdAT"):
            length, kind = struct.unpack_from(">I4s", data, position)
            if kind == b"IHDR":
                yield struct.unpack_from(">II", data, position + 8)
            position += length + 12


def _gif_size(data: bytes) -> tuple[int, int]:
    """A GIF's declared screen, grown to hold the first frame as Pillow grows it."""
    screen_width, screen_height, flags = struct.unpack_from("<HHB", data, 6)
    palette_bytes = 3 * 2 ** ((flags & 7) + 1) if flags & 0x80 else 0
    position = 13 + palette_bytes
    while data[position] != ord(","):
        if data[position] == ord("!"):  # An extension: a label, then blocks that each start with their length.
            position += 2
            while data[position]:
                position += data[position] + 1
        position += 1
    left, top, width, height = struct.unpack_from("<4H", data, position + 1)
    return max(screen_width, left + width), max(screen_height, top + height)


def _to_rgb(image: Image.Image) -> Image.Image:
    """Converts to 8-bit RGB, with a plain background behind what is transparent."""
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    background = Image.new("RGB", image.size, _background_for(layer))
    background.paste(layer, mask=layer)
    return background


def _background_for(layer: Image.Image) -> str:
    """The colour to put behind a transparent picture: white, unless shapes at its edge would vanish in that."""
    small = layer.resize(fit_within(layer.size, _SAMPLED_SIDE), Image.Resampling.BOX)
    alpha = small.getchannel("A")
    on_edge = np.asarray(alpha) * (np.asarray(alpha.filter(ImageFilter.MinFilter(3))) < 128)
    greys = np.asarray(small.convert("L"))
    light, dark = (on_edge[side].sum() / max(1, on_edge.sum()) for side in (greys > 215, greys < 70))
    if light < _NOTICEABLE_SHARE:
        return "white"
    return "black" if dark < _NOTICEABLE_SHARE else "gray"


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scales deep greyscale, which Pillow's own conversion would clip to white."""
    values = np.asarray(image)
    if image.mode == "F":
        levels = np.nan_to_num(values) * (255 if np.nanmax(values) <= 1 else 1)
    else:
        levels = values >> max(8, int(values.max()).bit_length() - 8)
    grey = levels.clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        return Image.fromarray(
            np.dstack([grey, np.where(values == image.info["transparency"], 0, 255).astype(np.uint8)])
        )
    return Image.fromarray(grey)


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    """The rotation or flip that the picture's EXIF orientation asks for."""
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Broken metadata is no reason to refuse good pixels.
        return None
