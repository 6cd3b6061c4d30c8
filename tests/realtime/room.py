"""A caller whose loudspeaker leaks into the microphone, over a WebSocket, and sounds that are not speech."""

import base64
import json
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import soxr

from gateway.media.pcm import from_pcm16, to_pcm16
from tests.media.samples import hiss, read_audio
from tests.realtime.phone import RATE, append, message

_FRAME = RATE // 25
# An ordinary level for a caller: 22 dB below full scale.
_SPEECH_LEVEL = 0.08


def at_speech_level(samples_16k):
    """The recording at 24 kHz, from its first loud sample."""
    samples = soxr.resample(samples_16k, 16_000, RATE) * _SPEECH_LEVEL / samples_16k.std()
    return samples[np.flatnonzero(abs(samples) > 0.03)[0] :]


class Room:
    """Rings for 0.15 to 0.5 s, with reflections that together are up to as loud as the direct sound."""

    def __init__(self, seed, echo_db, delay_s):
        """The echo is `echo_db` below the reply. None is a headset."""
        self._rng = rng = np.random.default_rng(seed)
        times = np.arange(round((ring_s := rng.uniform(0.15, 0.5)) * RATE)) / RATE
        response = rng.standard_normal(len(times)) * 10 ** (-3 * times / ring_s) * (times > 0.0025)
        response *= 10 ** (-rng.uniform(0, 10) / 20) / np.linalg.norm(response)
        response[0] = 1
        gain = 0 if echo_db is None else 10 ** (-echo_db / 20)
        self._response = np.fft.rfft(gain * response / np.linalg.norm(response), 1 << 14)
        self._delay, self._coming = round(delay_s * RATE), np.zeros(2 * RATE)

    def hear(self, played):
        """What the microphone picks up while the loudspeaker plays one frame."""
        self._coming[self._delay :][: 1 << 14] += np.fft.irfft(np.fft.rfft(played, 1 << 14) * self._response)
        heard, self._coming = self._coming[:_FRAME], np.append(self._coming[_FRAME:], np.zeros(_FRAME))
        return heard + self._rng.normal(0, 3e-4, _FRAME)

    def play_reply(self, phone, text, speech=(), speech_at_s=0.0):
        """Has `text` read aloud, with `speech` over it. Returns when it was interrupted, from its start, or None."""
        phone.send("response.create", response={"input": [message(text)]})
        unplayed, spoken, is_done, has_begun, frames, quiet_frames = np.zeros(0), np.zeros(0), False, False, 0, 0
        due = time.monotonic()
        while quiet_frames * _FRAME < self._delay + RATE / 2 or len(spoken):
            with suppress(TimeoutError):
                while event := json.loads(phone.socket.recv(timeout=max(0, due - time.monotonic()))):
                    assert event["type"] != "error", event
                    if event["type"] == "input_audio_buffer.speech_started":
                        return frames * _FRAME / RATE
                    if event["type"] == "response.output_audio.delta":
                        unplayed = np.append(unplayed, from_pcm16(base64.b64decode(event["delta"])))
                    is_done |= event["type"] == "response.done"
            if len(unplayed) and not has_begun:
                has_begun, spoken = True, np.append(np.zeros(round(speech_at_s * RATE)), speech)
            heard = self.hear(unplayed[:_FRAME])
            heard[: len(spoken)] += spoken[:_FRAME]
            phone.socket.send(json.dumps(append(to_pcm16(heard))))
            unplayed, spoken, frames = unplayed[_FRAME:], spoken[_FRAME:], frames + has_begun
            quiet_frames, due = quiet_frames + (is_done and not len(unplayed)), due + _FRAME / RATE
        return None


def music(seconds, seed=0):
    """16 kHz samples of Asterisk's hold music (from opsound.org, CC BY-SA 3.0)."""
    files = sorted(Path("/usr/share/asterisk/moh").glob("*.wav")) or pytest.skip("needs asterisk-moh-opsound-wav")
    return read_audio(files[seed % len(files)].read_bytes())[(20 + seed) * 16_000 :][: round(seconds * 16_000)]


def keypad(keys, rate=16_000, tone_s=0.1):
    """The tones of a telephone's keys, each followed by as long a pause."""
    times, sounds = np.arange(round(tone_s * rate)) / rate, []
    for row, column in (divmod("123A456B789C*0#D".index(key), 4) for key in keys):
        pitches_hz = (697, 770, 852, 941)[row], (1209, 1336, 1477, 1633)[column]
        sounds += [sum(0.2 * np.sin(2 * np.pi * hz * times) for hz in pitches_hz), np.zeros(len(times))]
    return np.concatenate(sounds).astype(np.float32)


def noises(seed):
    """16 kHz sounds that are not turns. The cough and the clicks are synthetic."""
    rng, times = np.random.default_rng(seed), np.arange(4800) / 16_000
    voiced = np.sign(np.sin(2 * np.pi * rng.uniform(120, 260) * times * (1 - times)))
    breath = hiss(0.3, -12, slope=1, seed=seed) + 0.1 * voiced * (times > 0.1)
    clicks = np.tile(np.pad(hiss(0.005, -10, seed=seed), (0, 2400)), 6)
    return {
        "cough": np.tile(breath * np.exp(-times / 0.09), 2).astype(np.float32),
        "clicks": clicks,
        "music": music(3, seed),
        "keypad": keypad(rng.choice(list("0123456789*#"), 6)),
    }
