"""Runs a model that listens while it speaks. A step is a tick of all its calls, or a chunk of new calls' prompts."""

import codecs
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Generic, Protocol, TypeVar

import av
import numpy as np
import torch
from torch import Tensor

from gateway.broker import messages as m
from gateway.engine import batcher
from gateway.engine.features import Encode, FeatureCache, Features
from gateway.engine.noise import as_int64
from gateway.engine.pages import PAGE_TOKENS, BlockTable, KVPool, pages_for
from gateway.engine.slots import SlotAllocator
from gateway.errors import quoted
from gateway.media.audio import decode_audio
from gateway.media.pcm import OUTPUT_RATE, from_pcm16, to_pcm16
from gateway.runners.base import Runner, RunnerStats, TaskError

FRAME_SAMPLES = m.FRAME_BYTES // 2

# Few enough to be read between two ticks.
_GPU_PREFILL_FRAMES, _CPU_PREFILL_FRAMES = 256, 64
_MAX_RECORDING_S = 600
# After a recording, the reply is over once it has had no words for this long, or has taken the longest.
_REPLY_PAUSE_FRAMES = round(4 / m.FRAME_S)
_MAX_REPLY_FRAMES = round(60 / m.FRAME_S)
# A voice stays in the attention window for the whole call, so it is kept short.
_MAX_SAMPLE_S = 10
_TARGET_LUFS, _SILENT_LUFS = -24.0, -70.0
_VOICE_CACHE_BYTES = 8_000_000
# Each slide of the window rounds the prompt's keys once more, so a call makes few, large ones.
_DROPPED_SHARE = 0.25


class DuplexSequence(batcher.Sequence):
    """One call or recording. Its tokens stand for its prompt, and each tick then adds to its length."""

    def __init__(self, tokens: list[int], tenant: str, task: m.Converse, voice: str | Features[int]) -> None:
        super().__init__(tokens, tenant)
        self.voice = voice
        self.seed = as_int64(task.seed)
        self.frames = self.dropped_frames = self.frames_at_last_word = 0
        self.unheard: deque[np.ndarray] = deque()
        self.recorded_frames: int | None = None
        self.max_reply_frames = min(task.max_reply_frames or _MAX_REPLY_FRAMES, _MAX_REPLY_FRAMES)
        self.text_decoder = codecs.getincrementaldecoder("utf-8")("ignore")

    @property
    def lacks_voice(self) -> bool:
        """Whether its custom voice has yet to be encoded."""
        return isinstance(self.voice, Features) and self.voice.value is None

    def next_samples(self) -> np.ndarray:
        """Takes the next frame of the caller's audio, or silence if none is waiting."""
        return self.unheard.popleft() if self.unheard else np.zeros(FRAME_SAMPLES, np.float32)


S = TypeVar("S", bound=DuplexSequence)


class DuplexModel(Protocol[S]):
    """What a full-duplex family implements for `DuplexRunner`."""

    pool: KVPool
    window_frames: int
    pieces: list[bytes]
    """The text of each id."""

    def new_sequence(self, task: m.Converse, tenant: str, voice: str | Features[int]) -> S: ...

    def encode_voice(self, frames: np.ndarray) -> Generator[None, None, Tensor]:
        """Encodes a custom voice's frames of samples, pausing now and then."""

    def prefill(self, counts: Mapping[S, int]) -> None:
        """Computes the next `counts[sequence]` tokens of each prompt."""

    def tick(self, sequences: Sequence[S], slots: list[int]) -> tuple[list[int | None], np.ndarray]:
        """Advances every call by one frame.

        Hears each one's next samples. Returns each one's text id, if it has words, and the samples that it says.
        """

    def move_keys(self, sources: list[int], targets: list[int], shifts: list[int]) -> None:
        """Copies keys and values between slots of the pool, as if they stood that many positions later."""

    def capture(self) -> None: ...


