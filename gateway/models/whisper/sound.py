"""What is done to the samples before the network hears them."""

import numpy as np
import torch
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from gateway.media.levelling import AutomaticGain
from gateway.media.vad import FRAME_SAMPLES, RATE, VoiceDetector

WINDOW_S = 30

_FFT_SAMPLES, _HOP_SAMPLES = 400, 160
_QUIET_PEAK = 0.1
_SPEECH_PROBABILITY = 0.35
_SPEECH_FRAMES = 3
_BATCH_SAMPLES = 16 * FRAME_SAMPLES


def has_speech(samples: np.ndarray) -> bool:
    """Whisper's own opinion is not enough: it is sure that it hears "you" in silence. Stops at the first speech."""
    leveller, detector, frames = AutomaticGain(), VoiceDetector(), 0
    padded = np.pad(samples, (0, -len(samples) % FRAME_SAMPLES))
    for start in range(0, len(padded), _BATCH_SAMPLES):
        probabilities = detector.push(leveller.push(padded[start : start + _BATCH_SAMPLES]))
        frames += int((probabilities >= _SPEECH_PROBABILITY).sum())
        if frames >= _SPEECH_FRAMES:
            return True
    return False


class Spectrogram:
    def __init__(self, bands: int) -> None:
        filters = mel_filter_bank(_FFT_SAMPLES // 2 + 1, bands, 0, RATE / 2, RATE, norm="slaney", mel_scale="slaney")
        self._filters = torch.from_numpy(filters.T).float()
        self._window = torch.hann_window(_FFT_SAMPLES)

    def __call__(self, samples: np.ndarray, padded_s: int) -> Tensor:
        """[band, frame] log-mel features of the clip, followed by silence up to `padded_s`."""
        # Whisper was not trained to ignore the level, so a very quiet clip is raised.
        gain = max(1.0, _QUIET_PEAK / max(float(np.abs(samples).max()), 1e-5))
        padded = torch.from_numpy(np.pad(gain * samples, (0, padded_s * RATE - len(samples))))
        spectrum = torch.stft(padded, _FFT_SAMPLES, _HOP_SAMPLES, window=self._window, return_complex=True)[:, :-1]
        levels = (self._filters @ (spectrum.real.square() + spectrum.imag.square())).clamp_min(1e-10).log10()
        return levels.clamp_min(levels.max() - 8) / 4 + 1
