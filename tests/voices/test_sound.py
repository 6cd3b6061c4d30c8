"""Tidying a sample, and changing a stream's pace."""

import base64
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gateway.errors import MediaError
from gateway.media.pcm import from_pcm16, to_pcm16
from gateway.media.stretch import Stretcher
from gateway.media.voice_sample import tidy_sample
from tests.api.calls import WORD_BYTES, pcm_of
from tests.fakes import RATE, pitch_hz
from tests.media.samples import silence, tone
from tests.realtime.phone import dial
from tests.realtime.referee import of

quickly = settings(max_examples=40, deadline=None, derandomize=True)
speeds = st.floats(0.25, 4) | st.sampled_from([0.25, 0.5, 2, 4])


def stretch(speed, *pieces):
    stretcher = Stretcher(speed)
    return b"".join(map(stretcher.push, pieces)) + stretcher.finish()


def pitch(pcm):
    return np.abs(np.fft.rfft(from_pcm16(pcm), 4 * RATE)).argmax() / 4


def level_db(samples):
    return 10 * np.log10(np.square(samples).mean())


@quickly
@given(speeds, st.integers(0, RATE), st.lists(st.integers(0, RATE), max_size=12))
@example(0.5, RATE, [1])
def test_stretched_pieces_equal_the_whole_and_have_the_exact_length(speed, count, cuts):
    pcm = to_pcm16(np.random.default_rng(count).normal(0, 0.1, count))
    whole = stretch(speed, pcm)
    assert stretch(speed, *(pcm[2 * a : 2 * b] for a, b in pairwise([0, *sorted(cuts), RATE]))) == whole
    assert len(whole) == 2 * round(count / speed)


@quickly
@given(speeds, st.integers(100, 1000))
def test_stretching_keeps_pitch_order_and_the_end(speed, hz):
    pcm = stretch(speed, to_pcm16(np.concatenate([tone(1, hz, RATE), tone(1, 2 * hz, RATE)])))
    half = len(pcm) // 4 * 2
    assert (pitch(pcm[:half]), pitch(pcm[half:])) == pytest.approx((hz, 2 * hz), rel=0.02)
    assert level_db(from_pcm16(pcm[-half // 4 * 2 :])) == pytest.approx(level_db(tone(1)), abs=1)


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.5, 4])
def test_speed_changes_a_models_pace_and_not_its_pitch(studio, speed):
    pcm = pcm_of(studio, "la " * 10, model="cloner", speed=speed)
    assert len(pcm) == pytest.approx(10 * WORD_BYTES / speed, abs=2)
    assert pitch(pcm) == pytest.approx(pitch_hz("la"), rel=0.01)


def test_a_chat_models_own_speech_follows_a_calls_speed(studio):
    with dial(studio, "talker") as phone:
        phone.update(audio={"output": {"speed": 0.5}})
        pcm = b"".join(base64.b64decode(event["delta"]) for event in of(phone.ask("la la la"), "output_audio.delta"))
    assert len(pcm) == 6 * WORD_BYTES
    assert pitch(pcm) == pytest.approx(pitch_hz("la"), rel=0.01)


def test_a_stretched_reply_is_cut_at_the_word_that_was_heard(studio):
    with dial(studio, "cloner") as phone:
        phone.update(audio={"output": {"speed": 0.5}})
        item = phone.ask("One two three. Four five six.")[-1]["response"]["output"][0]["id"]
        phone.send("conversation.item.truncate", item_id=item, content_index=0, audio_end_ms=1700)
        assert phone.retrieve(item)["content"][0]["transcript"] == "One two three. Four"


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (0.01, 0), (0.1, 0.3)])
def test_a_sample_is_trimmed_levelled_and_faded(gain, offset):
    recording = np.concatenate([silence(2, RATE), gain * tone(3, 200, RATE), silence(4, RATE)]) + offset
    tidied = from_pcm16(tidy_sample(recording))
    assert len(tidied) / RATE == pytest.approx(3.2, abs=0.03)
    assert level_db(tidied) == pytest.approx(-23, abs=0.5)
    assert np.abs(from_pcm16(tidy_sample(np.cos(np.arange(2 * RATE) / 9)))[[0, -1]]).max() < 0.001


def test_a_click_in_a_long_silence_is_too_short():
    with pytest.raises(MediaError, match="too short"):
        tidy_sample(np.concatenate([silence(2, RATE), tone(0.05, 900, RATE), silence(2, RATE)]))
