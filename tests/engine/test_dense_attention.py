import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from gateway.engine.int8.dense_attention import attend, pack


@pytest.mark.parametrize(("positions", "sharpness"), [(1, 1), (17, 1), (400, 3), (1500, 0), (1500, 2)])
def test_it_stays_near_float32_and_a_row_does_not_depend_on_the_others(positions, sharpness):
    generator = torch.Generator().manual_seed(positions)
    queries, keys, values = (torch.randn(count, 3, 64, generator=generator) for count in (7, positions, positions))
    # Keys far from zero, and values that all have one sign and so would overflow a sum most easily.
    queries, keys, values = sharpness * queries, keys + 30, values.abs() + 5
    expected = scaled_dot_product_attention(*(each.transpose(0, 1) for each in (queries, keys, values))).transpose(0, 1)
    packed = pack(keys.numpy(), values.numpy())
    mixed = attend(queries.numpy(), packed)
    assert np.abs(mixed - expected.numpy()).max() < 0.1
    assert np.array_equal(attend(queries[2:3].numpy(), packed), mixed[2:3])
