"""Picks the next token for a batch of rows, each with its own settings and seed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gateway.broker.messages import Sampling
from gateway.engine.devices import to_device, to_host
from gateway.engine.fusion import fused
from gateway.engine.graphs import CUDAGraphRunner
from gateway.engine.noise import as_int64, uniform

Ranking = Literal["none", "shortlist", "all"]
"""Which tokens are ranked, for `top_k` and `top_p`."""

_BLOCK = 256
# A GPU ranks only so many of the likeliest tokens, which nearly always hold all that `top_k` and `top_p` keep.
_SHORTLIST = 256
_UNSETTLED = -1


@fused
def multinomial(weights: Tensor, seeds: Tensor, stage: int, positions: Tensor) -> Tensor:
    """Samples one index per row, in proportion to `weights`.

    A race between noisy weights, unlike a walk along their sums, is seldom changed by the rounding that differs from
    batch to batch. Racing blocks, and then the winner's members, needs far less noise than racing everything.
    """
    blocks = pad(weights, (0, -weights.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    delays = -uniform(seeds, stage, positions, _BLOCK + blocks.shape[1]).log()
    block = (blocks.sum(2) / delays[:, _BLOCK:]).argmax(1)
    members = blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
    return block * _BLOCK + (members / delays[:, :_BLOCK]).argmax(1)


def truncate(probabilities: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Zeroes all but each row's `top_k` likeliest (0 for no limit), then all but the likeliest `top_p` of those."""
    if probabilities.is_cpu:  # NumPy sorts ten times as fast.
        ranked = torch.from_numpy(np.sort(probabilities.numpy())).flip(1)
    else:
        ranked = probabilities.sort(descending=True).values
    sums = ranked.cumsum(1)
    last_of_k = ((top_k - 1) % ranked.shape[1])[:, None]
    last_of_p = torch.searchsorted(sums, top_p[:, None] * sums.gather(1, last_of_k))
    last = torch.where(top_p[:, None] < 1, last_of_p.minimum(last_of_k), last_of_k)
    return probabilities * (probabilities >= ranked.gather(1, last))


def truncate_shortlist(probabilities: Tensor, top_k: Tensor, top_p: Tensor) -> tuple[Tensor, Tensor]:
    """Does what `truncate` does with no sort. Also says which rows keep more than the shortlist, and so are wrong."""
    return _cut(probabilities, probabilities.topk(min(_SHORTLIST, probabilities.shape[1])).values, top_k, top_p)


@fused
def _cut(probabilities: Tensor, ranked: Tensor, top_k: Tensor, top_p: Tensor) -> tuple[Tensor, Tensor]:
    """Applies top-k and top-p from the `ranked` best probabilities. Also says for which rows those were too few."""
    sums, count = ranked.cumsum(1), ranked.shape[1]
    last_of_k = ((top_k - 1) % count)[:, None]
    total = torch.where(top_k[:, None] > 0, sums.gather(1, last_of_k), probabilities.sum(1, keepdim=True))
    last_of_p = (sums < top_p[:, None] * total).sum(1, keepdim=True)
    last = torch.where(top_p[:, None] < 1, last_of_p.minimum(last_of_k), last_of_k)
    is_limited = ((top_k > 0) | (top_p < 1))[:, None]
    is_unsettled = torch.where(top_k > 0, top_k > count, (top_p < 1) & (last_of_p[:, 0] == count))
    return probabilities * (probabilities >= ranked.gather(1, last) * is_limited), is_unsettled


def choose(
    scores: Tensor,
    temperatures: Tensor,
    top_p: Tensor,
    top_k: Tensor,
    seeds: Tensor,
    positions: Tensor,
    *,
    stage: int,
    ranking: Ranking,
) -> Tensor:
    """One token per row of float32 `scores`; the best where the temperature is 0. Can be captured.

    A row for which a shortlist was too short gets -1.
    """
    (weights, best), is_unsettled = _apply_temperature(scores, temperatures), None
    if ranking == "all":
        weights = truncate(weights, top_k, top_p)
    elif ranking == "shortlist":
        weights, is_unsettled = truncate_shortlist(weights, top_k, top_p)
    drawn = multinomial(weights, seeds, stage, positions)
    return torch.where(
        temperatures > 0, drawn if is_unsettled is None else drawn.masked_fill(is_unsettled, _UNSETTLED), best
    )


