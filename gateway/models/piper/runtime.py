"""onnxruntime sessions, and the streaming of a signal through convolutional ones."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime

from gateway.config.cpus import usable_cpus

# The windows are too small to keep more than four threads busy.
THREADS = min(4, usable_cpus())

_threads = ThreadPoolExecutor(max(1, THREADS - 1), "piper")
# One arena for all sessions. With one each, they would all keep the most memory that they have ever needed.
onnxruntime.create_and_register_allocator(
    onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    ),
    None,
)


class UnknownGraphError(Exception):
    """The graph is not VITS as Piper exports it."""


@dataclass(frozen=True)
class StageGraph:
    """One convolutional stage as an ONNX model.

    Maps "signal", of shape (1, channels, 1, time), to another. It may also take "mask" and "speaker".
    """

    model: bytes
    context: int
    """How many inputs to either side an output depends on."""
    upsampling: int
    multiplications: int
    """For each step of the input."""


def optimize_graph(model: bytes) -> bytes:
    """The graph as onnxruntime rewrites it, which is otherwise most of the time that opening it takes."""
    with tempfile.TemporaryDirectory() as folder:
        options, path = onnxruntime.SessionOptions(), Path(folder, "model.onnx")
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(path)
        options.intra_op_num_threads = 1
        onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        return path.read_bytes()


def open_session(model: bytes, threads: int = THREADS) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.enable_mem_pattern = False
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    # The wrapper keeps this second copy of the weights only in order to change providers.
    session._model_bytes = None
    return session


class Stage:
    """A convolutional stage, loaded into onnxruntime."""

    def __init__(self, graph: StageGraph) -> None:
        self.context = graph.context
        self.upsampling = graph.upsampling
        self.multiplications = graph.multiplications
        self._session = open_session(graph.model, threads=1)
        self._input_names = [given.name for given in self._session.get_inputs()]

    def run(self, window: np.ndarray, start: int, stop: int, speaker: np.ndarray | None) -> np.ndarray:
        """The outputs for the inputs from `start` to `stop`.

        Each thread takes its own part of the window. onnxruntime would share a convolution out by its channels, and
        the costliest have too few.
        """

        def part(edges: tuple[int, int]) -> np.ndarray:
            """Runs the stage on one thread's part of the window, with the context on either side."""
            first = max(0, edges[0] - self.context)
            signal = window[..., first : edges[1] + self.context]
            inputs = {"signal": signal, "mask": np.ones((1, 1, 1, signal.shape[-1]), np.float32), "speaker": speaker}
            (made,) = self._session.run(None, {name: inputs[name] for name in self._input_names})
            return made[..., (edges[0] - first) * self.upsampling : (edges[1] - first) * self.upsampling]

        count = max(1, min(THREADS, (stop - start) // max(1, self.context)))
        mine, *theirs = pairwise(start + (stop - start) * number // count for number in range(count + 1))
        others = _threads.map(part, theirs)
        return np.concatenate([part(mine), *others], axis=-1)


class StageStream:
    """One signal's way through a stage. The result does not depend on how the signal is divided."""

    def __init__(self, stage: Stage, speaker: np.ndarray | None) -> None:
        self._stage = stage
        self._speaker = speaker
        self._held: list[np.ndarray] = []
        self._answered = 0

    def push(self, signal: np.ndarray, *, last: bool) -> np.ndarray:
        """Adds input, and returns the output that is now certain.

        The first push must be the last, or longer than the stage's context.
        """
        context = self._stage.context
        window = np.concatenate([*self._held, signal], axis=-1)
        start, stop = self._answered, window.shape[-1] - (0 if last else context)
        self._answered = min(stop, context)
        self._held = [window[..., stop - self._answered :]]
        return self._stage.run(window, start, stop, self._speaker)
