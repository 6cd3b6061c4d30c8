"""Qwen2 on two branches, then the stages of a frame: noise, the solver, the decoder and the semantic encoder."""

import math
from collections.abc import Generator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gateway.engine.backbones import DenseBackbone
from gateway.engine.batch import embed_tokens, last_rows, splice_features, token_positions
from gateway.engine.decoder import PagedDecoder
from gateway.engine.devices import to_device
from gateway.engine.graphs import CUDAGraphRunner
from gateway.engine.linear import Precision
from gateway.engine.noise import uniform
from gateway.engine.pages import PAGE_TOKENS, KVPool, KVShape
from gateway.models.vibevoice.codec import Codec
from gateway.models.vibevoice.solver import ROUND_STEPS, Solver
from gateway.models.vibevoice.stream import Control, VibeVoiceStream
from gateway.runners.frame_speech.base import FrameNetwork

# What both branches reserve for a whole piece of English.
TOKENS_PER_STREAM = 2048
# Room for a piece that is all Chinese or digits, with four voices of a minute each.
_CONTEXT_TOKENS = 8192
# How much of a voice sample one step encodes.
_GPU_VOICE_FRAMES, _CPU_VOICE_FRAMES = 75, 8


def pool_tokens(streams: int) -> int:
    """The KV pool's size in tokens: a share for each stream, and at least both branches of a full context."""
    return max(streams * TOKENS_PER_STREAM, 2 * (_CONTEXT_TOKENS + PAGE_TOKENS))


def starting_noise(seeds: Tensor, frames: Tensor, size: int) -> Tensor:
    """The seeded, standard normal noise, (rows, size), from which each frame's diffusion starts."""
    return torch.erfinv(2 * uniform(seeds, 0, frames, size) - 1) * math.sqrt(2)


