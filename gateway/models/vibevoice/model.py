"""Steps VibeVoice's jobs together.

A step makes a frame for each job that chose one in the step before, then runs the language model on every job and
reads its next choice. In that order the host knows which rows make a frame, and waits for the device only once.
"""

from collections.abc import Sequence

import numpy as np
import torch

from gateway.broker.messages import Audio, Done, Event, Failed, ModelInfo, Speak, Task
from gateway.engine.backbones import DenseBackbone
from gateway.engine.batcher import Batcher
from gateway.engine.decoder import PagedDecoder
from gateway.engine.devices import download, upload
from gateway.engine.linear import Precision, compute_dtype
from gateway.engine.pages import BlockTable, KVPool, KVShape, pages_for
from gateway.media.pcm import to_pcm16
from gateway.models.vibevoice.capacity import Capacity
from gateway.models.vibevoice.checkpoint import Checkpoint
from gateway.models.vibevoice.job import MAX_SPEAKERS, Job, JobMaker
from gateway.models.vibevoice.network import Network
from gateway.models.vibevoice.prompt import Control
from gateway.models.vibevoice.voices import Recording
from gateway.runners.base import Runner, RunnerStats, TaskError

# About 40 s of English: enough context for natural phrasing, and little to repeat after a worker is lost.
_PIECE_CHARS = 600


