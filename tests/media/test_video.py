from functools import cache, partial

import numpy as np
import pytest
from PIL import Image, ImageOps

from gateway.errors import MediaError
from gateway.media import video as video_module
from gateway.media.video import check_video, has_sound, sample_frames
from tests.media.samples import corner_colours, damaged, phone_m4a, picture, quadrants, tone, video

OPEN_GROUPS = {"x264-params": "keyint=10:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}
MAKERS = {
    "mp4": partial(video, codec_options={"g": "10"}),
    "open groups": partial(video, codec_options=OPEN_GROUPS),
    "hevc": partial(video, muxer="mov", codec="libx265", codec_options={"x265-params": "keyint=10:log-level=none"}),
    "fragmented mp4": partial(video, live=True, options={"movflags": "empty_moov+frag_keyframe"}),
    "browser webm": partial(video, muxer="webm", codec="libvpx", live=True, codec_options={"g": "10"}),
    "transport stream": partial(video, muxer="mpegts", codec_options={"g": "10"}),
    "avi": partial(video, muxer="avi", codec="mpeg4"),
    "gif": lambda images: picture(images[0], "GIF", save_all=True, append_images=images[1:], duration=100),
}


def numbered(count):
    """Pictures that spell their own index in eight black or white bars."""
    bars = [255 * np.unpackbits(np.array([[index]], np.uint8), axis=1) for index in range(count)]
    return [Image.fromarray(row).resize((128, 32), Image.Resampling.NEAREST).convert("RGB") for row in bars]


def numbers(frames):
    return [int(np.packbits(np.asarray(frame.image)[16, 8::16, 0] > 127)[0]) for frame in frames]


@cache
def six_seconds(kind):
    return MAKERS[kind](numbered(60))


def check(data, max_seconds=60, max_pixels=1_000_000, max_aspect=200):
    check_video(data, max_seconds=max_seconds, max_pixels=max_pixels, max_aspect=max_aspect)


@pytest.mark.parametrize("kind", MAKERS)
def test_frames_are_sampled_by_time(kind):
    frames = sample_frames(six_seconds(kind), fps=2, max_frames=100)
    assert [frame.time_s for frame in frames] == [index / 2 for index in range(12)]
    assert numbers(frames) == list(range(0, 60, 5))


@pytest.mark.parametrize("kind", MAKERS)
def test_too_many_frames_are_spread_over_the_whole_clip(kind):
    assert numbers(sample_frames(six_seconds(kind), fps=2, max_frames=4)) == [0, 19, 39, 59]


@pytest.mark.parametrize("kind", MAKERS)
def test_limits_name_both_numbers(kind):
    check(six_seconds(kind), max_seconds=6.3, max_pixels=128 * 32, max_aspect=4)
    for limit, message in [
        ({"max_seconds": 5}, r"(too|[\d.]+ seconds) long.*limit is 5 seconds"),
        ({"max_pixels": 4000}, r"4,096 pixels.*limit is 4,000"),
        ({"max_aspect": 3}, r"4:1.*limit is 3:1"),
    ]:
        with pytest.raises(MediaError, match=message) as caught:
            check(six_seconds(kind), **limit)
        assert caught.value.code == "limit_exceeded"


def test_a_variable_frame_rate_gives_what_is_on_screen_at_each_time():
    data = video(numbered(6), times_s=[0, 0.1, 0.2, 2.5, 2.6, 4], codec_options={"bf": "0"})
    assert numbers(sample_frames(data, fps=1, max_frames=100)) == [0, 2, 2, 4, 5]


@pytest.mark.parametrize("kind", ["mp4", "browser webm", "gif"])
def test_one_frame_is_a_video(kind):
    data = MAKERS[kind](numbered(8)[7:])
    check(data)
    assert numbers(sample_frames(data, fps=30, max_frames=8)) == [7]


def test_only_the_groups_that_hold_a_sample_are_decoded(monkeypatch):
    decoded = []
    decode = video_module._decode

    def counting(*arguments):
        for frame in decode(*arguments):
            decoded.append(frame.pts)
            yield frame

    monkeypatch.setattr(video_module, "_decode", counting)
    assert numbers(sample_frames(MAKERS["mp4"](numbered(250)), fps=1, max_frames=3)) == [0, 124, 249]
    assert len(decoded) <= 30


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_the_rotation_tag_is_applied(rotation, mirrored):
    data = video([quadrants()] * 2, rotation=rotation, mirrored=mirrored)
    expected = quadrants(48, 32).rotate(rotation, expand=True)
    expected = ImageOps.mirror(expected) if mirrored else expected
    [frame] = sample_frames(data, fps=1, max_frames=1, max_side=48)
    assert (frame.image.size, corner_colours(frame.image)) == (expected.size, corner_colours(expected))


def test_wide_pixels_are_made_square():
    data = video([quadrants(64, 64)], codec_options={"x264-params": "sar=2/1"})
    assert sample_frames(data, fps=1, max_frames=1)[0].image.size == (64, 32)


def test_a_video_cut_short_is_sampled_as_far_as_it_goes():
    data = six_seconds("browser webm")
    found = numbers(sample_frames(data[: 2 * len(data) // 3], fps=1, max_frames=100))
    assert found in ([0, 10, 20], [0, 10, 20, 30])


def test_a_sound_track_is_noticed():
    assert has_sound(video(numbered(5), sound=tone(0.5)))
    assert not has_sound(six_seconds("mp4"))
    assert not has_sound(six_seconds("gif"))


@pytest.mark.parametrize("read", [check, partial(sample_frames, fps=1, max_frames=4)])
@pytest.mark.parametrize(
    ("make", "cause"),
    [(lambda: b"", "empty"), (lambda: b"<html></html>", "not video"), (lambda: phone_m4a(tone(1)), "no video track")],
)
def test_other_files_are_refused_with_the_cause(read, make, cause):
    with pytest.raises(MediaError, match=cause) as caught:
        read(make())
    assert caught.value.code == "invalid_video"


@pytest.mark.parametrize("kind", MAKERS)
def test_damage_gives_frames_or_a_media_error(kind):
    for data in damaged(six_seconds(kind)):
        try:
            check(data)
            assert 1 <= len(sample_frames(data, fps=1, max_frames=4, max_side=64)) <= 4
        except MediaError as error:
            assert error.code in ("invalid_video", "limit_exceeded")
