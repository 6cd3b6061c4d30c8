import json
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from gateway.broker.messages import Audio, Token
from gateway.config.catalogue import CATALOGUE
from gateway.engine import awq, loader
from gateway.engine.quantization import INT4, INT8, QuantizedWeight, Scheme, quantize
from gateway.errors import SetupError
from gateway.models import causal_lm, moss, personaplex, whisper
from gateway.models.moss.config import random_language_config
from gateway.models.personaplex.config import Stack
from gateway.models.qwen3_omni import config as omni_config
from gateway.runners.base import ModelSpec
from tests.engine.stand_in import stand_in_gpu
from tests.engine.tracing import assert_capturable, trace_replays
from tests.models import test_devices
from tests.models.chat_runs import answer, ask, run
from tests.models.test_causal_lm import ENDLESS, STORY, load, save


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from([INT4, INT8, Scheme(4, 128)]), st.integers(1, 3), st.integers(-4, 2), st.floats(-1, 1))
def test_each_weight_comes_back_within_a_step_of_its_group(scheme, experts, magnitude, offset):
    weight = (torch.randn(experts, 16, 256, generator=torch.Generator().manual_seed(0)) + offset) * 10.0**magnitude
    weight[0, 0] = 0
    stored = quantize(weight, scheme)
    groups = weight.unflatten(2, (-1, scheme.group))
    steps = (groups.amax(3, True).clamp_min(0) - groups.amin(3, True).clamp_max(0)) / (2**scheme.bits - 1)
    assert ((stored.expand(torch.float32).view_as(groups) - groups).abs() <= steps + 2e-5).all()
    assert sum(each.nbytes for each in stored.tensors) == weight.numel() * scheme.bytes_per_weight


@pytest.mark.usefixtures("rounded_as_for_a_gpu")
def test_int4_equals_transformers_on_the_same_rounded_weights_and_can_be_captured(tmp_path, monkeypatch):
    reference = save(tmp_path, "qwen2")
    for name, weight in reference.named_parameters():
        if name.endswith(("proj.weight", "lm_head.weight")):
            bits = 8 if any(part in name for part in ("v_proj", "down_proj", "lm_head")) else 4
            scheme = Scheme(bits, 32 if bits == 4 else weight.shape[1])
            weight.copy_(quantize(weight, scheme).expand(torch.float32))
    model = load(tmp_path, precision="int4", context_tokens=256, max_jobs=2)
    model.warm_up(capture=True)
    traces = trace_replays(monkeypatch)
    for outcome in run(model, [ask(text, max_tokens=6, logit_bias=ENDLESS, top_logprobs=0) for text in (STORY, "Hi")]):
        logits = reference(torch.tensor([outcome.job.tokens[:-1]])).logits[0, -6:]
        expected = logits.log_softmax(1)[range(6), outcome.ids][[bool(each.logprob) for each in outcome.tokens]]
        assert outcome.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert_capturable(traces, stages=1)


