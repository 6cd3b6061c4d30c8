"""Everything around the language model: the stages of a frame, and what each stream keeps between them.

A stream's state is a row, its seat, in tensors that never move, so each stage can replay as a graph. Seat 0 takes the
writes of padding rows.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gateway.engine.devices import upload
from gateway.engine.graphs import CUDAGraphRunner
from gateway.engine.linear import Precision
from gateway.engine.noise import uniform
from gateway.models.vibevoice.codec import Codec
from gateway.models.vibevoice.prompt import Control, Part
from gateway.models.vibevoice.solver import ROUND_STEPS, Solver

_LATENT_STAGE = 0


@dataclass
class Stream:
    """What decides a job's next frame, besides the contents of its seat."""

    seed: int
    guidance: float
    steps: int
    seat: int = 0
    frames: int = 0


def starting_noise(seeds: Tensor, frames: Tensor, size: int) -> Tensor:
    """Standard normal, (rows, size)."""
    return torch.erfinv(2 * uniform(seeds, _LATENT_STAGE, frames, size) - 1) * math.sqrt(2)


class Network:
    def __init__(self, stock: Any, control_ids: list[int], seats: int, precision: Precision) -> None:
        model, audio = stock.model, stock.config.audio_config
        self._embeddings = model.language_model.embed_tokens.weight
        self.device, width = self._embeddings.device, self._embeddings.shape[1]
        self.frame_samples: int = audio.hop_length
        self._latent_size: int = audio.hidden_size
        self._control_ids = control_ids
        self._control_head = stock.lm_head.weight[control_ids]
        self._scaling, self._bias = model.latent_scaling_factor, model.latent_bias_factor
        self._acoustic_connector, self._semantic_connector = model.multi_modal_projector, model.semantic_connector
        self._solver = Solver(model.diffusion_head, precision)
        self._voice_encoder = Codec(model.audio_tower.encoder, precision)
        self._decoder = Codec(model.audio_tower.decoder, precision)
        self._semantic_encoder = Codec(model.semantic_tokenizer_encoder, precision)

        self._inputs = self._embeddings.new_zeros(seats + 1, width)
        self._conditions = self._embeddings.new_zeros(seats + 1, 2, width)
        self._decoder_states = self._embeddings.new_zeros(seats + 1, self._decoder.state_size)
        self._semantic_states = self._embeddings.new_zeros(seats + 1, self._semantic_encoder.state_size)
        stages = self._judge, self._draw, self._solve, self._render
        self._stages: dict[Callable[..., Tensor], Callable[..., Tensor]] = {stage: stage for stage in stages}

    def capture(self) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(len(self._inputs) - 1, *shape, dtype=dtype, device=self.device)

        state = 2, self._latent_size
        buffers: dict[Callable[..., Tensor], list[Tensor]] = {
            self._judge: [zeros(), zeros(*self._conditions.shape[1:], dtype=self._conditions.dtype)],
            self._draw: [zeros(2)],
            self._solve: [zeros(3), zeros(dtype=torch.float32), zeros(*state, dtype=torch.float32)],
            self._render: [zeros(), zeros(self._latent_size, dtype=torch.float32)],
        }
        self._stages = {stage: CUDAGraphRunner(stage, inputs) for stage, inputs in buffers.items()}

    def embed(self, part: Part) -> Tensor:
        if isinstance(part, list):
            return self._embeddings.index_select(0, upload(part, self.device))
        assert part.value is not None
        return part.value

    def encode_voice(self, samples: np.ndarray, stretch_frames: int) -> Generator[None, None, Tensor]:
        """Takes whole frames. The reference adds noise of a random scale; without it, a voice is always the same."""
        state = self._embeddings.new_zeros(1, self._voice_encoder.state_size)
        latents: list[Tensor] = []
        signal = upload(samples, self.device, np.float32).to(state.dtype)
        for stretch in signal[None, :, None].split(stretch_frames * self.frame_samples, 1):
            if latents:
                yield
            means, state = self._voice_encoder(stretch, state)
            latents.append(means[0])
        return self._acoustic_connector((torch.cat(latents) + self._bias) * self._scaling)

    def inputs(self, seats: Sequence[int]) -> Tensor:
        """The embedding of each seat's latest frame or control token."""
        return self._inputs.index_select(0, upload(seats, self.device))

    def set_input(self, seat: int, token: Control) -> None:
        self._inputs[seat] = self._embeddings[self._control_ids[token]]

    def reset_codecs(self, seat: int) -> None:
        self._decoder_states[seat].zero_()
        self._semantic_states[seat].zero_()

    def judge(self, seats: Sequence[int], conditions: Tensor) -> Tensor:
        """Keeps both branches' hidden states, (rows, 2, width), for the next frame. Returns the logits of `Control`."""
        return self._stages[self._judge](upload(seats, self.device), conditions)

    def make_frames(self, streams: Sequence[Stream]) -> Tensor:
        """One frame of samples for each stream. Those with more steps come first, so that the rest can drop out."""
        numbers = [(each.seed, each.frames) for each in streams]
        state = self._stages[self._draw](upload(numbers, self.device))
        guidance = upload([each.guidance for each in streams], self.device, np.float32)
        for done in range(math.ceil(streams[0].steps / ROUND_STEPS)):
            rows = [(each.seat, each.steps, done) for each in streams if each.steps > done * ROUND_STEPS]
            busy = slice(len(rows))
            state[busy] = self._stages[self._solve](upload(rows, self.device), guidance[busy], state[busy])
        return self._stages[self._render](upload([each.seat for each in streams], self.device), state[:, 0])

    def _judge(self, seats: Tensor, conditions: Tensor) -> Tensor:
        self._conditions.index_copy_(0, seats, conditions)
        return (conditions[:, 0] @ self._control_head.T).float()

    def _draw(self, seeds_and_frames: Tensor) -> Tensor:
        seeds, frames = seeds_and_frames.unbind(1)
        noise = starting_noise(seeds, frames, self._latent_size)
        return torch.stack([noise, torch.zeros_like(noise)], 1)

    def _solve(self, seats_steps_and_rounds: Tensor, guidance: Tensor, state: Tensor) -> Tensor:
        seats, steps, rounds = seats_steps_and_rounds.unbind(1)
        return self._solver.run_round(state, self._conditions[seats], guidance, steps, rounds)

    def _render(self, seats: Tensor, latents: Tensor) -> Tensor:
        """Also makes the next input, since the model listens to what it has just said."""
        latents = latents.to(self._inputs.dtype)
        audio, state = self._decoder((latents / self._scaling - self._bias)[:, None], self._decoder_states[seats])
        self._decoder_states.index_copy_(0, seats, state)
        meaning, state = self._semantic_encoder(audio, self._semantic_states[seats])
        self._semantic_states.index_copy_(0, seats, state)
        self._inputs.index_copy_(0, seats, self._acoustic_connector(latents) + self._semantic_connector(meaning[:, 0]))
        return audio[..., 0].float()
