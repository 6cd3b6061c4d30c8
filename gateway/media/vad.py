"""Streaming voice activity detection with Silero's model."""

import threading
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import onnxruntime

RATE = 16000
FRAME_SAMPLES = 512

# The model sees each frame together with the end of the one before.
_CONTEXT_SAMPLES = 64
# Bounds the model's working memory, which onnxruntime keeps once it has been used.
_MAX_FRAMES_PER_RUN = 256
# A peak of -50 dB of full scale.
_FAINT_LEVEL = 0.003
# This export takes many consecutive frames in one call, during which the GIL is free.
_MODEL_FILE = "silero_vad/data/silero_vad_16k_sequence.onnx"

_loading = threading.Lock()


def cpu_session(model: Path) -> onnxruntime.InferenceSession:
    """An ONNX session that runs on its caller's thread alone, so that it takes no core from a model's step."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.inter_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])


@cache
def _session() -> onnxruntime.InferenceSession:
    # Found through the distribution's metadata because importing the package imports torch.
    return cpu_session(Path(str(distribution("silero-vad").locate_file(_MODEL_FILE))))


class VoiceDetector:
    """Gives the probability of speech in each frame of one stream.

    Making one is cheap: the first frame of the first stream loads the shared model.
    """

    def __init__(self, *, skips_silence: bool = False) -> None:
        """With `skips_silence`, audio that is too faint to be speech does not reach the model, between utterances."""
        self._skips_silence, self._may_skip = skips_silence, skips_silence
        self._pending = np.zeros(_CONTEXT_SAMPLES, np.float32)
        self._hidden = np.zeros((1, 1, 128), np.float32)
        self._cell = np.zeros((1, 1, 128), np.float32)

    def push(self, samples_16k: np.ndarray) -> np.ndarray:
        """Returns the probability of speech in each frame that these samples complete."""
        samples = np.concatenate([self._pending, samples_16k], dtype=np.float32)
        count = (len(samples) - _CONTEXT_SAMPLES) // FRAME_SAMPLES
        self._pending = samples[count * FRAME_SAMPLES :].copy()
        if not count:
            return np.zeros(0, np.float32)
        if self._may_skip and abs(samples).max() < _FAINT_LEVEL:
            return np.zeros(count, np.float32)
        frames = np.lib.stride_tricks.sliding_window_view(samples, _CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES]
        runs = range(0, count, _MAX_FRAMES_PER_RUN)
        return np.concatenate([self._run(frames[first : first + _MAX_FRAMES_PER_RUN]) for first in runs])

    def _run(self, frames: np.ndarray) -> np.ndarray:
        with _loading:
            session = _session()
        inputs = {"input": np.ascontiguousarray(frames), "h": self._hidden, "c": self._cell}
        probabilities, self._hidden, self._cell = session.run(["speech_probs", "hn", "cn"], inputs)
        self._may_skip = self._skips_silence and probabilities.flat[-1] < 0.05
        return probabilities.reshape(-1)
