"""PersonaPlex: full-duplex English calls, in which the model hears and says 80 ms of audio at every tick."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
import torch

from gateway.engine.hub import locate
from gateway.engine.linear import compute_dtype
from gateway.models.personaplex.capacity import plan_capacity
from gateway.models.personaplex.checkpoint import FILES, Checkpoint
from gateway.models.personaplex.model import PersonaPlex
from gateway.models.personaplex.sizes import FULL, TINY
from gateway.runners.base import ModelSpec


class Options(msgspec.Struct, forbid_unknown_fields=True):
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    context_s: Annotated[float, msgspec.Meta(ge=20, le=240)] = 240
    """How much of a call the model attends to, its prompt included. Memory for each call is in proportion."""
    max_jobs: Annotated[int, msgspec.Meta(ge=1)] | None = None
    """By default, what the device's memory suggests."""


def download(spec: ModelSpec) -> None:
    if not spec.random_weights:
        _folder(spec)


def load(spec: ModelSpec) -> PersonaPlex:
    options, device = spec.read_options(Options), torch.device(spec.device)
    sizes, dtype = TINY if spec.random_weights == "tiny" else FULL, compute_dtype(device, options.precision)
    capacity = plan_capacity(sizes, device, dtype, options.context_s, options.max_jobs)
    if spec.random_weights:
        checkpoint = Checkpoint.random(sizes, device, dtype)
    else:
        checkpoint = Checkpoint.read(_folder(spec), sizes, device, dtype)
    model = PersonaPlex(checkpoint, capacity)
    model.warm_up(capture=device.type == "cuda")
    return model


def _folder(spec: ModelSpec) -> Path:
    return locate(spec.source, FILES, [])
