"""Memory plans for simulated cards. The networks have their published sizes, and no weights."""

import json
import re
import tomllib
from functools import cache
from math import inf

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.config import Config, complete
from gateway.config.catalogue import STARTER
from gateway.config.presets import GPU_SETS, QUALITY, QUALITY_BYTES, best_preset, preset_models
from gateway.engine.memory import KVCacheNeeds, MemoryNeeds, least_bytes, share_memory
from gateway.errors import SetupError
from gateway.workers.gpus import Gpu, GpuSurvey
from gateway.workers.loader import ModelLoader, by_device, model_loaders
from gateway.workers.plan import make_plan
from tests.models.chat_runs import ask

# The whole memory that torch sees on the smallest usual card of each size: an RTX 4060 and 3060, a T4, an L4, an RTX
# 5090 and an H100.
CARD_BYTES = {8: 8.18e9, 12: 12.49e9, 16: 15.64e9, 24: 23.65e9, 32: 33.66e9, 80: 85.0e9}
# Width, MLP width, layers and query heads, from the model cards.
QWEN3 = {
    "4B": (2560, 9728, 36, 32),
    "8B": (4096, 12288, 36, 32),
    "14B": (5120, 17408, 40, 40),
    "32B": (5120, 25600, 64, 64),
}


def free_on(card_gb):
    """Less CUDA's context, which is larger on a larger card."""
    return int(CARD_BYTES[card_gb] - (6e8 if card_gb > 24 else 3e8))


@pytest.fixture(autouse=True)
def ampere(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    """The table that makes a hub id of Qwen3's stand for a folder with its configuration."""

    @cache
    def table(name):
        size, folder = name.split("-")[1], tmp_path_factory.mktemp("qwen3")
        keys = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
        config = dict(zip(keys, QWEN3[size], strict=True)) | {"num_key_value_heads": 8, "head_dim": 128}
        config |= {"model_type": "qwen3", "vocab_size": 151936, "max_position_embeddings": 40960}
        config |= {"tie_word_embeddings": size == "4B"}
        if name.endswith("AWQ"):
            config["quantization_config"] = {"quant_method": "awq", "bits": 4, "group_size": 128}
        (folder / "config.json").write_text(json.dumps(config))
        return {"source": str(folder)}

    return table


def plan(card_gb, **tables):
    loaders = [each for each in model_loaders(list(tables), Config(models=tables)) if each.common.device != "cpu"]
    return make_plan(loaders, "cuda:0", free_on(card_gb), "full")


@pytest.mark.parametrize("card_gb", GPU_SETS)
def test_the_gpu_preset_fits_each_card(card_gb, qwen3):
    assert preset_models("gpu", CARD_BYTES[card_gb]) is GPU_SETS[card_gb]
    names = GPU_SETS[card_gb].values()
    made = plan(card_gb, **{name: qwen3(name) if "/" in name else {} for name in names})
    assert sum(each.total_bytes for each in made.allocations.values()) < free_on(card_gb)
    assert all(each.streams > 1 for each in made.allocations.values())


def test_the_quality_preset_fits_the_memory_that_the_banner_asks_for():
    loaders = model_loaders(list(QUALITY.values()), Config())
    assert len(make_plan(loaders, "cpu", QUALITY_BYTES, "full").allocations) == 4
    assert [best_preset(0, QUALITY_BYTES), best_preset(0, 4e9), best_preset(8e9, 0)] == ["quality", "starter", "gpu"]
    with pytest.raises(SetupError, match=r"8 GB or more, and this one has 6\.0 GB"):
        preset_models("gpu", 6e9)


def test_qwen3_4b_joins_the_starter_models_on_24_gb_whatever_their_order(qwen3):
    tables = {"whisper-base": {}, "smolvlm": {}, "qwen": qwen3("Qwen3-4B")}
    made = plan(24, **tables)
    assert made.allocations["qwen"].kv_cache_bytes > 32768 * 36 * 2 * 8 * 128 * 2
    assert plan(24, **dict(reversed(tables.items()))).allocations == made.allocations
    assert re.search(r"qwen +8\.04 GB +\d+\.\d\d GB +\d+", str(made))


@pytest.mark.parametrize(
    ("name", "precision", "card_gb", "least_streams"),
    [
        ("personaplex", "int8", 16, 2),
        ("personaplex", "int4", 12, 1),
        ("personaplex", "auto", 24, 3),
        ("personaplex", "auto", 80, 32),
        ("qwen3-omni", "int4", 32, 16),
        ("qwen3-omni", "auto", 80, 16),
        ("vibevoice", "auto", 8, 1),
        ("vibevoice-7b", "int8", 16, 1),
        ("moss-voicegen", "int8", 12, 2),
        ("moss-voicegen", "auto", 80, 192),
    ],
)
def test_a_large_family_fits_beside_a_transcriber(name, precision, card_gb, least_streams):
    made = plan(card_gb, **{name: {"precision": precision}, "whisper-base": {}})
    assert made.allocations[name].streams >= least_streams


@pytest.mark.parametrize(
    ("card_gb", "name", "table", "suggested"),
    [
        (32, "qwen3-omni", {}, "int4"),
        (12, "personaplex", {}, "int8"),
        (24, "personaplex", {"max_jobs": 64}, "max_jobs"),
    ],
)
def test_a_refusal_gives_the_numbers_and_settings_that_do_fit(card_gb, name, table, suggested):
    with pytest.raises(
        SetupError, match=rf"need at least [\d.]+ GB, and cuda:0 has [\d.]+ GB free(?s:.*){suggested}"
    ) as error:
        plan(card_gb, **{name: table})
    advice = str(error.value).partition("they need")[2].partition("\n")[2]
    kept = {key: value for key, value in table.items() if key not in advice}
    assert plan(card_gb, **{name: kept | tomllib.loads(advice).get("models", {}).get(name, {})})


def test_a_set_that_no_setting_helps_says_so():
    with pytest.raises(SetupError, match=r"No setting brings them below \d\.\d\d GB"):
        plan(8, personaplex={})


sizes = st.integers(0, 10**10)
caches = st.none() | st.builds(lambda least, more: KVCacheNeeds(least, least + more, 0.25), sizes, sizes)
needs = st.builds(MemoryNeeds, sizes, sizes, st.integers(0, 10**9), st.integers(1, 300), st.none(), caches)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from("abcd"), needs, min_size=1), st.integers(100, 10**11))
def test_a_share_is_never_below_the_least_above_the_most_or_beyond_the_memory(models, spare):
    free = least_bytes(models) + spare
    shares = share_memory(models, free, "cuda:0")
    assert sum(each.total_bytes for each in shares.values()) <= free
    for name, each in models.items():
        assert each.allocation(0).total_bytes <= shares[name].total_bytes <= each.allocation(1).total_bytes
        assert 1 <= shares[name].streams <= each.most_streams