class VibeVoiceNetwork(FrameNetwork[VibeVoiceStream]):
    """VibeVoice's language model, diffusion head and codecs, which make a frame for each stream in a step."""

    def __init__(self, stock: Any, control_ids: list[int], streams: int, precision: Precision) -> None:
        model, text, audio = stock.model, stock.config.text_config, stock.config.audio_config
        self._table = model.language_model.embed_tokens.weight
        self._device, shape = self._table.device, KVShape.of(text, self._table.dtype)
        self.max_streams, self.context_tokens = streams, min(_CONTEXT_TOKENS, text.max_position_embeddings)
        self.pool = KVPool(shape, pool_tokens(streams) * shape.token_bytes, self._device)
        self.frame_samples: int = audio.hop_length
        self._latent_size: int = audio.hidden_size
        self._layers = PagedDecoder(DenseBackbone(model.language_model, precision), self.pool)
        self._control_head = stock.lm_head.weight[control_ids]
        self._scaling, self._bias = model.latent_scaling_factor, model.latent_bias_factor
        self._acoustic_connector, self._semantic_connector = model.multi_modal_projector, model.semantic_connector
        # Rounding the signal itself to eight bits would be heard.
        precision = "auto" if precision in ("int8", "int4") else precision
        self._solver = Solver(model.diffusion_head, precision)
        self._voice_encoder = Codec(model.audio_tower.encoder, precision)
        self._decoder = Codec(model.audio_tower.decoder, precision)
        self._semantic_encoder = Codec(model.semantic_tokenizer_encoder, precision)

        self._frame_inputs = self._table.new_zeros(streams + 1, text.hidden_size)
        self._conditions = self._table.new_zeros(streams + 1, 2, text.hidden_size)
        self._decoder_states = self._table.new_zeros(streams + 1, self._decoder.state_size)
        self._semantic_states = self._table.new_zeros(streams + 1, self._semantic_encoder.state_size)
        self._control_logits, self._start = (
            CUDAGraphRunner(self._control_logits_rows),
            CUDAGraphRunner(self._start_rows),
        )
        self._solve, self._render = CUDAGraphRunner(self._solve_rows), CUDAGraphRunner(self._render_rows)

    def capture(self) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(self.max_streams, *shape, dtype=dtype, device=self._device)

        both_branches = torch.zeros_like(self._conditions[1:]).flatten(0, 1)
        self._layers.capture(both_branches, zeros(2).flatten(), self.context_tokens)
        self._control_logits.capture(zeros(), torch.zeros_like(self._conditions[1:]))
        self._start.capture(zeros(2))
        self._solve.capture(zeros(3), zeros(dtype=torch.float32), zeros(2, self._latent_size, dtype=torch.float32))
        self._render.capture(zeros(2), zeros(self._latent_size, dtype=torch.float32))

    def encode_voice(self, samples: np.ndarray) -> Generator[None, None, Tensor]:
        """Encodes a voice's recording into prompt embeddings.

        Takes whole frames. The reference adds noise of a random scale; without it, a voice is always the same.
        """
        state = self._table.new_zeros(1, self._voice_encoder.state_size)
        latents: list[Tensor] = []
        signal = to_device(samples, self._device, np.float32).to(state.dtype)
        chunk_frames = _CPU_VOICE_FRAMES if self._device.type == "cpu" else _GPU_VOICE_FRAMES
        for chunk in signal[None, :, None].split(chunk_frames * self.frame_samples, 1):
            if latents:
                yield
            means, state = self._voice_encoder(chunk, state)
            latents.append(means[0])
        return self._acoustic_connector((torch.cat(latents) + self._bias) * self._scaling)

    def forward(self, counts: Mapping[VibeVoiceStream, int]) -> Tensor:
        """Runs the language model on both branches of classifier-free guidance.

        (rows, 2, width). The unprompted branch takes the same last input, and keeps it only if a frame follows.
        """
        inputs = splice_features(embed_tokens(self._table, counts), counts)
        ends = zip(counts, accumulate(counts.values()), strict=True)
        if framed := [(end - 1, stream.slot) for stream, end in ends if stream.choice is Control.FRAME]:
            rows, slots = to_device(framed, self._device).unbind(1)
            inputs.index_copy_(0, rows, self._frame_inputs[slots])
        unprompted = {stream.unprompted: 1 for stream, count in counts.items() if count == stream.pending}
        positions = to_device(token_positions(counts) + [table.length for table in unprompted], self._device)
        hidden = self._layers.run(torch.cat([inputs, last_rows(inputs, counts)]), positions, {**counts, **unprompted})
        return torch.stack([last_rows(hidden[: len(inputs)], counts), hidden[len(inputs) :]], 1)

    def sample(self, states: Tensor, streams: list[VibeVoiceStream]) -> list[Tensor]:
        """The logits of each stream's next `Control` token."""
        return [self._control_logits(to_device([stream.slot for stream in streams], self._device), states)]

    def decode(self, streams: list[VibeVoiceStream]) -> dict[VibeVoiceStream, Tensor]:
        # Those with more steps come first, so that the rest can drop out of the later rounds.
        due = sorted((each for each in streams if each.choice is Control.FRAME), key=lambda each: -each.solver_steps)
        if not due:
            return {}
        state = self._start(to_device([(each.seed, each.frames) for each in due], self._device))
        guidance = to_device([each.guidance_scale for each in due], self._device, np.float32)
        for done in range(math.ceil(due[0].solver_steps / ROUND_STEPS)):
            rows = [(each.slot, each.solver_steps, done) for each in due if each.solver_steps > done * ROUND_STEPS]
            busy = slice(len(rows))
            state[busy] = self._solve(to_device(rows, self._device), guidance[busy], state[busy])
        slots_and_frames = to_device([(each.slot, each.frames - each.segment_start) for each in due], self._device)
        return dict(zip(due, self._render(slots_and_frames, state[:, 0]), strict=True))

    def _control_logits_rows(self, slots: Tensor, conditions: Tensor) -> Tensor:
        """Keeps each slot's hidden states for the diffusion head, and returns the logits of `Control`."""
        self._conditions.index_copy_(0, slots, conditions)
        return (conditions[:, 0] @ self._control_head.T).float()

    def _start_rows(self, seeds_and_frames: Tensor) -> Tensor:
        """The solver's first state for each row: noise, and no earlier estimate."""
        seeds, frames = seeds_and_frames.unbind(1)
        noise = starting_noise(seeds, frames, self._latent_size)
        return torch.stack([noise, torch.zeros_like(noise)], 1)

    def _solve_rows(self, slots_steps_and_rounds: Tensor, guidance: Tensor, state: Tensor) -> Tensor:
        """Runs one round of the diffusion solver for each row."""
        slots, steps, rounds = slots_steps_and_rounds.unbind(1)
        return self._solver.run_round(state, self._conditions[slots], guidance, steps, rounds)

    def _render_rows(self, slots_and_segment_frames: Tensor, latents: Tensor) -> Tensor:
        """Decodes each row's latent to samples.

        Also makes the next input, since the model listens to what it has just said.
        """
        slots, segment_frames = slots_and_segment_frames.unbind(1)
        latents = latents.to(self._table.dtype)
        unscaled = (latents / self._scaling - self._bias)[:, None]
        audio = self._decoder.advance(unscaled, self._decoder_states, slots, segment_frames)
        meaning = self._semantic_encoder.advance(audio, self._semantic_states, slots, segment_frames)
        inputs = self._acoustic_connector(latents) + self._semantic_connector(meaning[:, 0])
        self._frame_inputs.index_copy_(0, slots, inputs)
        return audio[..., 0].float()
