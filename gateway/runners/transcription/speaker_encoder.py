"""Describes a voice as a vector that is near those of the same speaker, with Resemblyzer's network (Apache-2.0).

Its makers publish the weights only inside their wheel. That is downloaded and not installed, because installing it
needs a C compiler and a dozen packages that nothing here would use.
"""

import hashlib
import io
import logging
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Generator
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import cached_assets_path, is_offline_mode
from torch import nn
from torch.nn.functional import normalize
from transformers.audio_utils import mel_filter_bank

from gateway.engine.devices import to_host
from gateway.engine.loader import Checkpoint
from gateway.media.vad import RATE

_REQUIREMENT = "resemblyzer==0.1.4"
_WHEEL_SHA256 = "8f12eb2f1a9982d32e8db7856de754709b59c93a77bcf0ff536584b619a9dd1f"
_PIP_TIMEOUT_S = 300

_FFT_SAMPLES, _HOP_SAMPLES, _BANDS, _WIDTH = 400, 160, 40, 256
# The network was trained on 1.6 s of speech at a time, at this level.
_EXCERPT_FRAMES, _LEVEL = 160, 10 ** (-30 / 20)
_EXCERPTS_PER_STEP = 12
_NOISE_QUANTILE, _NOISE_MARGIN = 0.1, 3

logger = logging.getLogger(__name__)


class SpeakerEncoder(nn.Module):
    """An LSTM that maps speech to a voiceprint, for telling speakers apart."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(_BANDS, _WIDTH, 3, batch_first=True)
        self.linear = nn.Linear(_WIDTH, _WIDTH)
        filters = mel_filter_bank(_FFT_SAMPLES // 2 + 1, _BANDS, 0, RATE / 2, RATE, norm="slaney", mel_scale="slaney")
        self._filters = torch.from_numpy(filters).float()

    @classmethod
    def load(cls, checkpoint: Checkpoint, device: torch.device) -> "SpeakerEncoder | None":
        """Loads the encoder. None if the weights cannot be had, since a transcriber is of use without them."""
        encoder = cls()
        if checkpoint.random:
            checkpoint.load(encoder, torch.device("cpu"), torch.float32)
        elif file := download_weights():
            stored = torch.load(file, "cpu", weights_only=True)["model_state"]
            encoder.load_state_dict({key: stored[key] for key in encoder.state_dict()})
        else:
            return None
        return encoder.to(device).requires_grad_(False)

    def embed(self, phrases: list[np.ndarray]) -> Generator[None, None, list[np.ndarray]]:
        """A vector of length 1 for each phrase. Yields now and then, to keep steps short."""
        excerpts = [self._excerpts(samples) for samples in phrases]
        vectors = []
        for batch in torch.cat(excerpts).split(_EXCERPTS_PER_STEP):
            yield
            _, (hidden, _) = self.lstm(batch.to(self.linear.weight.device))
            vectors.append(normalize(self.linear(hidden[-1]).relu()))
        by_phrase = torch.cat(vectors).split([len(each) for each in excerpts])
        return to_host([normalize(each.sum(0), dim=0) for each in by_phrase])

    def _excerpts(self, samples: np.ndarray) -> torch.Tensor:
        """Cuts a phrase's features into overlapping (excerpts, frames, bands).

        A short phrase is repeated to fill one.
        """
        signal = torch.from_numpy(np.resize(samples, max(len(samples), _EXCERPT_FRAMES * _HOP_SAMPLES)))
        signal = signal * (_LEVEL / signal.square().mean().sqrt().clamp_min(1e-6))
        window = torch.hann_window(_FFT_SAMPLES)
        spectrum = torch.stft(
            signal, _FFT_SAMPLES, _HOP_SAMPLES, window=window, pad_mode="constant", return_complex=True
        )
        mel = spectrum.abs().square().T @ self._filters
        # Steady noise would make all the voices in a recording alike.
        mel = (mel - _NOISE_MARGIN * mel.quantile(_NOISE_QUANTILE, 0)).clamp_min(0)
        spare = len(mel) - _EXCERPT_FRAMES
        starts = np.linspace(0, spare, 1 + round(2 * spare / _EXCERPT_FRAMES), dtype=int)
        return torch.stack([mel[start : start + _EXCERPT_FRAMES] for start in starts])


def download_weights() -> Path | None:
    """Fetches the encoder's weights into the hub's cache folder, or gives None. pip fetches them, so that a machine's
    own package index is used.
    """
    try:
        file = cached_assets_path("omni-gateway", "resemblyzer") / "pretrained.pt"
        if not file.exists():
            _download_to(file)
    except (OSError, subprocess.SubprocessError) as error:
        logger.warning("Speakers cannot be told apart, because %s could not be downloaded: %s", _REQUIREMENT, error)
        return None
    return file


def _download_to(file: Path) -> None:
    """Downloads Resemblyzer's wheel, and extracts its weights to `file`."""
    if is_offline_mode():
        raise OSError("HF_HUB_OFFLINE is set.")
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        options = ["--no-deps", "--only-binary=:all:", "--retries=1", "--disable-pip-version-check", f"--dest={folder}"]
        command = [sys.executable, "-m", "pip", "download", *options, _REQUIREMENT]
        subprocess.run(command, check=True, capture_output=True, timeout=_PIP_TIMEOUT_S)
        wheel = next(Path(folder).glob("*.whl")).read_bytes()
        if hashlib.sha256(wheel).hexdigest() != _WHEEL_SHA256:
            raise OSError("The wheel is not the published one.")
        # Workers that start together must not read half a file.
        Path(zipfile.ZipFile(io.BytesIO(wheel)).extract("resemblyzer/pretrained.pt", folder)).replace(file)
