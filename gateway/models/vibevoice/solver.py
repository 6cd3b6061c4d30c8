"""The diffusion head, and the solver that drives it from noise to a frame's latent: second-order DPM-Solver++.

Rows of one batch may take different numbers of steps. So the unit of work is a round of a few steps, whose
coefficients each row looks up for itself.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from gateway.engine.fusion import fused
from gateway.engine.layers import rms_norm, swiglu
from gateway.engine.linear import Precision, compact, fuse

MAX_STEPS = 50
ROUND_STEPS = 5

_TRAINING_STEPS = 1000
# A step that changes nothing, to fill a row's last round.
_IDLE = (0, 0, 0, 1, 0, 0)


@cache
def _signal_shares() -> np.ndarray:
    """The cosine schedule: how much of the variance at each training step is signal."""
    curve = np.cos((np.arange(_TRAINING_STEPS + 1) / _TRAINING_STEPS + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.cumprod(np.maximum(curve[1:] / curve[:-1], 0.001))


def schedule(steps: int) -> np.ndarray:
    """For each step: its time, its scales of signal and of noise, then three weights that make the next latent.

    They weigh the latent, this step's estimate of the clean latent, and the estimate of the step before.
    """
    times = np.linspace(0, _TRAINING_STEPS - 1, steps + 1).round()[:0:-1].astype(int)
    signal, noise = np.sqrt(_signal_shares()[times]), np.sqrt(1 - _signal_shares()[times])
    strides = np.diff(np.log(signal / noise))
    pull = -signal[1:] * np.expm1(-strides)
    momentum = np.zeros_like(pull)
    momentum[1:] = pull[1:] * strides[1:] / (2 * strides[:-1])
    # The last step returns its estimate.
    weights = np.append(noise[1:] / noise[:-1], 0), np.append(pull + momentum, 1), np.append(-momentum, 0)
    return np.stack([times, signal, noise, *weights], 1)


class Solver:
    """The diffusion head and its sampler, which denoise a frame's latent."""

    def __init__(self, stock: Any, precision: Precision) -> None:
        like, final = stock.cond_proj.weight, stock.final_layer
        plans = np.tile(np.array(_IDLE, np.float32), (MAX_STEPS + 1, MAX_STEPS, 1))
        for steps in range(1, MAX_STEPS + 1):
            plans[steps, :steps] = schedule(steps)
        self._plans = torch.from_numpy(plans).unflatten(1, (-1, ROUND_STEPS)).to(like.device)
        # The reference rounds the times to the model's precision too.
        times = torch.arange(_TRAINING_STEPS, device=like.device).to(like.dtype)
        self._time_embeddings = stock.timestep_proj(stock.timestep_embedding(times).to(like.dtype))
        self._condition = compact(stock.cond_proj, precision).forward
        self._modulation = compact(_all_modulations(stock), precision).forward
        self._entry = compact(stock.noisy_images_proj, precision).forward
        self._mlps = [_mlp(layer.ffn, precision) for layer in stock.layers]
        # The last norm has no gain.
        self._gains = [*(layer.norm.weight for layer in stock.layers), torch.ones_like(stock.layers[0].norm.weight)]
        self._epsilon = final.rms_norm_eps
        self._exit = compact(final.linear_2, precision).forward

    def run_round(self, state: Tensor, conditions: Tensor, guidance: Tensor, steps: Tensor, rounds: Tensor) -> Tensor:
        """Advances `state`, (rows, 2, latent size) in float32: the latents, and the estimates of the step before.

        `conditions` is (rows, 2, width): the prompted branch, then the unprompted. Each row has done `rounds` so far.
        """
        plan = self._plans[steps, rounds].transpose(0, 1)
        # No modulation depends on the latent, so one product makes those of every step and layer.
        timed = self._condition(conditions) + self._time_embeddings[plan[..., 0].long()][:, :, None]
        modulations = self._modulation(silu(timed).contiguous())
        latent, earlier = state.unbind(1)
        for modulation, coefficients in zip(modulations, plan[..., 1:, None], strict=True):
            latent, earlier = _solver_step(
                latent, earlier, self._velocities(latent, modulation), guidance, coefficients
            )
        return torch.stack([latent, earlier], 1)

    def _velocities(self, latent: Tensor, modulation: Tensor) -> Tensor:
        """The diffusion head: its predicted velocity for the latent on each branch."""
        hidden = self._entry(latent.to(modulation.dtype))[:, None]
        parts = modulation.split(hidden.shape[-1], -1)
        shifts, scales, gates = parts[0::3], parts[1::3], parts[2::3]
        normed = _modulate(hidden, self._gains[0], self._epsilon, shifts[0], scales[0])
        for after, (mlp, gate) in enumerate(zip(self._mlps, gates, strict=True), 1):
            hidden, normed = _add_and_modulate(
                hidden, gate, mlp(normed), self._gains[after], self._epsilon, shifts[after], scales[after]
            )
        return self._exit(normed)


@fused
def _solver_step(
    latent: Tensor, earlier: Tensor, velocities: Tensor, guidance: Tensor, coefficients: Tensor
) -> tuple[Tensor, Tensor]:
    """The next latent, and this step's estimate."""
    signal, noise, latent_weight, estimate_weight, earlier_weight = coefficients.unbind(1)
    prompted, unprompted = velocities.float().unbind(1)
    estimate = signal * latent - noise * unprompted.lerp(prompted, guidance[:, None])
    return latent_weight * latent + estimate_weight * estimate + earlier_weight * earlier, estimate


@fused
def _modulate(hidden: Tensor, gain: Tensor, epsilon: float, shift: Tensor, scale: Tensor) -> Tensor:
    """Adaptive layer norm: normalises, then scales and shifts by the condition."""
    return shift.addcmul(rms_norm(hidden, gain, epsilon), scale)


@fused
def _add_and_modulate(hidden: Tensor, gate: Tensor, branch: Tensor, *modulation: Any) -> tuple[Tensor, Tensor]:
    hidden = hidden.addcmul(gate, branch)
    return hidden, _modulate(hidden, *modulation)


def _all_modulations(stock: Any) -> nn.Linear:
    """Shift, scale and gate of each layer, then the last shift and scale. A bias adds the 1 to every scale."""
    linear = fuse(*(layer.linear for layer in stock.layers), stock.final_layer.linear_1)
    bias = linear.weight.new_zeros(len(linear.weight))
    bias.view(-1, linear.weight.shape[1])[1::3] = 1
    linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear


def _mlp(stock: Any, precision: Precision) -> Callable[[Tensor], Tensor]:
    gate_up = compact(fuse(stock.gate_proj, stock.up_proj), precision).forward
    down = compact(stock.down_proj, precision).forward
    return lambda hidden: down(swiglu(gate_up(hidden)))
