"""Piper behind the model interface."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from gateway.broker.messages import Event, ModelInfo, Speak, Task
from gateway.errors import quoted
from gateway.models.piper.speaker import Speaker, VoiceFile
from gateway.models.piper.voices import VoiceSetting
from gateway.runners.base import Runner, TaskError

_MIN_SPEED, _MAX_SPEED = 0.25, 4.0

Steps = Iterator[list[Event]]


class Piper(Runner[Steps]):
    """A slot is a generator that does one step each time it is advanced. On a CPU, batching would gain nothing."""

    batches = False

    def __init__(self, settings: dict[str, VoiceSetting], max_jobs: int) -> None:
        files = {path: VoiceFile(Path(path)) for path in {setting.model for setting in settings.values()}}
        self._speakers = {name: Speaker(name, setting, files[setting.model]) for name, setting in settings.items()}
        voices = [speaker.voice for speaker in self._speakers.values()]
        self.info = ModelInfo("speech", max_jobs, voices=voices, native_speed=True)

    def prepare(self, task: Task, tenant: str) -> Steps:
        if not isinstance(task, Speak):
            raise TaskError("This model only speaks.", "unsupported_task", "model")
        if not (speaker := self._speakers.get(task.voice)):
            names = ", ".join(self._speakers)
            raise TaskError(f"There is no voice {quoted(task.voice)}. Use one of: {names}.", "voice_not_found", "voice")
        if not _MIN_SPEED <= task.speed <= _MAX_SPEED:
            raise TaskError(f"The speed must be from {_MIN_SPEED:g} to {_MAX_SPEED:g}.", "invalid_value", "speed")
        return speaker.speak(task, speaker.phonemizer.script(task.text))

    def step(self, slots: Sequence[Steps]) -> dict[Steps, list[Event]]:
        return {slots[0]: next(slots[0])}
