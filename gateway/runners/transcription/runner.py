"""Steps any number of clips together. A step encodes some of them, or decodes a token for each."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gateway.broker.messages import Done, Event, Logprob, ModelInfo, Partial, Task, Transcribe, Transcript
from gateway.engine.hub import CHECKPOINT
from gateway.engine.loader import Checkpoint
from gateway.engine.memory import keep_freed_memory
from gateway.engine.slots import PADDING_SLOT, SlotAllocator
from gateway.media.pcm import from_pcm16
from gateway.media.vad import RATE
from gateway.media.windows import SpeechDetector
from gateway.runners.base import ModelSpec, Runner, TaskError
from gateway.runners.transcription.coverage import MAX_RETRIES, Coverage, speech_spans
from gateway.runners.transcription.speaker_encoder import SpeakerEncoder, download_weights
from gateway.runners.transcription.transcriber import WINDOW_S, Clip, Decode, Encode, Transcriber, Work
from gateway.runners.transcription.words import as_segment, split_segments

# Long prompts that arrive together take turns.
_MAX_STEP_TOKENS = 256
# One whole window keeps a CPU busy, so it batches only shorter clips.
_CPU_ENCODER_FRAMES, _GPU_ENCODER_FRAMES = 3001, 8 * 3001
# A segment has one speaker, so where speakers matter it ends at any pause in which another might begin.
_SEGMENT_PAUSE_S, _TURN_PAUSE_S = 1.5, 0.3
_AUDIO_TOKENS_PER_S = 50


def download_with_speaker_encoder(spec: ModelSpec, *files: str) -> None:
    """Fetches a transcriber's files and the speaker encoder's.

    `files` are those that the family needs besides its configuration and weights.
    """
    if not spec.random_weights:
        Checkpoint(spec.source, files=[*CHECKPOINT, *files]).download()
        download_weights()


@dataclass(eq=False)
class _RunningClip:
    """One transcription job: its generator, and what that is waiting for the network to do."""

    clip: Clip
    work: Work[list[Event]] | None = None
    request: "Encode | Decode | _EncoderBatch | None" = None

    def resume(self, result: Any) -> list[Event]:
        """Sends the generator its result and runs it to its next request. Returns the job's events once it ends."""
        assert self.work is not None
        self.request = None
        try:
            self.request = self.work.send(result)
        except StopIteration as end:
            return end.value
        return []


class _EncoderBatch:
    """Clips that go through the encoder together, over several steps. Any of them may advance it."""

    def __init__(self, transcriber: Transcriber, features: dict[_RunningClip, Tensor]) -> None:
        self.outputs: dict[_RunningClip, Tensor] = {}
        self._members = list(features)
        self._work = transcriber.encode(list(features.values()))
        for member in features:
            member.request = self

    def advance(self) -> None:
        """Runs the encoder to its next pause. At its end, fills `outputs`."""
        try:
            next(self._work)
        except StopIteration as end:
            self.outputs = self.outputs or dict(zip(self._members, end.value, strict=True))


