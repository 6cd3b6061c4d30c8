"""Prepares a caller's audio for the call: decodes it, takes out echo and noise, and finds the speech in it."""

from collections import deque

import numpy as np
from pywebrtc_audio import AudioProcessor

from gateway.media.dtmf import KeypadDetector
from gateway.media.pcm import OUTPUT_RATE, Resampler, to_pcm16
from gateway.media.vad import FRAME_SAMPLES, RATE, VoiceDetector
from gateway.realtime.core.commands import AppendAudio
from gateway.realtime.core.session import PCM, AudioFormat, Session
from gateway.realtime.formats import InputDecoder
from gateway.realtime.turns.echo import EchoCanceller

# WebRTC's levels, which take the noise down by 12 and 18 dB.
_NOISE_LEVELS = {"near_field": 1, "far_field": 2}
# A sound that is this likely to be speech is looked for in the replies.
_SUSPECT = 0.3
# Over a reply, the first frames of speech in any `_RECENT_FRAMES` do not count. An echo is found within them.
_WITHHELD_FRAMES = 3
_RECENT_FRAMES = 12


class Microphone:
    """Prepares one call's input for the core. It takes one piece at a time, on any thread."""

    def __init__(self, session: Session) -> None:
        self.muted = False
        self.keys: deque[str] = deque()
        """Those whose tones have been heard, for the call to take."""
        self._use_rate(_rate_for(session))
        self._decoder = InputDecoder(PCM, self._rate)
        self._restart_detection()

    def push(self, data: bytes, audio_format: AudioFormat, session: Session) -> AppendAudio:
        """Decodes audio, removes echo, noise and key tones, and returns it with its probabilities of speech."""
        rate = _rate_for(session)
        if (audio_format, rate) != (self._decoder.format, self._rate):
            self._decoder = InputDecoder(audio_format, rate)
        if rate != self._rate:
            self._use_rate(rate)
        samples = self._decoder.push(data)
        if self.muted:
            samples = np.zeros_like(samples)
        is_telephone = audio_format.type != PCM.type
        self.echo.catch_up(len(samples) / rate)
        wide, narrow, speech, start = [samples[:0]], [samples[:0]], [], 0
        while start < len(samples):
            # Short steps while there may be an echo, so that it is found at its start however the client divides it.
            step = rate // 20 if self.echo.is_playing or is_telephone else len(samples)
            piece = samples[start : start + step]
            if is_telephone:
                self.keys += (pressed := self._keypad.push(piece))
                piece = np.zeros_like(piece) if pressed or self._keypad.hears_key else piece
            wide.append(self._denoise(self.echo.push(piece), session))
            narrow.append(self._narrower.push(wide[-1]))
            speech += self._detect(narrow[-1], session)
            start += step
        pcm = to_pcm16(np.concatenate(narrow)) if session.finds_turns else b""
        wideband = b"" if session.takes_turns else to_pcm16(np.concatenate(wide))
        return AppendAudio(pcm, speech, self._unjudged_samples, wideband)

    def flush(self) -> AppendAudio:
        """Gives what the resamplers still hold, for a commit. Voice detection then starts afresh."""
        rest = np.concatenate([self._narrower.push(self._decoder.flush()), self._narrower.flush()])
        self._decoder = InputDecoder(self._decoder.format, self._rate)
        self._restart_detection()
        return AppendAudio(to_pcm16(rest))

    def _use_rate(self, rate: int) -> None:
        """Sets up the filters for a new working sample rate."""
        self._rate, self._narrower, self.echo = rate, Resampler(rate, RATE), EchoCanceller(rate)
        self._keypad = KeypadDetector(rate)
        self._suppressors: dict[str, AudioProcessor] = {}
        self._noisy = np.zeros(0, np.float32)

    def _restart_detection(self) -> None:
        self._vad, self._unjudged_samples = VoiceDetector(skips_silence=True), 0
        self._recent: deque[bool] = deque(maxlen=_RECENT_FRAMES)

    def _denoise(self, samples: np.ndarray, session: Session) -> np.ndarray:
        if (kind := session.settings.noise_reduction) is None:
            return samples
        if kind not in self._suppressors:
            self._suppressors[kind] = AudioProcessor(self._rate, noise_suppression=True, ns_level=_NOISE_LEVELS[kind])
        # It takes whole frames of 10 ms.
        samples = np.concatenate([self._noisy, samples])
        samples, self._noisy = np.split(samples, [len(samples) - len(samples) % (self._rate // 100)])
        return self._suppressors[kind].process(samples) if len(samples) else samples

    def _detect(self, samples: np.ndarray, session: Session) -> list[float]:
        """The probability of the caller's speech in each frame that `samples` complete."""
        if not session.detection and not self.echo.is_playing:
            self._restart_detection()
            return []
        speech = self._vad.push(samples).tolist()
        self._unjudged_samples += len(samples) - FRAME_SAMPLES * len(speech)
        if self.echo.is_playing and max(speech, default=0) > _SUSPECT and self.echo.find_echo():
            # The detector would go on hearing speech for a while.
            self._restart_detection()
            return [0.0] * len(speech)
        for index, probability in enumerate(speech):
            self._recent.append(probability >= _SUSPECT)
            if self.echo.is_playing and (sum(self._recent) <= _WITHHELD_FRAMES or self.echo.is_residue):
                speech[index] = 0.0
        return speech


def _rate_for(session: Session) -> int:
    """The sample rate at which the session's input is processed: a duplex model's is higher."""
    return RATE if session.takes_turns else OUTPUT_RATE
