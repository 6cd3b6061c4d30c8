"""Steps any number of jobs together: each writes a row, and those with enough whole frames get them decoded."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gateway.broker.messages import Done, Event, Failed, ModelInfo, Speak, Task
from gateway.engine.batcher import Batcher
from gateway.engine.devices import download
from gateway.errors import quoted
from gateway.models.moss.codec import Chunk, Codec
from gateway.models.moss.config import LanguageConfig
from gateway.models.moss.job import Job
from gateway.models.moss.network import Network
from gateway.models.moss.prompt import Prompter
from gateway.models.moss.take import Bounds
from gateway.models.moss.voices import VOICES, describe
from gateway.runners.base import Runner, RunnerStats, TaskError
from gateway.runners.chat.text_encoder import well_formed

CONTEXT_TOKENS = 8192
# Each piece is a new speaker, so pieces are long: about 40 s of English.
_PIECE_CHARS = 500
_MAX_TAKES = 2


class Moss(Runner[Job]):
    def __init__(
        self, config: LanguageConfig, prompter: Prompter, network: Network, codec: Codec, max_jobs: int, random: bool
    ) -> None:
        self.info = ModelInfo(
            "speech", max_jobs, voices=VOICES, random_weights=random, piece_chars=_PIECE_CHARS, designs=True
        )
        self.config = config
        self.network = network
        self.codec = codec
        self._prompter = prompter
        self._batcher = Batcher(network.pool, prefill_tokens=128 if network.pool.device.type == "cpu" else 2048)
        self._free_codec_slots = list(range(max_jobs, 0, -1))

    @torch.inference_mode()
    def warm_up(self, capture: bool) -> None:
        """With `capture`, each stage is replayed from now on: as a graph on CUDA, elsewhere only padded."""
        if capture:
            self.network.capture(self.info.max_jobs, CONTEXT_TOKENS)
            self.codec.capture()
        job = Job(self.config, [0], Bounds(1, 1), seed=0)
        self.admit(job)
        self.step([job])
        self.codec.decode([Chunk(job.codec_slot, 0, np.zeros((1, self.config.n_vq), int))])
        self.release(job)

    def prepare(self, task: Task, tenant: str) -> Job:
        if not isinstance(task, Speak):
            raise TaskError("This model only speaks.", "unsupported_task", "model")
        voice, *others = task.cast or [task.voice]
        if others or not isinstance(voice, str):
            raise TaskError("This model speaks in one described voice, and clones none.", "unsupported_voice", "voice")
        if (description := describe(voice, task.instructions)) is None:
            raise TaskError(f"This model has no voice {quoted(voice)}.", "voice_not_found", "voice")
        if not (text := well_formed(task.text).strip()):
            raise TaskError("There is no text to speak.", "invalid_value", "input")
        prompt, bounds = self._prompter.encode(text, description, task.language), Bounds.for_text(text)
        if (needed := len(prompt) + bounds.most + self.config.n_vq) > CONTEXT_TOKENS:
            message = f"The instructions, text and speech need {needed:,} tokens; the limit is {CONTEXT_TOKENS:,}."
            raise TaskError(
                message, "context_length_exceeded", "instructions" if description[_PIECE_CHARS:] else "input"
            )
        return Job(self.config, prompt, bounds, task.seed)

    def admit(self, slot: Job) -> bool:
        if not self._free_codec_slots or not self._batcher.admit(slot.take):
            return False
        slot.codec_slot = self._free_codec_slots.pop()
        return True

    @torch.inference_mode()
    def step(self, slots: Sequence[Job]) -> dict[Job, list[Event]]:
        """The codec gets the frames of earlier steps, so that both halves are queued before the one wait."""
        chunks = {job: chunk for job in slots if (chunk := job.due_chunk())}
        counts = self._batcher.schedule([job.take for job in slots if not job.take.is_finished])
        writing = [take for take, count in counts.items() if count == take.pending]
        outputs: dict[str, Tensor] = {}
        if counts:
            hidden = self.network.read(counts)
            if writing:
                outputs["draws"] = self.network.draw(hidden, writing)
        if samples := self.codec.decode(list(chunks.values())):
            outputs["samples"] = torch.cat(samples)
        results = dict(zip(outputs, download(list(outputs.values())), strict=True)) if outputs else {}

        for take, count in counts.items():
            self._batcher.advance(take, count)
        for take, drawn in zip(writing, results.get("draws", []), strict=True):
            take.write(bool(drawn[0]), drawn[1:])
        events: dict[Job, list[Event]] = {job: [] for job in slots if job.take in counts}
        start = 0
        for (job, chunk), count in zip(chunks.items(), map(len, samples), strict=True):
            events[job] = job.accept(len(chunk.codes), results["samples"][start : start + count]) + self._ending(job)
            start += count
        return events

    def release(self, slot: Job) -> None:
        self._batcher.release(slot.take)
        if slot.codec_slot:
            self._free_codec_slots.append(slot.codec_slot)
            slot.codec_slot = 0

    def stats(self) -> RunnerStats:
        return RunnerStats(self.network.pool.used_bytes, self.network.pool.total_bytes)

    def _ending(self, job: Job) -> list[Event]:
        if job.decoded_frames != job.take.frames:
            return []
        if job.is_audible:
            return [Done("length" if job.take.was_cut else "stop", len(job.prompt), output_tokens=job.decoded_frames)]
        if job.takes < _MAX_TAKES:
            self._batcher.release(job.take)
            job.begin_take()
            if self._batcher.admit(job.take):
                return []
        return [Failed("The model made only silence. Try other instructions or another seed.", "no_audio", "request")]
