import io
import tracemalloc
import wave
from functools import partial

import av
import numpy as np
import pytest

from gateway.errors import MediaError
from gateway.media.audio import check_recording, decode_audio
from tests.media import samples
from tests.media.samples import RATE, hiss, quadrants, recording, silence, tone, video

MAKERS = {
    "browser webm": samples.browser_webm,
    "fragmented mp4": samples.fragmented_mp4,
    "m4a": samples.phone_m4a,
    "telephone": samples.telephone_wav,
    "video": samples.video_with_sound,
    "8-bit wav": partial(recording, codec="pcm_u8", rate=11025),
    "24-bit wav": partial(recording, codec="pcm_s24le", rate=96000, layout="stereo"),
    "64-bit wav": partial(recording, codec="pcm_s64le"),
    "float 5.1 wav": partial(recording, codec="pcm_f64le", layout="5.1"),
    "7.1 wavpack": partial(recording, muxer="wv", codec="wavpack", layout="7.1"),
    "open-ended wav": partial(recording, live=True),
    "streamed flac": partial(recording, muxer="flac", codec="flac", live=True),
    "mp3": partial(recording, muxer="mp3", codec="libmp3lame", rate=44100, layout="stereo"),
    "adts": partial(recording, muxer="adts", codec="aac"),
    "ogg": partial(recording, muxer="ogg", codec="libopus", rate=48000),
    "aiff": partial(recording, muxer="aiff", codec="pcm_s16be"),
}


def decode(source, max_seconds=3600, **options):
    return np.concatenate(list(decode_audio(source, max_seconds=max_seconds, **options)))


def check(source, max_seconds=3600):
    check_recording(source, max_seconds=max_seconds)


def pitch_hz(audio, rate=RATE):
    return np.abs(np.fft.rfft(audio)).argmax() * rate / len(audio)


@pytest.mark.parametrize("kind", MAKERS)
def test_every_kind_of_recording_gives_the_same_sound_and_meets_the_same_limit(kind):
    data = MAKERS[kind](tone(2))
    check(data, 2.3)
    audio = decode(data)
    assert audio.dtype == np.float32
    assert len(audio) / RATE == pytest.approx(2, abs=0.12)
    assert pitch_hz(audio) == pytest.approx(440, abs=1)
    assert 0.24 < audio.std() < 0.37
    assert abs(audio.mean()) < 0.01
    for read in (check, decode):
        with pytest.raises(MediaError, match=r"(too|[\d.]+ seconds) long.*limit is 1.5 seconds") as caught:
            read(data, 1.5)
        assert caught.value.code == "limit_exceeded"


def test_a_recording_of_exactly_the_limit_is_accepted_at_any_output_rate():
    data = recording(tone(7), rate=44100)
    check(data, 7)
    assert len(decode(data, 7, rate=24000)) == 7 * 24000


def test_a_header_that_understates_the_length_does_not_lift_the_limit():
    data = bytearray(recording(tone(5), "flac", "flac"))
    data[22:26] = RATE.to_bytes(4, "big")  # The total number of samples.
    check(bytes(data), 2)
    with pytest.raises(MediaError, match="limit is 2 seconds"):
        decode(bytes(data), 2)


def test_rate_and_layout_may_change_midway():
    first = recording(tone(1), "adts", "aac", rate=22050)
    second = recording(tone(1, 880), "adts", "aac", rate=48000, layout="stereo")
    audio = decode(first + second)
    assert len(audio) / RATE == pytest.approx(2, abs=0.15)
    assert [pitch_hz(half) for half in np.array_split(audio, 2)] == pytest.approx([440, 880], abs=2)


def test_a_file_object_is_read_whatever_its_name_and_position_and_is_left_rewound(tmp_path):
    path = tmp_path / "list.m3u8"
    path.write_bytes(samples.phone_m4a(tone(1)))
    with path.open("rb") as file:
        file.seek(100)
        check(file)
        assert file.tell() == 0
        assert pitch_hz(decode(file)) == pytest.approx(440, abs=1)