class DuplexRunner(Runner[S], Generic[S]):
    """Serves full-duplex calls, which all advance together one frame at a time."""

    def __init__(self, model: DuplexModel[S], info: m.ModelInfo) -> None:
        self.model, self.info = model, info
        self._pool = model.pool
        on_cpu = self._pool.device.type == "cpu"
        self._batcher = batcher.Batcher(self._pool, _CPU_PREFILL_FRAMES if on_cpu else _GPU_PREFILL_FRAMES)
        self._slots = SlotAllocator(info.max_jobs)
        self._custom_voices = FeatureCache[int](_VOICE_CACHE_BYTES)

    def prepare(self, task: m.Task, tenant: str) -> S:
        if not isinstance(task, m.Converse):
            raise TaskError("This model only holds spoken conversations.", "unsupported_task", "model")
        sequence = self.model.new_sequence(task, tenant, self._voice(task.voice, tenant))
        if task.recording:
            blocks = decode_audio(task.recording.data, max_seconds=_MAX_RECORDING_S, rate=OUTPUT_RATE)
            sequence.unheard.extend(_as_frames(np.concatenate([np.zeros(0, np.float32), *blocks])))
            sequence.recorded_frames = len(sequence.unheard)
        return sequence

    def admit(self, job: S) -> bool:
        if not self._slots.free or not self._batcher.admit(job):
            return False
        self._slots.acquire(job)
        return True

    def feed(self, job: S, pcm: bytes) -> None:
        job.unheard.extend(_as_frames(from_pcm16(pcm)))

    def can_step(self, job: S) -> bool:
        return not job.has_read_prompt or bool(job.unheard) or job.recorded_frames is not None

    @torch.inference_mode()
    def step(self, jobs: Sequence[S]) -> dict[S, list[m.Event]]:
        first = jobs[0]
        if first.has_read_prompt:
            return self._tick([job for job in jobs if job.has_read_prompt])
        if isinstance(first.voice, Features) and first.lacks_voice:
            self._custom_voices.advance(first.voice)
            return {first: []}
        counts = self._batcher.schedule([job for job in jobs if not job.has_read_prompt and not job.lacks_voice])
        self.model.prefill(counts)
        for job, count in counts.items():
            self._batcher.advance(job, count)
        return {job: [] for job in counts}

    def release(self, job: S) -> None:
        self._batcher.release(job)
        self._slots.release(job)

    def stats(self) -> RunnerStats:
        hits = {"prefix": self._batcher.reused_prompt_tokens, "feature": self._custom_voices.hits}
        misses = {"prefix": self._batcher.computed_prompt_tokens, "feature": self._custom_voices.misses}
        return RunnerStats(self._pool.used_bytes, self._pool.total_bytes, hits, misses)

    def capture(self) -> None:
        self.model.capture()

    def warm_up_jobs(self) -> Iterator[S]:
        tone = to_pcm16(np.sin(np.arange(3 * OUTPUT_RATE) / 10) / 10)
        job = self.prepare(m.Converse("", m.Sample("warm-up", tone)), "")
        self.feed(job, bytes(2 * m.FRAME_BYTES))
        yield job

    def _voice(self, voice: str | m.Sample, tenant: str) -> str | Features[int]:
        """A stock voice's name, once checked, or a custom voice's cached encoding."""
        if isinstance(voice, m.Sample):
            return self._custom_voices.get(tenant, voice.digest, None, partial(self._read_sample, voice))
        if all(voice != each.name for each in self.info.voices):
            raise TaskError(f"This model has no voice {quoted(voice)}.", "voice_not_found", "voice")
        return voice

    def _read_sample(self, sample: m.Sample) -> tuple[int, Encode]:
        """How many frames a custom voice has, and the work of encoding them."""
        samples = from_pcm16(sample.pcm[: 2 * _MAX_SAMPLE_S * OUTPUT_RATE])
        if (loudness := loudness_lufs(samples)) <= _SILENT_LUFS:
            raise TaskError("The voice's sample is silent, or shorter than half a second.", "invalid_audio", "voice")
        frames = _as_frames(samples * 10 ** ((_TARGET_LUFS - loudness) / 20))
        return len(frames), partial(self.model.encode_voice, frames)

    def _tick(self, jobs: Sequence[S]) -> dict[S, list[m.Event]]:
        """Advances every call by one frame, and returns the text and audio that each made."""
        if full := [job for job in jobs if job.length == self.model.window_frames]:
            self._slide_windows(full)
        for job in jobs:
            self._pool.reserve(job, job.length + 1)
        texts, samples = self.model.tick(jobs, [self._slots[job] for job in jobs])
        pcm = to_pcm16(samples)
        made: dict[S, list[m.Event]] = {job: [] for job in jobs}
        for index, (job, text) in enumerate(zip(jobs, texts, strict=True)):
            job.frames += 1
            job.length += 1
            if text is not None:
                job.frames_at_last_word = job.frames
                made[job].append(m.Token(text, job.text_decoder.decode(self.model.pieces[text])))
            made[job] += [m.Audio(pcm[index * m.FRAME_BYTES : (index + 1) * m.FRAME_BYTES]), *_end_of_reply(job)]
        return made

    def _slide_windows(self, jobs: Sequence[S]) -> None:
        """Drops the oldest of each conversation, and moves its prompt up to stand just before what is left.

        So a call keeps its voice and role, and no distance exceeds those of training.
        """
        sources: list[int] = []
        targets: list[int] = []
        shifts: list[int] = []
        for job in jobs:
            pinned = pages_for(len(job.tokens))
            dropped = max(1, int(_DROPPED_SHARE * (len(job.pages) - pinned)))
            indexes = range(pinned * PAGE_TOKENS)
            sources += map(job.slot_of, indexes)
            # Other calls may share the prompt's pages, so the moved keys go to new ones.
            self._pool.free(BlockTable(job.pages[: pinned + dropped]))
            self._pool.reserve(prompt := BlockTable(), len(indexes))
            job.pages[: pinned + dropped] = prompt.pages
            job.length -= dropped * PAGE_TOKENS
            job.dropped_frames += dropped * PAGE_TOKENS
            targets += map(job.slot_of, indexes)
            shifts += [dropped * PAGE_TOKENS] * len(indexes)
        self.model.move_keys(sources, targets, shifts)