class TranscriptionRunner(Runner[_RunningClip]):
    """Serves transcription tasks, batching the encoder's and the decoder's work across clips."""

    def __init__(self, transcriber: Transcriber, checkpoint: Checkpoint, max_jobs: int, *, fallback: bool) -> None:
        self.transcriber = transcriber
        self._speaker_encoder = SpeakerEncoder.load(checkpoint, transcriber.device)
        keep_freed_memory()
        self._slots = SlotAllocator(max_jobs)
        self._retries = MAX_RETRIES if fallback else 0
        self.info = ModelInfo(
            "transcription",
            max_jobs,
            languages=transcriber.languages,
            random_weights=bool(checkpoint.random),
            translates=transcriber.translates,
            voiceprints=self._speaker_encoder is not None,
        )

    def prepare(self, task: Task, tenant: str) -> _RunningClip:
        if not isinstance(task, Transcribe):
            raise TaskError("This model only transcribes and translates audio.", "unsupported_task", "model")
        samples = from_pcm16(task.pcm)
        if len(samples) > WINDOW_S * RATE:
            raise TaskError(f"The model takes at most {WINDOW_S} s of audio at a time.", "audio_too_long", "file")
        if not 0 <= task.temperature < math.inf:
            raise TaskError("The temperature must be a number from 0 up.", "invalid_value", "temperature")
        if task.translate and not self.info.translates:
            raise TaskError("This model was not trained to translate.", "unsupported_model", "model")
        if task.voiceprints and not self.info.voiceprints:
            raise TaskError("This worker has no speaker encoder. Its log says why.", "unsupported_model", "model")
        self.transcriber.check(task)
        probabilities = np.frombuffer(task.speech, np.uint8) / 255 if task.speech else SpeechDetector().push(samples)
        return _RunningClip(Clip(task, samples, speech_spans(probabilities), PADDING_SLOT))

    def admit(self, slot: _RunningClip) -> bool:
        if has_room := self._slots.free > 0:
            slot.work = self._transcribe(replace(slot.clip, slot=self._slots.acquire(slot)))
        return has_room

    @torch.inference_mode()
    def step(self, slots: Sequence[_RunningClip]) -> dict[_RunningClip, list[Event]]:
        if slots[0].request is None:
            return {slots[0]: slots[0].resume(None)}
        return self._decode(slots) if isinstance(slots[0].request, Decode) else self._encode(slots)

    def release(self, slot: _RunningClip) -> None:
        self._slots.release(slot)
        slot.work = slot.request = None

    def capture(self) -> None:
        self.transcriber.capture()

    def warm_up_jobs(self) -> Iterable[_RunningClip]:
        task = Transcribe(bytes(RATE // 2), "en", tentative=True, speech=b"\xff" * 7)
        return [self.prepare(task, "")]

    def _transcribe(self, clip: Clip) -> Work[list[Event]]:
        """The whole work of one job, which returns its events.

        Text is sent only once the whole clip is done, since missing words may belong before it.
        """
        task, coverage = clip.task, Coverage(self.transcriber, 0 if clip.task.tentative else self._retries)
        # A model's own opinion is not enough: some are sure that they hear words in silence.
        words = (yield from coverage.words(clip)) if clip.speech else []
        groups = split_segments(words, _TURN_PAUSE_S if task.voiceprints else _SEGMENT_PAUSE_S)
        segments = [as_segment(group, with_words=task.timestamps == "word") for group in groups]
        if task.voiceprints and self._speaker_encoder and segments:
            phrases = [clip.part(segment.start_s, segment.end_s).samples for segment in segments]
            for segment, vector in zip(segments, (yield from self._speaker_encoder.embed(phrases)), strict=True):
                segment.voiceprint = vector.astype("<f4").tobytes()

        tokens = [token for word in words for token in word.tokens]
        language = segments[0].language if segments else task.language or ""
        transcript = Transcript(language, segments, [Logprob(token.piece, token.logprob) for token in tokens])
        done = Done("length" if words and words[-1].hypothesis.is_cut else "stop", output_tokens=len(tokens))
        if coverage.hypotheses:
            done.input_tokens = coverage.hypotheses[0].prompt_tokens + math.ceil(clip.duration_s * _AUDIO_TOKENS_PER_S)
        return [*(Partial(word.text) for word in words if task.stream), transcript, done]

    def _encode(self, slots: Sequence[_RunningClip]) -> dict[_RunningClip, list[Event]]:
        """Advances the encoder for the most urgent clip and those that are batched with it."""
        batch = slots[0].request
        if not isinstance(batch, _EncoderBatch):
            batch = _EncoderBatch(self.transcriber, self._alike(slots))
        batch.advance()
        members = [each for each in slots if each.request is batch]
        return {each: each.resume(batch.outputs[each]) if batch.outputs else [] for each in members}

    def _alike(self, slots: Sequence[_RunningClip]) -> dict[_RunningClip, Tensor]:
        """The features of the most urgent clip, and of others that are about as long."""
        most_frames = _CPU_ENCODER_FRAMES if self.transcriber.device.type == "cpu" else _GPU_ENCODER_FRAMES
        chosen: dict[_RunningClip, Tensor] = {}
        for each in slots:
            if isinstance(each.request, Encode):
                lengths = [features.shape[1] for features in [*chosen.values(), each.request.features]]
                is_alike = min(lengths) >= self.transcriber.least_fill * max(lengths)
                if is_alike and len(lengths) * max(lengths) <= most_frames:
                    chosen[each] = each.request.features
        return chosen

    def _decode(self, slots: Sequence[_RunningClip]) -> dict[_RunningClip, list[Event]]:
        """Decodes one token for as many waiting clips as fit in a step."""
        states: dict[_RunningClip, Any] = {}
        room = _MAX_STEP_TOKENS
        for each in slots:
            if isinstance(each.request, Decode) and (not states or each.request.tokens <= room):
                states[each] = each.request.state
                room -= each.request.tokens
        results = self.transcriber.decode(list(states.values()))
        return {each: each.resume(result) for each, result in zip(states, results, strict=True)}
