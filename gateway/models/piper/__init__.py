"""Piper: small VITS voices that run on a CPU."""

from gateway.models.piper.config import Options, find_voices
from gateway.models.piper.synthesizer import Piper
from gateway.runners.base import ModelSpec
from gateway.runners.sentence.runner import SentenceRunner


def download(spec: ModelSpec) -> None:
    find_voices(spec)


def load(spec: ModelSpec) -> SentenceRunner:
    return SentenceRunner(Piper(find_voices(spec), spec.read_options(Options).max_jobs))