def test_a_model_loads_as_planned_and_its_context_shrinks_to_its_cache():
    loader = ModelLoader.of("smollm2", Config(models={"smollm2": {"precision": "float32"}}))
    least = loader.memory_needs("cpu", "tiny").allocation(0).total_bytes
    made = make_plan([loader], "cpu", least + 10**6, "tiny")
    runner, allocation = made.apply(loader).load("cpu", "tiny"), made.allocations["smollm2"]
    assert runner.info.max_jobs == allocation.streams
    assert 0 <= allocation.kv_cache_bytes - runner.stats().kv_total_bytes < 16 * 512
    assert 2048 < runner.network.limits.context_tokens == runner.stats().kv_total_bytes // 512 < 8192
    assert runner.admit(runner.prepare(ask("x" * 2100), ""))


def served(text, *arguments):
    return complete(msgspec.convert(tomllib.loads(text), Config), *arguments, default=STARTER)


@pytest.mark.parametrize(
    ("text", "idle_s"), [("", 300), ("idle_s = 9", 9), ("models.smollm2 = {}", inf), ('aliases.a = "smollm2"', inf)]
)
def test_smollm2_is_served_beside_the_starter_and_sleeps_unless_it_is_named(text, idle_s):
    config = served(text)
    assert config.serve == [*STARTER.values(), "smollm2"] and config.cascades["assistant"].chat == "granite"
    assert ModelLoader.of("smollm2", config).idle_s == idle_s


def test_an_api_that_names_no_model_suits_workers_that_have_no_granite():
    assert complete(Config()).serve == ["piper", "whisper-base", "smollm2", "smolvlm"]


def test_a_starter_model_that_is_replaced_is_not_served_unless_it_is_named_elsewhere():
    replaced = 'cascades.assistant.chat = "Qwen/Qwen3-4B"\n'
    assert served(replaced).serve == ["piper", "whisper-base", "Qwen/Qwen3-4B", "smolvlm"]
    assert "smollm2" in served(replaced + 'aliases.small = "smollm2"').serve
    assert served(replaced, ["vibevoice"], QUALITY).serve == [
        "kokoro",
        "parakeet",
        "Qwen/Qwen3-4B",
        "smolvlm",
        "vibevoice",
    ]


def test_auto_and_cuda_on_one_card_mean_one_worker():
    config = served('models.smollm2.device = "cuda"\nmodels.smolvlm.device = "cuda:0"')
    workers = by_device(model_loaders(config.serve, config), "auto", GpuSurvey([Gpu("A card", 24 * 2**30)]))
    assert [(device, len(loaders)) for device, loaders in workers] == [("cpu", 1), ("cuda:0", 4)]
