"""Whisper: transcription, and translation into English, from any checkpoint in transformers' layout."""

from typing import Annotated

import msgspec

from gateway.engine.hub import locate
from gateway.engine.linear import Precision
from gateway.models.whisper.checkpoint import random_checkpoint, read_checkpoint
from gateway.models.whisper.model import Whisper
from gateway.runners.base import ModelSpec


class Options(msgspec.Struct, forbid_unknown_fields=True):
    precision: Precision = "auto"
    short_context: bool | None = None
    """Whether a short clip is first tried without its padding to 30 s. By default, on a CPU unless in "float32"."""
    max_jobs: Annotated[int, msgspec.Meta(ge=1)] = 8


def download(spec: ModelSpec) -> None:
    if not spec.random_weights:
        locate(spec.source)


def load(spec: ModelSpec) -> Whisper:
    options = spec.read_options(Options)
    if spec.random_weights:
        checkpoint = random_checkpoint(spec.source, spec.random_weights)
    else:
        checkpoint = read_checkpoint(locate(spec.source))
    checkpoint.network.place(spec.device, options.precision)
    short_context = options.short_context
    if short_context is None:
        short_context = spec.device == "cpu" and options.precision != "float32"
    model = Whisper(checkpoint, options.max_jobs, short_context)
    model.warm_up()
    return model