def _end_of_reply(job: DuplexSequence) -> list[m.Done]:
    """For a reply to a recording: `Done` once the model has fallen silent or reached its limit."""
    if job.recorded_frames is None:
        return []
    usage = len(job.tokens), job.cached_tokens, job.frames
    if job.frames - max(job.recorded_frames, job.frames_at_last_word) >= _REPLY_PAUSE_FRAMES:
        return [m.Done("stop", *usage)]
    return [m.Done("length", *usage)] if job.frames - job.recorded_frames >= job.max_reply_frames else []


def _as_frames(samples: np.ndarray) -> np.ndarray:
    """Cuts samples into rows of one frame each, padding the last."""
    return np.pad(samples, (0, -len(samples) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES)


def loudness_lufs(samples: np.ndarray) -> float:
    """Integrated loudness, by ITU-R BS.1770."""
    if len(samples) < OUTPUT_RATE / 2:
        return _SILENT_LUFS
    graph = av.filter.Graph()
    source = graph.add_abuffer(format="flt", sample_rate=OUTPUT_RATE, layout="mono")
    graph.link_nodes(source, graph.add("ebur128", "metadata=1"), graph.add("abuffersink")).configure()
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = OUTPUT_RATE
    graph.push(frame)
    # The meter labels each tenth of a second with its reading so far.
    readings = [graph.pull().metadata["lavfi.r128.I"] for _ in range(len(samples) // (OUTPUT_RATE // 10))]
    return float(readings[-1])
