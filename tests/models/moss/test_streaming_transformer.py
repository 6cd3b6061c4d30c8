import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import gelu

from gateway.engine.loader import Checkpoint, empty_weights
from gateway.models.codec.transformer import StreamingTransformer, TransformerShape, own_key

# The window and the largest chunk fill the ring exactly, so that an error of one place shows.
SHAPE = TransformerShape(width=16, layers=2, heads=2, mlp_width=24, window=12, max_chunk=5)


@pytest.fixture(scope="module")
def transformer():
    with empty_weights():
        transformer = StreamingTransformer(SHAPE)
    Checkpoint("", "tiny").load(transformer, torch.device("cpu"), torch.float32)
    transformer.allocate(2, torch.device("cpu"))
    return transformer


def textbook(transformer, hidden):
    """A whole stream at once, with no cache."""
    positions = torch.arange(len(hidden))
    angles = positions[:, None] * 10_000 ** -(torch.arange(4) / 4)
    ages = positions[:, None] - positions

    def rotated(heads):
        even, odd = heads[..., 0::2], heads[..., 1::2]
        return torch.cat([even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()], -1)

    for layer in transformer.layers:
        queries, keys, values = layer.in_proj(layer.norm1(hidden)).view(-1, 3, 2, 8).permute(1, 2, 0, 3)
        scores = (rotated(queries) @ rotated(keys).mT / 8**0.5).masked_fill((ages < 0) | (ages >= 12), -torch.inf)
        mixed = (scores.softmax(-1) @ values).transpose(0, 1).flatten(1)
        hidden = hidden + layer.out_proj(mixed) * layer.layer_scale_1.scale
        hidden = hidden + layer.linear2(gelu(layer.linear1(layer.norm2(hidden)))) * layer.layer_scale_2.scale
    return hidden


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=15, max_size=25))
def test_streams_at_their_own_pace_in_used_slots_equal_whole_streams(transformer, calls):
    generator = torch.Generator().manual_seed(0)
    streams = torch.randn(2, 125, 16, generator=generator)
    starts, outputs = [0, 0], torch.zeros_like(streams)
    for counts in calls:
        inputs = torch.randn(3, max(*counts, 1), 16, generator=generator)
        for row, count in enumerate(counts):
            inputs[row, :count] = streams[row, starts[row] : starts[row] + count]
        result = transformer(inputs, torch.tensor([2, 1, 0]), torch.tensor([*starts, 0]))
        for row, count in enumerate(counts):
            outputs[row, starts[row] : starts[row] + count] = result[row, :count]
            starts[row] += count
    for stream, output, length in zip(streams, outputs, starts, strict=True):
        torch.testing.assert_close(output[:length], textbook(transformer, stream)[:length], atol=1e-4, rtol=0)


def test_a_chunk_too_long_for_the_ring_is_refused(transformer):
    with pytest.raises(ValueError, match="chunks of 5, not 6"):
        transformer(torch.zeros(1, 6, 16), torch.tensor([1]), torch.tensor([0]))


@pytest.mark.parametrize("name", ["in_proj_weight", "out_proj.weight", "in_projs.0.weight", "out_projs.0.weight"])
def test_both_published_spellings_name_a_weight(transformer, name):
    assert own_key(f"layers.1.self_attn.{name}") in transformer.state_dict()