class VibeVoice(Runner[Job]):
    def __init__(
        self,
        checkpoint: Checkpoint,
        recordings: Sequence[Recording],
        capacity: Capacity,
        device: torch.device,
        precision: Precision,
    ) -> None:
        dtype = compute_dtype(device, precision)
        stock = checkpoint.load(device, dtype)
        shape = KVShape.of(checkpoint.config.text_config, dtype)
        self._capacity = capacity
        backbone = DenseBackbone(stock.model.language_model, precision)
        # Rounding the signal itself to eight bits would be heard.
        audio_precision = "auto" if precision == "int8" else precision
        self._network = Network(stock, checkpoint.vocabulary.control_ids, capacity.jobs, audio_precision)
        self._pool = KVPool(shape, capacity.kv_tokens * shape.token_bytes, device)
        self._decoder = PagedDecoder(backbone, self._pool)
        self._batcher = Batcher(self._pool, capacity.prefill_tokens)
        self._maker = JobMaker(self._network, checkpoint.vocabulary, recordings)
        self._free_seats = list(range(capacity.jobs, 0, -1))
        self._reused_tokens = self._read_tokens = 0
        self.info = ModelInfo(
            "speech",
            capacity.jobs,
            voices=[recording.voice for recording in recordings],
            random_weights=checkpoint.folder is None,
            piece_chars=_PIECE_CHARS,
            max_speakers=MAX_SPEAKERS,
            clones=True,
        )

    def warm_up(self, capture: bool) -> None:
        """With `capture`, each stage is replayed from now on: as a graph on CUDA, elsewhere only padded."""
        if capture:
            inputs = self._network.inputs([0] * 2 * self._capacity.jobs).zero_()
            positions = inputs.new_zeros(len(inputs), dtype=torch.int64)
            self._decoder.capture(inputs, positions, self._capacity.context_tokens)
            self._network.capture()
        job = self.prepare(Speak("Ready.", self.info.voices[0].name), "")
        job.force(frames=1)
        self.admit(job)
        for _ in range(2):
            self.step([job])
        self.release(job)

    def prepare(self, task: Task, tenant: str) -> Job:
        if not isinstance(task, Speak):
            raise TaskError("This model only speaks.", "unsupported_task", "model")
        job = self._maker.make(task, tenant)
        if job.most_positions > self._capacity.context_tokens:
            raise TaskError(
                f"A piece of {len(task.text)} characters and its voices may need {job.most_positions} positions, and "
                f"the model has {self._capacity.context_tokens}.",
                "context_length_exceeded",
                "input",
            )
        if self.info.random_weights:
            job.force(job.most_frames // 2)
        return job

    @torch.inference_mode()
    def admit(self, slot: Job) -> bool:
        """Reserves for the longest audio. Frames, unlike tokens, cannot be recomputed once their pages are lost."""
        needs = {slot.prompted: slot.most_positions, slot.unprompted: slot.most_frames + 1}
        if not self._free_seats or sum(map(pages_for, needs.values())) > self._pool.free_pages:
            return False
        self._batcher.admit(slot.prompted)
        for row, positions in needs.items():
            self._pool.reserve(row, positions)
        slot.stream.seat = self._free_seats.pop()
        self._network.reset_codecs(slot.stream.seat)
        return True

    def release(self, slot: Job) -> None:
        self._batcher.release(slot.prompted)
        self._pool.free(slot.unprompted)
        self._free_seats.append(slot.stream.seat)

    def stats(self) -> RunnerStats:
        hits = {"prefix": self._reused_tokens, "feature": self._maker.clips.hits}
        misses = {"prefix": self._read_tokens, "feature": self._maker.clips.misses}
        return RunnerStats(self._pool.used_bytes, self._pool.total_bytes, hits, misses)

    @torch.inference_mode()
    def step(self, slots: Sequence[Job]) -> dict[Job, list[Event]]:
        speaking = [job for job in slots if job.choice is not None]
        starting = [job for job in slots if job.choice is None]
        framing = sorted((job for job in speaking if job.choice is Control.FRAME), key=lambda job: -job.stream.steps)
        # The copy to the host is queued now, and has ended once the choices are read.
        audio = self._network.make_frames([job.stream for job in framing]) if framing else torch.empty(0, 1)
        audio = audio.to("cpu", non_blocking=True)
        events: dict[Job, list[Event]] = {job: [] for job in self._encode_a_voice(starting)}
        reading = self._share_reading(starting)
        events |= {job: [] for job in [*speaking, *reading]}
        choices = self._think(speaking, reading) if speaking or reading else {}
        pcm, frame_bytes = to_pcm16(audio.numpy()), 2 * self._network.frame_samples
        for index, job in enumerate(framing):
            job.stream.frames += 1
            events[job].append(Audio(pcm[index * frame_bytes : (index + 1) * frame_bytes]))
        for job, choice in choices.items():
            events[job] += self._follow(job, next(job.forced) if job.forced else choice)
        return events

    def _encode_a_voice(self, starting: Sequence[Job]) -> list[Job]:
        """Does one stretch for the most urgent job that waits for a voice, and returns it."""
        for job in starting:
            if clip := job.unencoded_clip():
                self._maker.clips.advance(clip)
                return [job]
        return []

    def _share_reading(self, starting: Sequence[Job]) -> dict[Job, int]:
        """How many tokens of its prompt each job reads in this step."""
        ready = {job.prompted: job for job in starting if not job.unencoded_clip()}
        return {ready[row]: count for row, count in self._batcher.schedule(list(ready)).items()} if ready else {}

    def _think(self, speaking: Sequence[Job], reading: dict[Job, int]) -> dict[Job, Control]:
        """Runs the language model. Returns the choices of the jobs that are past their prompts.

        The unprompted branch takes the same input as the prompted one, but keeps it only if a frame follows.
        """
        network = self._network
        counts: dict[BlockTable, int] = {row: 1 for job in speaking for row in (job.prompted, job.unprompted)}
        inputs = [network.inputs([job.stream.seat for job in speaking for _ in range(2)])] if speaking else []
        ends = {job: 2 * (index + 1) for index, job in enumerate(speaking)}
        for job, count in reading.items():
            prompt = torch.cat([network.embed(part) for part in job.parts])
            inputs.append(prompt.narrow(0, job.prompted.length, count))
            counts[job.prompted] = count
            if count == job.prompted.pending:
                inputs.append(prompt[-1:])
                counts[job.unprompted] = 1
                ends[job] = sum(counts.values())
        positions = [position for row, count in counts.items() for position in range(row.length, row.length + count)]
        hidden = self._decoder.run(torch.cat(inputs), upload(positions, network.device), counts)
        for job in speaking:
            job.prompted.length += 1
        for job, count in reading.items():
            self._batcher.advance(job.prompted, count)
        if not ends:
            return {}
        pairs = upload([(end - 2, end - 1) for end in ends.values()], network.device)
        (logits,) = download([network.judge([job.stream.seat for job in ends], hidden[pairs])])
        return dict(zip(ends, map(Control, np.argmax(logits, 1)), strict=True))

    def _follow(self, job: Job, choice: Control) -> list[Event]:
        """Readies the job to act on its choice, or ends it."""
        row, stream = job.prompted, job.stream
        if job.choice is None:
            self._reused_tokens += row.cached_tokens
            self._read_tokens += row.length - row.cached_tokens
        job.choice = choice
        if choice is Control.EOS or row.length == job.most_positions:
            if not stream.frames:
                return [Failed("The model made no audio for this text.", "no_audio", "request", "input")]
            stopped = choice is Control.EOS
            return [Done("stop" if stopped else "length", len(row.tokens), row.cached_tokens, stream.frames)]
        if choice is Control.FRAME:
            job.unprompted.length += 1
            return []
        self._network.set_input(stream.seat, choice)
        if choice is Control.START:
            job.unprompted.length = 0
        else:
            self._network.reset_codecs(stream.seat)
        return []
