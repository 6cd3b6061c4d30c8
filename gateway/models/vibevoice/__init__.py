"""VibeVoice 1.5B and 7B: speech in up to four cloned voices, streamed a frame at a time."""

from typing import Annotated

import msgspec
import torch

from gateway.engine.linear import Precision, compute_dtype
from gateway.engine.memory import trim_heap
from gateway.errors import SetupError
from gateway.models import piper
from gateway.models.vibevoice.capacity import plan_capacity
from gateway.models.vibevoice.checkpoint import find_checkpoint, random_checkpoint
from gateway.models.vibevoice.model import VibeVoice
from gateway.models.vibevoice.voices import PIPER, Recording, VoiceSetting, read_recording, stock_recordings
from gateway.runners.base import ModelSpec


class Options(msgspec.Struct, forbid_unknown_fields=True):
    precision: Precision = "auto"
    max_jobs: Annotated[int, msgspec.Meta(ge=1)] | None = None
    """By default, what the device's memory suggests."""
    voices: dict[str, str | VoiceSetting] = {}
    stock_voices: bool = True


def download(spec: ModelSpec) -> None:
    if not spec.random_weights:
        find_checkpoint(spec.source)
        if spec.read_options(Options).stock_voices:
            piper.download(PIPER)


def load(spec: ModelSpec) -> VibeVoice:
    options, device = spec.read_options(Options), torch.device(spec.device)
    recordings = _recordings(spec, options)
    size = spec.random_weights
    checkpoint = random_checkpoint(spec.source, size) if size else find_checkpoint(spec.source)
    capacity = plan_capacity(checkpoint, device, compute_dtype(device, options.precision), options.max_jobs)
    model = VibeVoice(checkpoint, recordings, capacity, device, options.precision)
    trim_heap()
    model.warm_up(capture=device.type == "cuda")
    return model


def _recordings(spec: ModelSpec, options: Options) -> list[Recording]:
    added = [read_recording(name, setting) for name, setting in options.voices.items()]
    stock = stock_recordings(spec.random_weights is not None) if options.stock_voices else []
    if not added and not stock:
        raise SetupError(f"Model {spec.name!r} has no voices. Add one to its setting `voices`, or keep `stock_voices`.")
    return list({recording.voice.name: recording for recording in [*stock, *added]}.values())
