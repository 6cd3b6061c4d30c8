"""The device's work: reading prompts, and a tick in four stages that each replay as a graph."""

from collections.abc import Generator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from gateway.broker.messages import Converse
from gateway.engine.batch import token_positions
from gateway.engine.decoder import PagedDecoder
from gateway.engine.devices import to_device, to_host, wait_for
from gateway.engine.features import Features
from gateway.engine.graphs import CUDAGraphRunner
from gateway.engine.pages import KVPool
from gateway.models.personaplex.config import CODEBOOKS, PAD, Sizes
from gateway.models.personaplex.language import Depformer, Temporal, rotate
from gateway.models.personaplex.mimi import Decoder, Encoder, Mimi
from gateway.models.personaplex.prompt import PersonaPlexSequence, VoicePrompt, encode_role
from gateway.models.personaplex.tokenizer import Tokenizer
from gateway.models.personaplex.weights import Group
from gateway.runners.duplex import FRAME_SAMPLES

_VOICE_FRAMES_AT_ONCE = 25


class PersonaPlex:
    """The model as `DuplexRunner` drives it: Mimi's encoder, the two transformers, and Mimi's decoder."""

    def __init__(
        self,
        sizes: Sizes,
        language: Group,
        mimi: Group,
        tokenizer: Tokenizer,
        voices: dict[str, VoicePrompt],
        calls: int,
        window_frames: int,
    ) -> None:
        self._sizes, self._tokenizer, self._voices, self._calls = sizes, tokenizer, voices, calls
        self.window_frames, self.pieces = window_frames, tokenizer.pieces
        self._mimi, self.temporal = Mimi(mimi), Temporal(language, sizes)
        self._device, kv = self._mimi.device, sizes.kv_shape(language.get_parameter("text_emb.weight").dtype)
        self._sample = CUDAGraphRunner(Depformer(language, sizes))
        # Frees the weights that were copied or are never used, before the pool takes what memory is left.
        for weights in (language, mimi):
            for name, _ in list(weights.named_children()):
                delattr(weights, name)
        self.pool = KVPool(kv, calls * window_frames * kv.token_bytes, self._device)
        self._decoder = PagedDecoder(self.temporal, self.pool)
        self._encode = CUDAGraphRunner(Encoder(self._mimi, calls))
        self._decode = CUDAGraphRunner(Decoder(self._mimi, calls))
        self._silence = to_device(sizes.silence, self._device)

    @torch.inference_mode()
    def capture(self) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(self._calls, *shape, dtype=dtype, device=self._device)

        hidden = zeros(self._sizes.temporal.width, dtype=self.pool.dtype)
        self._decoder.capture(hidden.clone(), zeros(), self.window_frames)
        self._sample.capture(hidden, zeros(), zeros(), zeros(2, dtype=torch.float32))
        self._decode.capture(zeros(1, CODEBOOKS), zeros(), zeros())
        self._encode.capture(zeros(FRAME_SAMPLES, dtype=torch.float32), zeros(), zeros())

    def new_sequence(self, task: Converse, tenant: str, voice: str | Features[int]) -> PersonaPlexSequence:
        voice_frames = voice.layout if isinstance(voice, Features) else self._voices[voice].frames
        role = encode_role(task.role, self._tokenizer, voice_frames, self.window_frames)
        return PersonaPlexSequence(task, tenant, voice, voice_frames, role, self._sizes)

    def encode_voice(self, frames: np.ndarray) -> Generator[None, None, Tensor]:
        encoder, codes = Encoder(self._mimi, 1, _VOICE_FRAMES_AT_ONCE), []
        for start in range(0, len(frames), _VOICE_FRAMES_AT_ONCE):
            samples = to_device(frames[start : start + _VOICE_FRAMES_AT_ONCE].reshape(1, -1), self._device, np.float32)
            codes.append(encoder(samples, *to_device([[1], [start]], self._device))[0].cpu())
            yield
        return torch.cat(codes)

    def voice_prompt(self, job: PersonaPlexSequence) -> VoicePrompt:
        if isinstance(job.voice, str):
            return self._voices[job.voice]
        assert job.voice.value is not None
        return VoicePrompt.from_codes(job.voice.value.numpy(), self._sizes)

    def prefill(self, counts: Mapping[PersonaPlexSequence, int]) -> None:
        """Computes the next part of each prompt.

        Every id of a prompt is given, so it needs no depformer, and many columns can be read at once.
        """
        inputs: list[Tensor] = []
        for job, count in counts.items():
            voice, start, end = self.voice_prompt(job), job.length, job.length + count
            if voice.embeddings is not None:
                inputs.append(voice.embeddings[start:end])
            wanted = slice(max(0, start - voice.embedded), max(0, end - voice.embedded))
            inputs.append(self.temporal.embed(to_device(voice.with_role(job.role, self._sizes)[wanted], self._device)))
        self._decoder.run(torch.cat(inputs), to_device(token_positions(counts), self._device), dict(counts.items()))
        # Otherwise the work would seem to take no time, and would delay the next tick instead.
        wait_for(self._device)

    def tick(self, jobs: Sequence[PersonaPlexSequence], slot_ids: list[int]) -> tuple[list[int | None], np.ndarray]:
        """Advances every call by one frame.

        Returns each one's text id, if it has words, and the samples that it says.
        """
        device = self._device
        numbers = [(job.frames, job.seed, job.length + job.dropped_frames) for job in jobs]
        slots, frames, seeds, positions = to_device(np.column_stack([slot_ids, numbers]), device).unbind(1)
        columns = to_device([job.column for job in jobs], device)
        temperatures = to_device([job.temperatures for job in jobs], device, np.float32)

        hidden = self._decoder.run(self.temporal.embed(columns), positions, dict.fromkeys(jobs, 1))
        drawn = self._sample(hidden, seeds, frames, temperatures)
        # The delayed codes complete the frame before, which at first is the prompt's last.
        drawn[:, 2:] = torch.where(frames[:, None] == 0, self._silence[1:], drawn[:, 2:])
        said = self._decode(torch.cat([columns[:, 1:2], drawn[:, 2:]], 1)[:, None], slots, frames)
        # Only the next tick reads what is heard now, so the host gathers it while the device is busy.
        heard = self._encode(to_device([job.next_samples() for job in jobs], device, np.float32), slots, frames)[:, 0]

        spoken_ids, heard_ids, samples = to_host([drawn, heard, said])
        texts = [int(job.column[0]) if job.column[0] > PAD else None for job in jobs]
        for job, spoken, codes in zip(jobs, spoken_ids, heard_ids, strict=True):
            job.advance(spoken, codes)
        return texts, samples

    def move_keys(self, sources: list[int], targets: list[int], shifts: list[int]) -> None:
        """Copies keys and values to other slots of the pool, turning the keys on by `shifts` positions."""
        source, target, shift = to_device([sources, targets, shifts], self._device)
        rotations = self.temporal.rotations(shift)
        for layer in self.pool.layers:
            # All are read before any is written, since a new page may be one that was just freed.
            moved = layer[source]
            rotate(moved[:, : layer.shape[1] // 2], rotations)
            layer.index_copy_(0, target, moved)