def as_awq(folder, reference, group=32):
    """Rewrites a checkpoint as AutoAWQ packs one, and gives the reference the weights that it then stands for."""
    weights = load_file(folder / "model.safetensors")
    random = np.random.default_rng(0)

    def pack(codes):
        interleaved = codes.reshape(len(codes), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].astype(np.uint32)
        return torch.from_numpy((interleaved << np.arange(0, 32, 4, dtype=np.uint32)).sum(2, np.uint32).view(np.int32))

    for name in [name for name in weights if name.endswith("proj.weight") and "layers.1.self_attn.k" not in name]:
        outputs, inputs = weights.pop(name).shape
        codes, zeros = random.integers(0, 16, (inputs, outputs)), random.integers(6, 10, (inputs // group, outputs))
        scales = random.uniform(0.01, 0.03, zeros.shape).astype(np.float16)
        layer = name.removesuffix("weight")
        weights |= {
            f"{layer}qweight": pack(codes),
            f"{layer}qzeros": pack(zeros),
            f"{layer}scales": torch.tensor(scales),
        }
        exact = (codes - zeros.repeat(group, 0)) * scales.repeat(group, 0).astype(float)
        reference.get_parameter(name).copy_(torch.tensor(exact.T).half())
    save_file(weights, folder / "model.safetensors")
    published = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": published}
    (folder / "config.json").write_text(json.dumps(config))


def test_an_awq_checkpoint_equals_transformers_on_the_weights_that_it_stands_for(tmp_path):
    as_awq(tmp_path, reference := save(tmp_path, "qwen2"))
    outcome = answer(load(tmp_path, precision="float32"), ask(STORY, max_tokens=6, logit_bias=ENDLESS, top_logprobs=0))
    logits = reference(torch.tensor([outcome.job.tokens[:-1]])).logits[0, -6:]
    expected = logits.log_softmax(1)[range(6), outcome.ids][[bool(each.logprob) for each in outcome.tokens]]
    assert outcome.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_on_a_gpu_an_awq_checkpoint_stays_in_four_bits(tmp_path, monkeypatch):
    as_awq(tmp_path, save(tmp_path, "qwen2"))
    multiplied, multiply = set(), QuantizedWeight.multiply
    monkeypatch.setattr(QuantizedWeight, "multiply", lambda self, x: multiplied.add(self.bits) or multiply(self, x))
    monkeypatch.setattr(loader, "quantize", None)  # The layer that was published whole stays so.
    with stand_in_gpu():
        assert answer(load(tmp_path, device="meta", precision="bfloat16"), ask("Hi", max_tokens=2)).end
    assert multiplied == {4}


@pytest.mark.parametrize("form", [{"quant_method": "gptq"}, {"quant_method": "awq", "version": "gemv"}])
def test_another_published_form_is_refused_with_what_would_work(form):
    with pytest.raises(SetupError, match=f"{form['quant_method']}.*AWQ's 4-bit GEMM.*int8"):
        awq.group_size(type("Config", (), {"quantization_config": form}))


@pytest.mark.usefixtures("rounded_as_for_a_gpu")
def test_each_weight_is_quantised_before_the_next_is_read(tmp_path, monkeypatch):
    save(tmp_path)
    events, read = [], loader._StoredTensor.read
    monkeypatch.setattr(loader._StoredTensor, "read", lambda stored: events.append(stored.key) or read(stored))
    monkeypatch.setattr(loader, "quantize", lambda *given: events.append("quantised") or quantize(*given))
    load(tmp_path, precision="int4")
    matrices = [index for index, event in enumerate(events) if event.endswith("proj.weight")]
    assert len(matrices) == 14 and all(events[index + 1] == "quantised" for index in matrices)


@pytest.fixture
def wide_enough(monkeypatch):
    """Tiny models whose layers fill the 64 inputs that quantising needs."""
    language = random_language_config("tiny")
    language.language_config |= {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}
    monkeypatch.setattr(moss, "random_language_config", lambda size: language)
    monkeypatch.setattr(personaplex, "TINY", replace(personaplex.TINY, temporal=Stack(256, 1, 4)))
    wider = omni_config._TINY["thinker"] | {"hidden_size": 64, "moe_intermediate_size": 64}
    monkeypatch.setitem(omni_config._TINY, "thinker", wider)


@pytest.mark.parametrize("name", test_devices.TASKS)
def test_each_large_family_steps_on_quantised_weights(name, wide_enough, monkeypatch):
    made = []
    monkeypatch.setattr(loader, "quantize", lambda *given: made.append(quantize(*given)) or made[-1])
    family, options = import_module(f"gateway.models.{CATALOGUE[name].family}"), {"max_jobs": 2, "precision": "int4"}
    model = family.load(ModelSpec(name, "", "cpu", "tiny", options))
    events = test_devices.first_events(model, test_devices.TASKS[name]()[:1])
    assert {each.bits for each in made} == {4, 8}
    assert name != "qwen3-omni" or any(len(each.shape) == 3 for each in made)
    samples = np.frombuffer(b"".join(each.pcm for each in events if isinstance(each, Audio)), "<i2")
    logprobs = [each.logprob.logprob for each in events if isinstance(each, Token) and each.logprob]
    assert np.isfinite(logprobs).all() and (logprobs if name == "minicpm-v" else samples.std() > 30)


def test_a_family_that_cannot_be_quantised_says_so():
    with pytest.raises(SetupError, match='no precision "int4"'):
        whisper.load(ModelSpec("whisper", "", "cpu", "tiny", {"precision": "int4"}))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_on_a_gpu_no_fast_path_gives_way(precision):
    model = causal_lm.load(ModelSpec("chat", "", "cuda", "tiny", {"precision": precision}))
    assert answer(model, ask("Hi")).end


@pytest.mark.parametrize("inputs", [192, 256])
def test_four_bit_codes_lie_where_torchs_product_reads_them(inputs):
    """Each of a warp's 32 lanes holds its part of the B operand of `mma.m16n8k16`, for two steps in each word."""
    codes = torch.randint(16, (16, inputs), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    weight = QuantizedWeight.from_codes(codes, torch.ones(16, 1), torch.zeros(16, 1), 4)
    block = weight.block_inputs
    words = weight.codes.view(torch.int32).view(2, -1, 32, block // 32)
    for (tile, part, lane, pair), word in np.ndenumerate(words.numpy()):
        first = part * block + 32 * pair + lane % 4 * 2
        expected = codes[8 * tile + lane // 4, [first + more for more in (0, 8, 16, 24, 1, 9, 17, 25)]]
        assert [word >> shift & 15 for shift in range(0, 32, 4)] == expected.tolist()
    assert torch.equal(weight.expand(torch.uint8), codes)
