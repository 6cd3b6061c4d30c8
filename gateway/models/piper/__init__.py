"""Piper: small VITS voices that run on a CPU."""

from gateway.models.piper.model import Piper
from gateway.models.piper.voices import Options, find_voices
from gateway.runners.base import ModelSpec


def download(spec: ModelSpec) -> None:
    find_voices(spec)


def load(spec: ModelSpec) -> Piper:
    return Piper(find_voices(spec), spec.read_options(Options).max_jobs)
