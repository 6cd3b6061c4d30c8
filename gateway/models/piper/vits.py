"""Phoneme ids to samples: in short steps where a voice's graph can be cut, else a sentence at a time."""

import logging
import math
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime
from piper import PiperConfig

from gateway.engine.cache import cached, file_versions
from gateway.models.piper.runtime import Stage, StageGraph, StageStream, UnknownGraphError, open_session, optimize_graph
from gateway.runners.sentence.runner import Utterance

logger = logging.getLogger(__name__)

# A frame lasts about 12 ms. The first window is long enough to play until the second is made.
_FIRST_FRAMES = 28
# A voice may stretch the opening pause to a second, which would fill the first window with silence.
_MAX_LEAD_IN_FRAMES = 12
# About 50 ms on two cores, which is how long another stream may wait for its turn.
_STEP_MULTIPLICATIONS = 2.5e9
# A heavy voice's windows take longer, since with fewer frames their overlaps would dominate.
_WINDOW_MULTIPLICATIONS = 2 * _STEP_MULTIPLICATIONS
_MIN_WINDOW_FRAMES = 24
_IDS_PER_STEP = 150
_NOTHING = np.zeros(0, np.float32)


def load_vits(path: Path, config: PiperConfig) -> "StagedVits | WholeVits":
    """Loads a voice's graph: cut into stages for streaming if possible, and otherwise whole."""

    def cut() -> tuple[bytes, list[StageGraph]]:
        """Cuts the voice's graph into its encoder and its decoder's stages."""
        # Slow to import, and needed only for a voice's first load.
        import onnx

        from gateway.models.piper.graph import VitsGraph

        graph = VitsGraph(onnx.load(path))
        return optimize_graph(graph.encoder()), graph.stages()

    try:
        inputs = file_versions([path]), onnxruntime.__version__
        return StagedVits(*cached(("Piper's stages", path.absolute()), inputs, cut), config)
    except UnknownGraphError:
        logger.warning("%s is not laid out as Piper's graphs are: it will start later and give no word times.", path)
        return WholeVits(path, config)


class StagedVits:
    """A VITS voice that streams: the encoder runs first, and the decoder's stages then run window by window."""

    def __init__(self, encoder: bytes, stages: list[StageGraph], config: PiperConfig) -> None:
        self._config = config
        self._stages = [Stage(stage) for stage in stages]
        self._encoder = open_session(encoder)
        rate, lookahead, multiplications = 1, 0.0, 0
        for stage in self._stages:
            lookahead += stage.context / rate
            multiplications += stage.multiplications * rate
            rate *= stage.upsampling
        self._frame_s = rate / config.sample_rate
        self._window_frames = max(_MIN_WINDOW_FRAMES, int(_WINDOW_MULTIPLICATIONS / multiplications))
        self._first_frames = math.ceil(lookahead) + _FIRST_FRAMES

    def speak(self, utterance: Utterance, speaker_id: int | None) -> Iterator[np.ndarray]:
        """The utterance's samples, in pieces. Yields after each short spell of work, which may have made no samples."""
        random = np.random.default_rng(utterance.seed % 2**64)
        encoded, ids_since_yield = [], 0
        for ids in utterance.sentences:
            noise = random.standard_normal((1, 2, len(ids)), np.float32)
            inputs = _inputs(self._config, ids, speaker_id, speed=1)
            encoded.append(self._encoder.run(None, {**inputs, "noise": noise}))
            if (ids_since_yield := ids_since_yield + len(ids)) > _IDS_PER_STEP:
                ids_since_yield = 0
                yield _NOTHING
        frames, mean, log_deviation = (np.concatenate([each[i][0] for each in encoded], axis=1) for i in range(3))
        speaker = encoded[0][3][..., None] if speaker_id is not None else None

        lead_in = frames[0, : utterance.lead_in_ids]
        lead_in *= _MAX_LEAD_IN_FRAMES / max(lead_in.sum(), _MAX_LEAD_IN_FRAMES)
        # The graph rounds every id up to a whole frame, so its own length scale cannot make speech much faster.
        ends = np.cumsum(frames[0], dtype=np.float64) / utterance.speed
        utterance.id_ends_s = ends * self._frame_s
        deviation = np.exp(log_deviation) * np.float32(self._config.noise_scale)
        streams = [StageStream(stage, speaker) for stage in self._stages]
        total = math.ceil(ends[-1])
        edges = self._edges(total)
        for start, stop in pairwise(edges):
            spoken = np.searchsorted(ends[:-1], np.arange(start, stop) + 0.5)
            noise = random.standard_normal((stop - start, len(mean)), np.float32).T
            signal = (mean[:, spoken] + noise * deviation[:, spoken])[None, :, None]
            work = 0
            for stage, stream in zip(self._stages, streams, strict=True):
                more = stage.multiplications * signal.shape[-1]
                if (work := work + more) > _STEP_MULTIPLICATIONS and work > more and start:
                    work = more
                    yield _NOTHING
                signal = stream.push(signal, last=stop == total)
            yield signal.ravel()

    def _edges(self, total: int) -> list[int]:
        """The frames at which the decoder's windows start and end.

        A short first window, then as few as may be, since each repeats some of its neighbours' work.
        """
        first = min(total, self._first_frames)
        count = math.ceil((total - first) / self._window_frames)
        return [0, first, *(first + (total - first) * number // count for number in range(1, count + 1))]


class WholeVits:
    """A VITS voice whose graph could not be cut, and so runs a sentence at a time."""

    def __init__(self, path: Path, config: PiperConfig) -> None:
        self._config = config
        self._session = open_session(path.read_bytes())

    def speak(self, utterance: Utterance, speaker_id: int | None) -> Iterator[np.ndarray]:
        for ids in utterance.sentences:
            yield self._session.run(None, _inputs(self._config, ids, speaker_id, utterance.speed))[0].ravel()


def _inputs(config: PiperConfig, ids: list[int], speaker_id: int | None, speed: float) -> dict[str, np.ndarray]:
    """The inputs of a Piper graph for one sentence."""
    inputs: dict[str, np.ndarray] = {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([config.noise_scale, config.length_scale / speed, config.noise_w_scale], np.float32),
    }
    if speaker_id is not None:
        inputs["sid"] = np.array([speaker_id], np.int64)
    return inputs
