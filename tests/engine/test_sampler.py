import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from gateway.broker.messages import Sampling
from gateway.engine.noise import uniform
from gateway.engine.sampler import Sampler, SamplingState, multinomial, truncate, truncate_shortlist

CPU = torch.device("cpu")


def random_logits(rows, size=600):
    return 2 * torch.randn(rows, size, generator=torch.Generator().manual_seed(0))


def pick(logits, state, mask=None):
    return Sampler(len(logits), CPU).sample(torch.tensor([logits]), [state], [mask])[0]


def test_noise_is_uniform_and_differs_by_seed_stage_and_position():
    def noise(seed, stage, position):
        return uniform(torch.tensor([seed]), stage, torch.tensor([position]), 20_000)[0]

    streams = torch.stack([noise(0, 0, 0), noise(1, 0, 0), noise(0, 1, 0), noise(0, 0, 1)])
    assert streams.min() > 0 and streams.max() < 1
    assert (streams.histc(10, 0, 1) / streams.numel() - 0.1).abs().max() < 0.005
    assert (streams.corrcoef() - torch.eye(4)).abs().max() < 0.03


def test_draws_follow_the_weights():
    weights, rows = torch.zeros(600), 8000
    weights[[0, 255, 256, 599]] = torch.tensor([0.1, 0.2, 0.3, 0.4])
    drawn = multinomial(weights.expand(rows, -1), torch.zeros(rows).long(), 0, torch.arange(rows)).bincount() / rows
    assert (drawn - weights).abs().max() < 0.02 and not drawn[weights == 0].any()


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.9), (5, 1.0), (40, 0.5), (0, 0.0), (600, 1.0)])
def test_truncation_keeps_the_tokens_that_transformers_keeps(top_k, top_p):
    logits = random_logits(20)
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 600)(None, logits))
    kept = truncate(logits.softmax(1), torch.full((20,), top_k), torch.full((20,), top_p))
    assert torch.equal(kept > 0, expected.isfinite())
    short, is_unsettled = truncate_shortlist(logits.softmax(1), torch.full((20,), top_k), torch.full((20,), top_p))
    assert is_unsettled.all() if top_k == 600 else torch.equal(short, kept) and not is_unsettled.any()


@pytest.mark.parametrize(("padded", "is_flat"), [(False, False), (True, False), (True, True)])
def test_a_row_is_sampled_the_same_alone_as_in_any_batch(padded, is_flat):
    """A padded batch ranks a shortlist, as on a GPU, which is too short for a flat row."""
    settings = [{}, {"temperature": 0}, {"top_p": 0.5}, {"top_k": 3}, {"temperature": 2, "top_logprobs": 2}] * 4
    settings += [{"temperature": 9, "top_p": 0.9}] * is_flat
    states = [
        SamplingState(Sampling(seed=(-3) ** (3 * row), **each), position=row) for row, each in enumerate(settings)
    ]
    logits, sampler = random_logits(len(states)), Sampler(600, CPU)
    if padded:
        sampler._ranking = "shortlist"
        sampler.capture(32)
    together = sampler.sample(logits, states, [None] * len(states))
    assert together == [pick(row.tolist(), state) for row, state in zip(logits, states, strict=True)]


def test_penalties_count_the_replys_own_tokens():
    def after_two_zeros(**penalties):
        state = SamplingState(Sampling(temperature=0, **penalties))
        state.record(0)
        state.record(0)
        return pick([1.0, 0.0], state).token

    assert [after_two_zeros(presence_penalty=value) for value in (0.9, 1.1)] == [0, 1]
    assert [after_two_zeros(frequency_penalty=value) for value in (0.45, 0.55)] == [0, 1]


@pytest.mark.parametrize("temperature", [0, 1e-9, 1])
def test_a_mask_outranks_a_bias_and_neither_changes_the_logprobs(temperature):
    logits = [3.0, 2.0, 1.0, 0.0]
    state = SamplingState(Sampling(temperature=temperature, logit_bias={2: 50, 3: 100}, top_logprobs=1))
    choice, expected = pick(logits, state, np.array([True, True, True, False])), torch.tensor(logits).log_softmax(0)
    assert (choice.token, choice.logprob, choice.top) == (2, expected[2].item(), [(0, expected[0].item())])
