"""MOSS-VoiceGenerator: speech in a voice that it invents from a written description."""

from pathlib import Path

import torch

from gateway.engine.hub import locate
from gateway.engine.linear import Precision, compute_dtype
from gateway.engine.memory import trim_heap
from gateway.engine.pages import KVPool, KVShape
from gateway.errors import SetupError
from gateway.models.moss.capacity import plan_capacity
from gateway.models.moss.checkpoint import Checkpoint
from gateway.models.moss.codec import Codec
from gateway.models.moss.config import Options
from gateway.models.moss.model import Moss
from gateway.models.moss.network import Network
from gateway.models.moss.prompt import Prompter
from gateway.runners.base import ModelSpec


def download(spec: ModelSpec) -> None:
    if not spec.random_weights:
        _folders(spec)


def load(spec: ModelSpec) -> Moss:
    options, device = spec.read_options(Options), torch.device(spec.device)
    dtype = _compute_dtype(device, options.precision)
    checkpoint = Checkpoint.random(spec.random_weights) if spec.random_weights else Checkpoint.read(*_folders(spec))
    config = checkpoint.config
    shape = KVShape.of(config.qwen3(), dtype)
    max_jobs, kv_bytes = plan_capacity(checkpoint, options, shape, device)
    checkpoint.fill(device)
    network = Network(checkpoint.language, config, options, KVPool(shape, kv_bytes, device))
    codec = Codec(checkpoint.codec, config.n_vq, max_jobs, options.precision)
    model = Moss(config, Prompter(checkpoint.tokenizer), network, codec, max_jobs, bool(spec.random_weights))
    del checkpoint  # Frees the whole text head, of which the network keeps two rows.
    trim_heap()
    model.warm_up(capture=device.type == "cuda")
    return model


def _folders(spec: ModelSpec) -> tuple[Path, Path]:
    codec = spec.read_options(Options).codec
    return locate(spec.source, ["config.json", "tokenizer.json", "*.safetensors"]), locate(codec)


def _compute_dtype(device: torch.device, precision: Precision) -> torch.dtype:
    dtype = compute_dtype(device, precision)
    if dtype == torch.float16 and precision != "auto":
        raise SetupError('MOSS overflows in precision "float16" on a GPU. Use "auto", "bfloat16" or "float32".')
    return torch.float32 if dtype == torch.float16 else dtype
