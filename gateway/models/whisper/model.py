"""Steps Whisper's jobs, and batches those that wait for the decoder."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from gateway.broker.messages import Event, ModelInfo, Task, Transcribe
from gateway.media.vad import RATE
from gateway.models.whisper.checkpoint import Checkpoint
from gateway.models.whisper.choice import Chooser
from gateway.models.whisper.job import Job, Request, Tools
from gateway.models.whisper.sound import Spectrogram, has_speech
from gateway.runners.base import Runner, TaskError

# Long prompts that arrive together take turns.
_MAX_STEP_TOKENS = 256


class Slot:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.work = job.run()
        self.request: Request | None = None

    def resume(self, logits: Tensor | None) -> list[Event]:
        self.request = None
        with suppress(StopIteration):
            self.request = self.work.send(logits)
        events, self.job.events = self.job.events, []
        return events


class Whisper(Runner[Slot]):
    def __init__(self, checkpoint: Checkpoint, max_jobs: int, short_context: bool) -> None:
        self._network = checkpoint.network
        spectrogram = Spectrogram(checkpoint.network.shape.num_mel_bins)
        self._tools = Tools(checkpoint, Chooser(checkpoint), spectrogram, short_context)
        languages = checkpoint.vocabulary.languages
        self.info = ModelInfo("transcription", max_jobs, languages=languages, random_weights=checkpoint.random)

    @torch.inference_mode()
    def warm_up(self) -> None:
        silence = np.zeros(RATE, np.float32)
        has_speech(silence)
        encoding = self._network.encode(self._tools.spectrogram(silence, 1))
        try:
            while True:
                next(encoding)
        except StopIteration as encoded:
            self._network.decode([self._network.new_row(encoded.value, 1)], [[0]])

    def prepare(self, task: Task, tenant: str) -> Slot:
        if not isinstance(task, Transcribe):
            raise TaskError("This model only transcribes and translates audio.", "unsupported_task", "model")
        return Slot(Job(self._tools, task))

    @torch.inference_mode()
    def step(self, slots: Sequence[Slot]) -> dict[Slot, list[Event]]:
        if slots[0].request is None:
            return {slots[0]: slots[0].resume(None)}
        batch: dict[Slot, Request] = {}
        room = _MAX_STEP_TOKENS
        for slot in slots:
            if slot.request and (not batch or len(slot.request[1]) <= room):
                batch[slot] = slot.request
                room -= len(slot.request[1])
        logits = self._network.decode(*zip(*batch.values(), strict=True)).cpu()
        return {slot: slot.resume(row) for slot, row in zip(batch, logits, strict=True)}

    def release(self, slot: Slot) -> None:
        slot.work.close()
        slot.request = None
