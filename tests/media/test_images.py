import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw

from gateway.errors import MediaError
from gateway.media.images import check_image, decode_image
from tests.media.samples import BLUE, GREEN, RED, YELLOW, corner_colours, damaged, picture, quadrants

UPRIGHT = [RED, GREEN, BLUE, YELLOW]
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "BMP", "TIFF"]


def check(data, max_pixels=100_000_000):
    check_image(data, max_pixels=max_pixels, max_aspect=200)


def png_declaring(width, height):
    data = picture(quadrants())
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("format", "mode"), [*((format, "RGB") for format in FORMATS), ("PNG", "P"), ("JPEG", "CMYK"), ("TIFF", "CMYK")]
)
def test_every_format_and_colour_model_becomes_rgb(format, mode):
    data = picture(quadrants().convert(mode), format)
    check(data)
    image = decode_image(data)
    assert (image.mode, image.size, corner_colours(image)) == ("RGB", (96, 64), UPRIGHT)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF"])
def test_every_orientation_comes_out_upright(format, orientation):
    image = decode_image(picture(quadrants(), format, orientation=orientation), max_side=48)
    assert (image.size, corner_colours(image)) == ((48, 32), UPRIGHT)
    assert not image.getexif()


def test_broken_exif_does_not_spoil_the_picture():
    assert corner_colours(decode_image(picture(quadrants(), "PNG", exif=b"Exif\0\0nonsense"))) == UPRIGHT


@pytest.mark.parametrize(("format", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("WEBP", "RGBA"), ("GIF", "RGBA")])
def test_transparency_is_laid_on_white(format, mode):
    image = Image.new("RGBA", (32, 32), (0, 0, 0, 0))
    image.paste((0, 0, 0, 255), (0, 0, 32, 16))
    assert corner_colours(decode_image(picture(image.convert(mode), format))) == [(0, 0, 0)] * 2 + [(255,) * 3] * 2


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bit_grey_is_scaled_not_clipped(format):
    image = decode_image(picture(Image.fromarray(np.array([[0, 200, 0x8000, 0xFFFF]], np.uint16)), format))
    assert np.asarray(image)[0, :, 0].tolist() == [0, 0, 128, 255]


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(format):
    data = picture(quadrants(), format, save_all=True, append_images=[Image.new("RGB", (96, 64))], loop=0)
    check(data)
    assert corner_colours(decode_image(data)) == UPRIGHT


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_pictures_shrink_in_proportion_and_never_grow(format):
    data = picture(quadrants(1600, 900), format)
    assert decode_image(data, max_side=160).size == (160, 90)
    assert decode_image(data, max_side=4000).size == (1600, 900)


@pytest.mark.filterwarnings("error")
def test_the_configured_pixel_limit_is_the_only_one():
    data = png_declaring(20_000, 20_000)
    check(data, max_pixels=400_000_000)
    with pytest.raises(MediaError, match=r"400,000,000 pixels.*limit is 100,000,000") as caught:
        check(data)
    assert caught.value.code == "limit_exceeded"


def test_a_gif_frame_larger_than_its_screen_is_refused_unopened(monkeypatch):
    data = picture(Image.new("P", (5, 7)), "GIF", disposal=2, comment="a, b")
    data = data.replace(b",\0\0\0\0\5\0\7\0", b",\0\0\0\0\xff\xff\xff\xff")
    monkeypatch.delattr(Image, "open")
    with pytest.raises(MediaError, match="65535x65535"):
        check(data)


@pytest.mark.parametrize("size", [(201, 1), (1, 201)])
def test_the_aspect_limit_holds_both_ways(size):
    check(picture(Image.new("RGB", (200, 1)), "JPEG"))
    with pytest.raises(MediaError, match=r"201:1.*limit is 200:1"):
        check(picture(Image.new("RGB", size), "JPEG"))


@pytest.mark.parametrize("read", [check, decode_image])
@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (b"<html></html>", "not an image"), (picture(quadrants(8, 8), "EPS"), "not an image")],
    ids=["empty", "html", "eps"],
)
def test_other_files_are_refused_with_the_cause(read, data, cause):
    with pytest.raises(MediaError, match=cause) as caught:
        read(data)
    assert caught.value.code == "invalid_image"


def test_a_picture_cut_short_is_refused():
    with pytest.raises(MediaError, match="cut short"):
        decode_image(picture(quadrants(), "JPEG")[:-100])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_damage_gives_a_picture_or_a_media_error(format):
    for data in damaged(picture(quadrants(), format)):
        try:
            check(data, max_pixels=1_000_000)
            assert decode_image(data).mode == "RGB"
        except MediaError as error:
            assert error.code in ("invalid_image", "limit_exceeded")


@pytest.mark.parametrize("form", ["PNG", "GIF", "WEBP"])
@pytest.mark.parametrize(("inks", "background"), [(["black"], 255), (["white"], 0), (["white", "black"], 128)])
def test_text_of_any_shade_shows_on_a_transparent_picture(form, inks, background):
    picture, file = Image.new("RGBA", (1600, 400)), io.BytesIO()
    for line, ink in enumerate(inks):
        ImageDraw.Draw(picture).text((20, 100 * line), "OPEN", ink, font_size=30)
    picture.save(file, form, lossless=True)
    greys = np.asarray(decode_image(file.getvalue()).convert("L")).astype(int)
    assert greys[-1, -1] == background
    assert all(np.abs(greys[100 * line : 100 * line + 50] - background).max() > 100 for line in range(len(inks)))