@fused
def _apply_temperature(scores: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
    """Weights in proportion to the probabilities, and the best token."""
    peaks, best = scores.max(1, keepdim=True)
    return ((scores - peaks) / temperatures.clamp_min(1e-6)[:, None]).exp_(), best[:, 0]


@dataclass
class SamplingState:
    """One job's settings, and the tokens it has chosen so far."""

    settings: Sampling
    counts: Counter[int] = field(default_factory=Counter)
    position: int = 0

    def record(self, token: int) -> None:
        self.counts[token] += 1
        self.position += 1

    def bias(self, allowed: np.ndarray | None, vocab_size: int) -> np.ndarray | None:
        """What to add to the logits, if anything."""
        settings = self.settings
        penalised = self.counts and (settings.presence_penalty or settings.frequency_penalty)
        if allowed is None and not penalised and not settings.logit_bias:
            return None
        bias = np.zeros(vocab_size, np.float32)
        bias[list(settings.logit_bias)] = list(settings.logit_bias.values())
        if penalised:
            counts = np.array(list(self.counts.values()))
            bias[list(self.counts)] -= settings.presence_penalty + settings.frequency_penalty * counts
        if allowed is not None:
            bias[~allowed] = -np.inf
        return bias


@dataclass
class SampledToken:
    """A token that was sampled.

    Log-probabilities, where asked for, are the model's own: before temperature, biases and masks.
    """

    token: int
    logprob: float | None = None
    top: list[tuple[int, float]] = field(default_factory=list)


class Sampler:
    """Samples a token for each row of logits, with that row's own settings."""

    def __init__(self, vocab_size: int, device: torch.device, stage: int = 0) -> None:
        self.vocab_size = vocab_size
        self._device = device
        self._ranking = _ranking_on(device)
        self._choose = {
            ranking: CUDAGraphRunner(partial(choose, stage=stage, ranking=ranking)) for ranking in get_args(Ranking)
        }

    def capture(self, max_rows: int) -> None:
        """Captures sampling as CUDA graphs, for up to `max_rows` rows."""
        scores = torch.zeros(max_rows, self.vocab_size, device=self._device)
        for graphs in (self._choose["none"], self._choose[self._ranking]):
            # Rows are independent, so it does not matter what the other graph leaves in the scores.
            settings = [*scores.new_zeros(2, max_rows), *scores.new_zeros(3, max_rows, dtype=torch.int64)]
            graphs.capture(scores, *settings)

    @torch.inference_mode()
    def sample(
        self, logits: Tensor, states: Sequence[SamplingState], masks: Sequence[np.ndarray | None]
    ) -> list[SampledToken]:
        """One token for each row.

        A mask is True for the tokens its row may take. This is where a step waits for the device.
        """
        scores = logits.to(torch.float32, copy=True)
        for row, (state, allowed) in enumerate(zip(states, masks, strict=True)):
            if (bias := state.bias(allowed, self.vocab_size)) is not None:
                scores[row].add_(to_device(bias, self._device, np.float32))
        choices = self._report(self._pick(scores, states, self._ranking), logits, states)
        if any(each.token == _UNSETTLED for each in choices):
            return self._report(self._pick(scores, states, "all"), logits, states)
        return choices

    def _report(self, tokens: Tensor, logits: Tensor, states: Sequence[SamplingState]) -> list[SampledToken]:
        """Copies the tokens to the host, with log-probabilities for the rows that ask for them."""
        wanted = {row: n for row, each in enumerate(states) if (n := each.settings.top_logprobs) is not None}
        if not wanted:
            return [SampledToken(token) for token in to_host([tokens])[0].tolist()]
        logprobs = logits.float().log_softmax(1)
        top = logprobs.topk(min(max(wanted.values()), self.vocab_size))
        results = to_host([tokens, logprobs.gather(1, tokens[:, None].clamp_min(0)), top.indices, top.values])
        ids, chosen, top_ids, top_logprobs = (each.tolist() for each in results)
        choices = [SampledToken(token) for token in ids]
        for row, n in wanted.items():
            choices[row] = SampledToken(
                ids[row], chosen[row][0], list(zip(top_ids[row], top_logprobs[row], strict=True))[:n]
            )
        return choices

    def _pick(self, scores: Tensor, states: Sequence[SamplingState], ranking: Ranking) -> Tensor:
        """Chooses each row's token on the device."""
        settings = [state.settings for state in states]
        if not any(each.temperature for each in settings):
            return scores.argmax(1)
        top_k = [min(max(each.top_k or 0, 0), self.vocab_size) for each in settings]
        reals = [[each.temperature for each in settings], [each.top_p for each in settings]]
        integers = [top_k, [as_int64(each.seed) for each in settings], [state.position for state in states]]
        pick = self._choose[ranking if any(top_k) or any(each.top_p < 1 for each in settings) else "none"]
        return pick(scores, *to_device(reals, self._device, np.float32), *to_device(integers, self._device))


def _ranking_on(device: torch.device) -> Ranking:
    """How top-k and top-p find the likeliest tokens on this device.

    On a CPU, NumPy sorts a whole vocabulary as quickly as torch finds a shortlist.
    """
    return "all" if device.type == "cpu" else "shortlist"
