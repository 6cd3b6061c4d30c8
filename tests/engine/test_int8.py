"""The int8 and int4 kernels, each beside plain torch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gateway.engine.attention import AttentionGroup
from gateway.engine.int8.attention import attend, store
from gateway.engine.int8.int4_product import Int4Linear
from gateway.engine.int8.product import Int8Linear
from gateway.engine.int8.rows import gated
from gateway.engine.pages import PAGE_TOKENS, pages_for

quick = settings(derandomize=True, max_examples=30, deadline=None)


@quick
@given(st.integers(1, 140), st.integers(1, 70), st.integers(1, 70), st.booleans())
@torch.no_grad()
def test_a_product_of_any_shape_loses_only_the_rounding_of_its_weights(rows, inputs, outputs, bias):
    torch.manual_seed(rows)
    linear = nn.Linear(inputs, outputs, bias)
    values = torch.randn(rows, inputs) * 10 ** torch.linspace(-3, 3, rows)[:, None]
    layer = Int8Linear(linear)
    step = linear.weight.abs().amax(1, keepdim=True) / 127
    linear.weight.copy_((linear.weight / step).round() * step)
    result = layer(values[None])[0]
    assert ((result - linear(values)).abs() <= 1e-4 * values.abs().amax(1, keepdim=True) + 1e-6).all()
    assert torch.equal(result[-1:], layer(values[-1:]))


@torch.no_grad()
def test_the_largest_sums_do_not_overflow_and_a_row_of_zeros_gives_zeros():
    linear = nn.Linear(20_000, 3, bias=False)
    linear.weight.fill_(-1)
    result = Int8Linear(linear)(torch.tensor([[1.0], [0.0]]).expand(2, 20_000))
    assert result.T.tolist() == [[pytest.approx(-20_000, rel=1e-3), 0]] * 3


@quick
@given(
    st.lists(st.integers(0, 300), min_size=1, max_size=3),
    st.integers(1, 60),
    st.sampled_from([1, 3, 7]),
    st.sampled_from([16, 64, 80, 128]),
)
def test_attention_in_place_equals_attention_over_gathered_pages(past, count, sharing, size):
    random, rows = np.random.default_rng(count), len(past)
    layer = torch.from_numpy(random.standard_normal((72 * PAGE_TOKENS, 4, size))).bfloat16().float().numpy()
    stored = np.zeros(layer.shape, np.uint16)
    store(layer, stored, np.arange(len(layer)))
    table = random.permutation(72)[: rows * pages_for(max(past) + count)].reshape(rows, -1)
    queries = 4 * random.standard_normal((rows * count, 2 * sharing, size), np.float32)
    tokens, out = random.permutation(rows * count).reshape(rows, count), np.empty_like(queries)
    attend(queries, 0.25, stored, tokens, table, np.array(past), out)
    group = AttentionGroup(slice(None), torch.from_numpy(table), torch.tensor(past), count, torch.float32)
    expected = group.attend(torch.from_numpy(queries[tokens.ravel()]), torch.from_numpy(layer), 0.25)
    np.testing.assert_allclose(out[tokens.ravel()], expected.numpy(), atol=1e-4)
    alone = np.empty_like(out)
    attend(queries, 0.25, stored, tokens[:1, :1].copy(), table[:1], np.array(past[:1]), alone)
    assert np.array_equal(alone[tokens[0, 0]], out[tokens[0, 0]])


def test_the_gate_equals_silu_out_to_the_extremes():
    gate = torch.cat([torch.linspace(-100, 100, 4001), torch.tensor([-1e6, 1e30])])[None]
    result = gated(torch.cat([gate, torch.full_like(gate, 2)], 1).numpy())
    np.testing.assert_allclose(result, 2 * nn.functional.silu(gate).numpy(), rtol=1e-5, atol=1e-10)


@quick
@given(st.integers(1, 70), st.integers(1, 100), st.integers(1, 30), st.booleans())
@torch.no_grad()
def test_an_int4_product_of_any_shape_is_close_and_a_row_is_the_same_alone(rows, inputs, outputs, bias):
    torch.manual_seed(rows)
    linear = nn.Linear(inputs, outputs, bias)
    values = torch.randn(rows, inputs) * 10 ** torch.linspace(-2, 3, rows)[:, None]
    layer = Int4Linear(linear, torch.rand(inputs) + 1)
    result = layer(values)
    scale = values.norm(dim=1, keepdim=True) * linear.weight.abs().max()
    assert ((result - linear(values)).abs() <= 0.2 * scale).all()
    assert torch.equal(result[-1:], layer(values[-1:]))


@torch.no_grad()
def test_int4_spends_its_precision_on_the_inputs_that_are_large():
    torch.manual_seed(0)
    linear, sizes = nn.Linear(512, 64, bias=False), torch.ones(512).index_fill_(0, torch.tensor([3, 200]), 40)
    linear.weight.normal_()
    values = torch.randn(50, 512) * sizes
    blind, fitted = (
        (Int4Linear(linear, power)(values) - linear(values)).square().mean() / linear(values).square().mean()
        for power in (torch.ones(512), sizes**2)
    )
    assert fitted < 0.3 * blind < 0.003
    linear.weight.fill_(1)
    assert Int4Linear(linear, sizes * 0)(torch.ones(1, 512))[0].tolist() == pytest.approx([512] * 64, rel=1e-2)
