"""Which tracks and channels are heard apart."""

import io

import numpy as np
import pytest

from gateway.media.audio import decode_audio, decode_sides
from gateway.media.windows import speech_windows
from tests.media import human
from tests.media.samples import RATE, hiss, silence, tone, with_channels, with_tracks


@pytest.fixture(scope="module")
def voices():
    return [human.monologue(language, 8)[0][: 8 * RATE] for language in ("en", "it")]


def heard_s(file, **options):
    """How many seconds of speech each side has."""
    seconds = {}
    for window in speech_windows(decode_sides(io.BytesIO(file), max_seconds=60, **options)):
        seconds[window.side] = seconds.get(window.side, 0) + (window.probabilities > 0.5).sum() * 0.032
    return [seconds[side] for side in sorted(seconds)]


def delayed(samples, seconds):
    return np.concatenate([silence(seconds), samples])


def in_a_room(samples, seed):
    echoes = np.random.default_rng(seed).standard_normal(RATE // 4) * np.logspace(0, -3, RATE // 4)
    size = 1 << 18
    echoed = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(echoes / np.linalg.norm(echoes), size))
    return (0.3 * samples + 0.5 * echoed[: len(samples)]).astype(np.float32)


ONE_SOUND = {
    "equal": lambda a, b: [a, a],
    "inverted": lambda a, b: [a, -a],
    "two panned voices": lambda a, b: [0.7 * a + 0.2 * b, 0.2 * a + 0.7 * b],
    "spaced microphones": lambda a, b: [in_a_room(a, 1), delayed(in_a_room(a, 2), 0.005)],
    "wide noise": lambda a, b: [a + hiss(8, -30, seed=1), a + hiss(8, -30, seed=2)],
    "widened by a delay": lambda a, b: [a, delayed(a, 0.025)],
    "a dead channel": lambda a, b: [hiss(8, -70), a],
    "a line's echo": lambda a, b: [a, delayed(0.03 * a, 0.15)],
    "a chime on one side": lambda a, b: [np.concatenate([tone(1), a]), delayed(a, 1)],
}


@pytest.mark.parametrize("name", ONE_SOUND)
def test_stereo_of_one_sound_is_heard_once(voices, name):
    (seconds,) = heard_s(with_channels(ONE_SOUND[name](*voices)))
    assert seconds > 5


@pytest.mark.parametrize(
    ("start_s", "gain", "echo", "muxer", "codec", "rate"),
    [
        (0, 1, 0, "wav", "pcm_mulaw", 8000),
        (3, 0.3, 0, "mp3", "libmp3lame", 44100),
        (6, 1, 0.03, "wav", "pcm_alaw", 8000),
    ],
)
def test_each_side_of_a_call_is_heard_whole(voices, start_s, gain, echo, muxer, codec, rate):
    left, right = np.pad(voices[0], (0, start_s * RATE)), delayed(gain * voices[1], start_s)
    file = with_channels([left + echo * np.roll(right, 1600), right + echo * np.roll(left, 1600)], muxer, codec, rate)
    alone = [heard_s(with_channels([each, each]))[0] for each in voices]
    assert heard_s(file) == pytest.approx(alone, abs=0.7)


def test_tracks_are_heard_once_each_unless_they_are_translations(voices):
    first, second = voices[0], voices[1][: 3 * RATE]
    long_s, short_s = heard_s(with_tracks([first, second]))
    assert long_s > 6 and 2 < short_s < 3.2
    assert heard_s(with_tracks([first, 0.5 * first, silence(1)])) == pytest.approx([long_s], abs=0.5)
    dubbed = with_tracks([first, second], ["eng", "fre"])
    for language, seconds in (None, long_s), ("de", long_s), ("fr", short_s):
        assert heard_s(dubbed, language=language) == pytest.approx([seconds], abs=0.5)


def test_a_model_that_takes_one_sound_gets_all_tracks_mixed(voices):
    mixed = np.concatenate(list(decode_audio(with_tracks([silence(2), voices[0]]), max_seconds=60)))
    assert mixed.std() == pytest.approx(voices[0].std(), rel=0.1)
