"""Hears whether a speaker has finished, with Daily's Smart Turn v3 (BSD 2-Clause): Whisper's encoder and one output."""

import os
from pathlib import Path

import huggingface_hub
import numpy as np

from gateway.media.pcm import from_pcm16
from gateway.media.vad import RATE, cpu_session

HEARD_SAMPLES = 8 * RATE

_REPOSITORY, _FILE = "pipecat-ai/smart-turn-v3", "smart-turn-v3.2-cpu.onnx"
_FFT_SAMPLES, _HOP_SAMPLES, _BANDS = 400, 160, 80


def locate_model() -> Path:
    """The file that GATEWAY_TURN_MODEL names, or else the hub's, which is downloaded if it is not in the cache."""
    if named := os.environ.get("GATEWAY_TURN_MODEL"):
        return Path(named).expanduser()
    cached = huggingface_hub.try_to_load_from_cache(_REPOSITORY, _FILE)
    return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(_REPOSITORY, _FILE))


class SmartTurn:
    """The model that tells from a caller's voice whether their turn is over."""

    def __init__(self, model: Path) -> None:
        self._session = cpu_session(model)
        self._filters = _mel_filters()
        self._window = np.hanning(_FFT_SAMPLES + 1)[:-1].astype(np.float32)

    def finished(self, pcm: bytes) -> float:
        """The probability that the turn is over, from its 16 kHz PCM up to the start of a pause."""
        (probability,) = self._session.run(None, {"input_features": self.features(from_pcm16(pcm))[None]})
        return float(probability.item())

    def features(self, samples: np.ndarray) -> np.ndarray:
        """Whisper's log-mel features of the last 8 s, normalised. A shorter turn is padded at its start."""
        samples = samples[-HEARD_SAMPLES:]
        samples = np.pad(samples, (HEARD_SAMPLES - len(samples), 0))
        samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        centred = np.pad(samples, _FFT_SAMPLES // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centred, _FFT_SAMPLES)[::_HOP_SAMPLES][:-1]
        power = np.abs(np.fft.rfft(frames * self._window)) ** 2
        # Not a matrix product, which would wake the BLAS library's threads and leave them spinning.
        levels = np.log10(np.maximum(np.einsum("bf,tf->bt", self._filters, power), 1e-10))
        return (np.maximum(levels, levels.max() - 8) / 4 + 1).astype(np.float32)


def _mel_filters() -> np.ndarray:
    """The mel filters: triangles of equal area on Slaney's scale, which is linear up to 1 kHz and then logarithmic."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, _BANDS + 2)
    edges_hz = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    bins_hz = np.fft.rfftfreq(_FFT_SAMPLES, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges_hz, 3)
    return np.array([np.interp(bins_hz, hz, [0, 2 / (hz[2] - hz[0]), 0]) for hz in corners], np.float32)
