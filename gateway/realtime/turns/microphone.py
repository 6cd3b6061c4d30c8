"""Prepares a caller's audio for the call: decodes it, and finds the speech in it."""

import numpy as np

from gateway.media.pcm import OUTPUT_RATE, Resampler, to_pcm16
from gateway.media.vad import FRAME_SAMPLES, RATE, VoiceDetector
from gateway.realtime.core.commands import AppendAudio
from gateway.realtime.core.session import PCM, AudioFormat, Session
from gateway.realtime.formats import InputDecoder


class Microphone:
    """One call's input. It is too slow for the event loop, and takes one piece at a time."""

    def __init__(self) -> None:
        self.muted = False
        self._rate = RATE
        self._decoder = InputDecoder(PCM, RATE)
        self._narrower = Resampler(RATE, RATE)
        self._vad: VoiceDetector | None = None
        self._unjudged_samples = 0

    def push(self, data: bytes, audio_format: AudioFormat, session: Session) -> AppendAudio:
        rate = RATE if session.takes_turns else OUTPUT_RATE
        if (audio_format, rate) != (self._decoder.format, self._rate):
            self._decoder, self._rate, self._narrower = InputDecoder(audio_format, rate), rate, Resampler(rate, RATE)
        samples = self._decoder.push(data)
        if self.muted:
            samples = np.zeros_like(samples)
        wideband = b"" if session.takes_turns else to_pcm16(samples)
        if not session.finds_turns:
            return AppendAudio(b"", wideband=wideband)
        samples, speech = self._narrower.push(samples), []
        if session.detection:
            self._vad = self._vad or VoiceDetector()
            speech = self._vad.push(samples).tolist()
            self._unjudged_samples += len(samples) - FRAME_SAMPLES * len(speech)
        else:
            self._vad, self._unjudged_samples = None, 0
        return AppendAudio(to_pcm16(samples), speech, self._unjudged_samples, wideband)

    def flush(self) -> AppendAudio:
        """Gives what the resamplers still hold, for a commit. Voice detection then starts afresh."""
        rest = np.concatenate([self._narrower.push(self._decoder.flush()), self._narrower.flush()])
        self._decoder = InputDecoder(self._decoder.format, self._rate)
        self._vad, self._unjudged_samples = None, 0
        return AppendAudio(to_pcm16(rest))
