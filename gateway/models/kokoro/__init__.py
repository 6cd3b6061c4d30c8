"""Kokoro-82M: natural voices in nine languages and accents, on a CPU or a GPU."""

import json
from pathlib import Path
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct
from torch import Tensor, nn

from gateway.engine.hub import locate
from gateway.engine.loader import Checkpoint, empty_weights
from gateway.engine.memory import MemoryNeeds, plan_streams, trim_heap, weight_bytes
from gateway.errors import SetupError
from gateway.models.kokoro.planner import Planner, Sizes
from gateway.models.kokoro.synthesizer import Kokoro
from gateway.models.kokoro.vocoder import Vocoder
from gateway.models.kokoro.voices import TABLE_SHAPE, Voices, read_tables
from gateway.models.kokoro.weights import read_weights
from gateway.runners.base import ModelSpec
from gateway.runners.sentence.runner import SentenceRunner

_GRAPH = "onnx/model.onnx"
_TINY = Sizes(width=32, bert_width=24, bert_inner=32, bert_layers=2, decoder_width=48)
_GPU_BATCH = 16
# A small card that holds few jobs gets a small batch too.
_GPU_JOBS_PER_ROW = 16
# A row of the longest sentence while it is planned, and a stream's features and spectra while it is decoded.
_ROW_BYTES, _STREAM_BYTES = 120_000_000, 20_000_000


class Options(Struct, forbid_unknown_fields=True):
    precision: Literal["auto", "float32"] = "auto"
    """With "auto", the costliest layers have int8 weights on a CPU, and run in float16 on a GPU."""
    voices_dir: str | None = None
    max_jobs: Annotated[int, Meta(ge=1)] | None = None
    max_batch: Annotated[int, Meta(ge=1)] | None = None
    """By default 1 on a CPU, where batching gains nothing."""


def download(spec: ModelSpec) -> None:
    _checkpoint(spec).download()
    _voices(spec)


def memory_needs(spec: ModelSpec) -> MemoryNeeds:
    weights, max_jobs = weight_bytes(_network(spec), torch.float32), spec.read_options(Options).max_jobs
    most = 32 if spec.device == "cpu" else 256
    row_share = _ROW_BYTES // _GPU_JOBS_PER_ROW if _max_batch(spec, most) > _max_batch(spec, 1) else 0
    return MemoryNeeds(weights, _max_batch(spec, 1) * _ROW_BYTES, _STREAM_BYTES + row_share, most, max_jobs)


def load(spec: ModelSpec) -> SentenceRunner:
    device, voices, checkpoint = torch.device(spec.device), _voices(spec), _checkpoint(spec)
    max_jobs, is_exact = (
        plan_streams(spec.name, memory_needs(spec), device),
        spec.read_options(Options).precision == "float32",
    )

    def convert() -> _Network:
        """Loads the weights, and converts them to the form in which the device runs them fastest."""
        _fill(network := _network(spec), checkpoint, device)
        network.vocoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if device.type != "cpu" and not is_exact:
            network.vocoder.use_float16()
        elif not is_exact and spec.random_weights != "tiny":
            from gateway.models.kokoro import int8

            int8.convert(network.planner, network.vocoder)
        return network

    network = checkpoint.converted("network", (device, is_exact), convert)
    network.to(device)  # Joins each LSTM's weights again, as cuDNN needs them.
    runner = SentenceRunner(Kokoro(network.planner, network.vocoder, voices, max_jobs, _max_batch(spec, max_jobs)))
    runner.info.random_weights = bool(spec.random_weights)
    runner.warm_up(capture=device.type == "cuda")
    trim_heap()
    return runner


class _Network(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.planner, self.vocoder = Planner(sizes), Vocoder(sizes.width)


def _checkpoint(spec: ModelSpec) -> Checkpoint:
    return Checkpoint(spec.source, spec.random_weights, [_GRAPH, "tokenizer.json"])


def _network(spec: ModelSpec) -> _Network:
    with empty_weights():
        return _Network(_TINY if spec.random_weights == "tiny" else Sizes())


def _fill(network: _Network, checkpoint: Checkpoint, device: torch.device) -> None:
    """Loads the weights into an empty network, from the ONNX graph or at random."""
    checkpoint.read(
        lambda folder: network.load_state_dict(read_weights(folder / _GRAPH), assign=True),
        lambda size: checkpoint.load(network, device, torch.float32, adjust_random=_adjust_random),
        _GRAPH,
    )
    network.to(device).eval().requires_grad_(False)


def _max_batch(spec: ModelSpec, jobs: int) -> int:
    """How many sentences are computed together when that many jobs may run."""
    return spec.read_options(Options).max_batch or (
        1 if spec.device == "cpu" else min(_GPU_BATCH, 1 + (jobs - 1) // _GPU_JOBS_PER_ROW)
    )


def _voices(spec: ModelSpec) -> Voices:
    """Loads the voices' style tables and the phonemes' ids, or makes two voices for random weights."""

    def read(folder: Path) -> Voices:
        vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
        return Voices(read_tables(_voices_folder(spec)), vocabulary)

    def make_random(size: str) -> Voices:
        table = torch.randn(TABLE_SHAPE, generator=torch.Generator().manual_seed(0)) / 10
        symbols = "$,.!? AIOTWYabdefhijklmnopstuvwzæðŋɐɑɔəɛɜɡɪɹʃʊʌʤʧˈˌθ"
        return Voices({"af_heart": table, "am_michael": -table}, {each: id for id, each in enumerate(symbols)})

    return _checkpoint(spec).read(read, make_random, "tokenizer.json")


def _voices_folder(spec: ModelSpec) -> Path:
    if folder := spec.read_options(Options).voices_dir:
        return Path(folder).expanduser()
    try:
        return locate(spec.source, ["voices/af_heart.bin"], ["voices/*.bin"]) / "voices"
    except SetupError as error:
        raise SetupError(f"{error}\nIf you have Kokoro's voice files, set `voices_dir` to their folder.") from None


def _adjust_random(name: str, weight: Tensor) -> None:
    """Gives random weights the usual two frames to a phoneme, and a level that does not clip."""
    if name.endswith("duration_proj.bias"):
        weight.fill_(-3.2)
    elif name.endswith("conv_post.weight"):
        weight.mul_(0.02)
    elif name.endswith("inverse_basis"):
        weight.mul_(0.05)
