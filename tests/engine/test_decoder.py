import pytest
import torch
from transformers import AutoConfig, AutoModel

from gateway.engine.backbones import DenseBackbone
from gateway.engine.decoder import PagedDecoder
from gateway.engine.graphs import CUDAGraphRunner
from gateway.engine.loader import Checkpoint, empty_model
from gateway.engine.pages import BlockTable, KVPool, KVShape
from gateway.engine.sampler import choose
from gateway.errors import SetupError
from gateway.models.causal_lm import SMOLLM2_SIZES
from tests.engine.tracing import assert_capturable, trace_replays

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WIDTH = SMOLLM2_SIZES["tiny"]["hidden_size"]


def tiny(model_type, device="cpu", **settings):
    config = AutoConfig.for_model(model_type, **SMOLLM2_SIZES["tiny"], **settings)
    model = empty_model(AutoModel, config)
    Checkpoint("", "tiny").load(model, torch.device(device), torch.float32)
    return model


def decoder_of(model, captures_prompts=True):
    pool = KVPool(KVShape.of(model.config, torch.float32), 2**22, model.device)
    return PagedDecoder(DenseBackbone(model, "float32"), pool, captures_prompts), pool


def step(decoder, pool, inputs, counts):
    spans = [slice(row.length, row.length + count) for row, count in counts.items()]
    embeddings = torch.cat([inputs[row][span] for row, span in zip(counts, spans, strict=True)])
    positions = torch.cat([torch.arange(span.start, span.stop) for span in spans]).to(pool.device)
    assert all(pool.reserve(row, row.length + count) for row, count in counts.items())
    hidden = decoder.run(embeddings, positions, counts)
    for row, count in counts.items():
        row.length += count
    return dict(zip(counts, hidden.split(list(counts.values())), strict=True))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_rows_in_mixed_chunks_equal_each_row_whole(model_type, captured, device):
    torch.manual_seed(0)
    model = tiny(model_type, device)
    inputs = {BlockTable(): torch.randn(length, WIDTH, device=device) for length in (300, 45, 38)}
    expected = {row: model(inputs_embeds=values[None]).last_hidden_state[0] for row, values in inputs.items()}
    decoder, pool = decoder_of(model)
    if captured:
        decoder.capture(torch.zeros(8, WIDTH, device=device), torch.zeros(8, device=device).long(), 320)
    a, b, c = inputs
    steps = [{a: 280}, {b: 7, a: 1, c: 7}, {c: 20, b: 30}, *[{a: 1, b: 1, c: 1}] * 6, {c: 1}, {b: 1, c: 4, a: 2}]
    for counts in steps:
        for row, hidden in step(decoder, pool, inputs, counts).items():
            torch.testing.assert_close(hidden, expected[row][row.length - counts[row] : row.length], atol=2e-4, rtol=0)


@pytest.mark.parametrize(("captures_prompts", "prompt", "launched"), [(True, 6, 0), (True, 7, 7), (False, 2, 2)])
def test_decoding_rows_stay_captured_beside_a_prompt_and_a_short_one_joins_them(
    captures_prompts, prompt, launched, monkeypatch
):
    decoder, pool = decoder_of(tiny("qwen3"), captures_prompts)
    decoder.capture(torch.zeros(8, WIDTH), torch.zeros(8).long(), 64)
    traces, uncaptured, launch = trace_replays(monkeypatch), [], decoder._run_eager
    monkeypatch.setattr(decoder, "_run_eager", lambda *given: uncaptured.append(len(given[0])) or launch(*given))
    a, b, c = inputs = {BlockTable(): torch.randn(8, WIDTH) for _ in range(3)}
    step(decoder, pool, inputs, {a: 1, b: prompt, c: 1})
    assert sum(uncaptured) == launched
    assert [rows for _, rows in traces] == [2 + prompt - launched]


def test_a_captured_step_has_fixed_shapes_and_addresses(monkeypatch):
    decoder, pool = decoder_of(tiny("qwen3"))
    decoder.capture(torch.zeros(4, WIDTH), torch.zeros(4).long(), 64)
    traces = trace_replays(monkeypatch)
    inputs = {BlockTable(): torch.randn(64, WIDTH) for _ in range(4)}
    a, b, c, d = inputs
    for counts in ({a: 1, b: 1, c: 1}, {a: 40}, {d: 1, c: 1, b: 1, a: 1}):
        step(decoder, pool, inputs, counts)
    assert_capturable(traces, stages=1)


def test_a_captured_step_reads_nothing_back_to_the_host():
    """Tensors on the meta device have no values, so any attempt to read one raises."""
    model = tiny("qwen3").to("meta")
    decoder, pool = decoder_of(model)
    reals, integers = torch.zeros(3, device="meta"), torch.zeros(3, dtype=torch.int64, device="meta")
    decoder.capture(reals.new_zeros(4, WIDTH), integers.new_zeros(4), 64)
    inputs = {BlockTable(): reals.new_zeros(1, WIDTH) for _ in range(3)}
    hidden = torch.cat(list(step(decoder, pool, inputs, dict.fromkeys(inputs, 1)).values()))
    assert choose(hidden, reals, reals, integers, integers, integers, stage=0, ranking="shortlist").shape == (3,)


@pytest.mark.parametrize("device", DEVICES)
def test_a_replay_pads_with_zeros_whatever_ran_before(device):
    replay = CUDAGraphRunner(lambda values: values + values.sum())
    replay.capture(torch.zeros(6, device=device))
    for rows in (6, 3, 5, 1):
        assert replay(torch.ones(rows, device=device)).tolist() == [1 + rows] * rows


def test_a_rope_that_changes_with_the_length_is_refused():
    with pytest.raises(SetupError, match="rope type"):
        DenseBackbone(
            tiny("qwen2", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}), "float32"
        )