@pytest.mark.parametrize("kind", ["browser webm", "fragmented mp4", "telephone", "streamed flac", "mp3"])
def test_a_file_cut_short_gives_what_can_be_decoded(kind):
    data = MAKERS[kind](tone(4))
    check(data[: len(data) // 2])
    assert 1.2 < len(decode(data[: len(data) // 2])) / RATE < 2.2


@pytest.mark.parametrize("read", [check, decode])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "empty"),
        (lambda: b"Dear diary, this is not audio.\n" * 40, "not audio"),
        (lambda: recording(tone(1))[:78], "empty"),
        (lambda: samples.phone_m4a(tone(1))[:2000], "cut short"),
        (lambda: video([quadrants()]), "no sound track"),
    ],
)
def test_unusable_files_are_refused_with_the_cause(read, make, cause):
    with pytest.raises(MediaError, match=cause) as caught:
        read(make())
    assert caught.value.code == "invalid_audio"


@pytest.mark.parametrize(
    "template",
    [
        "ffconcat version 1.0\nfile {name}\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\n{name}\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_cannot_open_another_file(template, tmp_path, monkeypatch):
    (tmp_path / "private.aac").write_bytes(MAKERS["adts"](tone(1)))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MediaError, match="not audio"):
        decode(template.format(name="private.aac").encode())


def test_samples_that_are_not_numbers_do_not_spread():
    data = recording(silence(1), codec="pcm_f32le", rate=48000)
    audio = decode(data[:-8] + np.array([np.nan, np.inf], "<f4").tobytes())
    assert np.isfinite(audio).all()


def test_memory_does_not_grow_with_the_length():
    file = io.BytesIO(recording(np.tile(hiss(1), 300)))
    tracemalloc.start()
    try:
        count = sum(map(len, decode_audio(file, max_seconds=300)))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 300 * RATE
    assert peak_bytes < 2_000_000


@pytest.mark.parametrize("kind", MAKERS)
def test_damage_gives_sound_or_a_media_error(kind):
    for data in samples.damaged(MAKERS[kind](tone(0.3))):
        try:
            check(data)
            assert np.isfinite(decode(data, 60)).all()
        except MediaError as error:
            assert error.code in ("invalid_audio", "limit_exceeded")


@pytest.mark.parametrize("padding", [bytes(8), b"JUNK" + bytes(4)])
@pytest.mark.parametrize("seconds", [0.1, 3])
def test_the_padding_after_a_wav_is_not_walked(padding, seconds):
    class Counting(io.BytesIO):
        seeks = 0

        def seek(self, *where):
            self.seeks += 1
            return super().seek(*where)

    wav = recording(tone(seconds))
    padded = Counting(wav + padding * 500_000)
    check_recording(padded, max_seconds=10)
    assert padded.seeks < 30_000
    assert np.array_equal(*(np.concatenate(list(decode_audio(each, max_seconds=10))) for each in (padded, wav)))


def stamped(starts_s, muxer="matroska", codec="pcm_s16le"):
    """A second of tone from each of those timestamps."""
    file = io.BytesIO()
    with av.open(file, "w", muxer) as container:
        stream = container.add_stream(codec, 16000, layout="mono")
        for start_s in starts_s:
            frame = av.AudioFrame.from_ndarray(samples.tone(1)[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts = 16000, round(start_s * 16000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


@pytest.mark.parametrize(
    ("starts_s", "loud"),
    [([0, 1.05, 2], "111"), ([0, 3, 4], "10011"), ([500, 502], "101")],
    ids=["jitter", "gap", "cut"],
)
def test_a_gap_in_the_timestamps_is_silence_only_where_times_are_kept(starts_s, loud):
    kept = np.concatenate(list(decode_audio(stamped(starts_s), max_seconds=9, keep_time=True)))
    assert "".join(str(int(second.std() > 0.1)) for second in kept.reshape(-1, 16000)) == loud
    assert sum(map(len, decode_audio(stamped(starts_s), max_seconds=9))) == 16000 * len(starts_s)


def test_a_gap_past_the_limit_is_refused_before_it_is_filled():
    with pytest.raises(MediaError, match="limit"):
        next(decode_audio(stamped([0, 10**6]), max_seconds=3600, keep_time=True))


@pytest.mark.parametrize(("right", "gain"), [(-1, 1), (-0.5, 0.75), (1, 1), (0, 0.5)])
def test_a_channel_of_the_opposite_sign_adds_to_the_mix(right, gain):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((2, 2, 16000, 0, "NONE", ""))
        writer.writeframes((32767 * samples.tone(5)[:, None] * [1, right]).astype("<i2").tobytes())
    mixed = np.concatenate(list(decode_audio(file.getvalue(), max_seconds=9)))
    assert np.abs(mixed - gain * samples.tone(5)).max() < 1e-3
