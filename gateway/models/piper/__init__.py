"""Piper: small VITS voices that run on a CPU."""

from gateway.engine.memory import MB, MemoryNeeds
from gateway.models.piper.config import DEFAULT_VOICES, Options, find_voices
from gateway.models.piper.synthesizer import Piper
from gateway.runners.base import ModelSpec
from gateway.runners.sentence.runner import SentenceRunner

# A voice of medium quality is a file of 63 MB, and one of high quality 114 MB. Sentences share one arena.
_VOICE_BYTES, _WORKING_BYTES = 120 * MB, 100 * MB


def download(spec: ModelSpec) -> None:
    find_voices(spec)


def memory_needs(spec: ModelSpec) -> MemoryNeeds:
    options = spec.read_options(Options)
    voices = len({*DEFAULT_VOICES, *options.voices})
    return MemoryNeeds(voices * _VOICE_BYTES, _WORKING_BYTES, 0, options.max_jobs, options.max_jobs)


def load(spec: ModelSpec) -> SentenceRunner:
    return SentenceRunner(Piper(find_voices(spec), spec.read_options(Options).max_jobs))
