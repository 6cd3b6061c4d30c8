"""A chat model whose step also makes the next frame of every reply that is spoken."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from msgspec.structs import replace

from gateway.broker.messages import Chat, Done, Event, Failed, Message, Sampling, Task, Token
from gateway.errors import quoted
from gateway.models.qwen3_omni.processor import OmniLayout, OmniProcessor
from gateway.models.qwen3_omni.script import Script
from gateway.models.qwen3_omni.sequence import OmniSequence, layout_of
from gateway.models.qwen3_omni.speech import Speech, talker_prompt
from gateway.models.qwen3_omni.talker import Talker
from gateway.models.qwen3_omni.thinker import Thinker
from gateway.models.qwen3_omni.towers import RATE
from gateway.runners.base import RunnerStats, TaskError
from gateway.runners.chat.runner import ChatRunner
from gateway.runners.chat.sequence import ChatSequence
from gateway.runners.chat.tokenizer import ChatTokenizer
from gateway.runners.frame_speech.base import FrameBounds
from gateway.runners.frame_speech.generator import FrameGenerator

# A step that reads prompts lasts about as long as a frame plays, so new listeners first get this many in hand.
_HEAD_START_FRAMES = 3
# A spoken question is encoded in one short chunk, and those that arrive together should not queue for a step each.
_RECORDINGS_PER_STEP = 8


class Qwen3OmniRunner(ChatRunner):
    """A chat runner that also runs the talker for replies that have a voice."""

    sequence_type = OmniSequence
    may_run_ahead = False  # The talker's frames would queue behind the thinker's next token.

    def __init__(
        self, thinker: Thinker, tokenizer: ChatTokenizer, processor: OmniProcessor, talker: Talker | None
    ) -> None:
        super().__init__(thinker, tokenizer, processor)
        self.info.voices = talker.voices if talker else []
        self.thinker, self.processor, self.talker = thinker, processor, talker
        self.generator = FrameGenerator(talker, thinker.limits.prefill_tokens) if talker else None
        self._token_bytes, self._tokenise = (
            tokenizer.parsers.token_bytes,
            partial(tokenizer.renderer.encode, special=False),
        )

    def capture(self) -> None:
        super().capture()
        self.processor.audio_tower.capture()
        if self.talker:
            self.talker.capture()

    def warm_up_jobs(self) -> Iterator[ChatSequence]:
        vision_tower, audio_tower = self.processor.vision_tower, self.processor.audio_tower
        list(audio_tower.encode(audio_tower.spectrogram(np.zeros(RATE, np.float32))))
        list(vision_tower.encode(np.zeros((1, 1, vision_tower.token_side, vision_tower.token_side, 3), np.uint8)))
        yield from super().warm_up_jobs()
        if self.talker:
            # A long prompt takes other kernels than a short one.
            text = "?1" * (min(self.network.limits.prefill_tokens, self.network.limits.context_tokens - 16) // 4)
            job = self.prepare(
                Chat([Message("user", [text])], Sampling(max_tokens=3), voice=self.info.voices[0].name), ""
            )
            assert job.speech is not None
            job.speech.bounds = FrameBounds(0, 2)
            yield job

    def prepare(self, task: Task, tenant: str) -> OmniSequence:
        job = cast(OmniSequence, super().prepare(task, tenant))
        if isinstance(task, Chat) and task.voice:
            if self.talker is None or task.voice not in self.talker.voice_ids:
                raise TaskError(f"This model has no voice {quoted(task.voice)}.", "voice_not_found", "voice")
            script, voice = Script(self._token_bytes, self._tokenise), self.talker.voice_ids[task.voice]
            # As in transformers, the talker counts through a video with sound as through text.
            files = [(file.indexes, None if (of := layout_of(file)).has_sound else of.offsets) for file in job.files]
            heard = talker_prompt(job.tokens[: job.input_tokens], files, self.talker.config)
            job.speech = Speech(heard, script, voice, task.sampling.seed, tenant, self.talker)
        return job

    def admit(self, slot: ChatSequence) -> bool:
        speech = cast(OmniSequence, slot).speech
        if speech and self.generator and not self.generator.admit(speech):
            return False
        if not (admitted := super().admit(slot)):
            self.release(slot)
        return admitted

    @torch.inference_mode()
    def step(self, slots: Sequence[ChatSequence]) -> dict[ChatSequence, list[Event]]:
        """Advances the replies' text and their speech.

        The talker gets the tokens of earlier steps, so that every stage is queued before the step waits.
        """
        jobs = cast(Sequence[OmniSequence], slots)
        ready = {job.speech: job for job in jobs if job.speech and job.speech.prepare_frame()}
        collect_speech = self.generator.begin_step(list(ready)) if self.generator else dict
        thinking = [job for job in jobs if not job.is_only_speaking]
        if any(speech.frames < _HEAD_START_FRAMES and not speech.pending for speech in ready):
            thinking = [job for job in thinking if len(job.tokens) > job.input_tokens]
        events: dict[ChatSequence, list[Event]] = {job: [] for job in self._encode_recordings(thinking)}
        events |= super().step(thinking)
        for job in thinking:
            if job.speech and job in events:
                events[job] = self._feed_talker(job, job.speech, events[job])
        for speech, audio in collect_speech().items():
            events[ready[speech]] = audio + events.get(ready[speech], [])
        for job in jobs:
            if job.speech and job.speech.is_finished and isinstance(job.ending, Done):
                was_cut = job.speech.was_cut and job.ending.reason == "stop"
                events.setdefault(job, []).append(replace(job.ending, reason="length") if was_cut else job.ending)
        return events

    def release(self, slot: ChatSequence) -> None:
        super().release(slot)
        if self.generator and (speech := cast(OmniSequence, slot).speech):
            self.generator.release(speech)

    def stats(self) -> RunnerStats:
        stats = super().stats()
        if self.talker:
            stats.kv_used_bytes += self.talker.pool.used_bytes
            stats.kv_total_bytes += self.talker.pool.total_bytes
        return stats

    def _encode_recordings(self, jobs: list[OmniSequence]) -> list[OmniSequence]:
        """Advances the encoding of several recordings. Returns the jobs that were waiting for them."""
        waiting = {job: features for job in jobs if (features := job.unencoded())}
        recordings = [
            each for each in dict.fromkeys(waiting.values()) if not cast(OmniLayout, each.layout).has_pictures
        ]
        chosen = recordings[:_RECORDINGS_PER_STEP]
        for features in chosen:
            self.processor.cache.advance(features)
        return [job for job, features in waiting.items() if features in chosen]

    def _feed_talker(self, job: OmniSequence, speech: Speech, events: list[Event]) -> list[Event]:
        """Gives the talker what the thinker has just written. Returns the events but for `Done`, which has to wait."""
        assert self.talker is not None
        if isinstance(job.ending, Failed):
            return events
        for event in events:
            if isinstance(event, Token):
                speech.script.add(event, cuts_off=job.ending is not None and job.ending.reason == "length")
        if speech.script.has_words and speech.media is None:
            speech.media = self.talker.project_media(self.thinker.states(job, speech.heard.sources))
        if job.ending:
            speech.script.is_complete = True
            super().release(job)
        return [event for event in events if not isinstance(event, Done)]
