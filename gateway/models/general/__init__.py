"""Any chat model, transcriber or voice that transformers has, run by its own code, one job at a time."""

from collections.abc import Callable

from gateway.engine.memory import MemoryNeeds, allocate
from gateway.models.general.chat import GeneralChat
from gateway.models.general.checkpoint import GeneralCheckpoint, explained
from gateway.models.general.runner import GeneralRunner
from gateway.models.general.speech import GeneralSpeech
from gateway.models.general.transcription import GeneralTranscription
from gateway.runners.base import ModelSpec

_RUNNERS: dict[str, Callable[[GeneralCheckpoint], GeneralRunner]] = {
    "chat": GeneralChat,
    "transcription": GeneralTranscription,
    "speech": GeneralSpeech,
}


def download(spec: ModelSpec) -> None:
    GeneralCheckpoint(spec).files.download()


def memory_needs(spec: ModelSpec) -> MemoryNeeds:
    return GeneralCheckpoint(spec).memory_needs()


def load(spec: ModelSpec) -> GeneralRunner:
    checkpoint = GeneralCheckpoint(spec)
    allocate(spec.name, checkpoint.memory_needs(), spec.device)
    with explained(spec):
        runner = _RUNNERS[checkpoint.task](checkpoint)
        runner.warm_up()
    return runner
