import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from gateway.engine import memory
from gateway.errors import SetupError
from gateway.models import vibevoice
from gateway.runners.base import ModelSpec


@pytest.fixture(params=["golden_folder", "transformers_folder"])
def folder(request, tmp_path):
    return shutil.copytree(request.getfixturevalue(request.param), tmp_path / "model")


def read(folder):
    return vibevoice.load_stock(ModelSpec("mine", str(folder)))


def test_a_checkpoint_in_shards_loads_every_value(folder):
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {key: f"model-0000{1 + index % 3}-of-00003.safetensors" for index, key in enumerate(weights)}
    for file in set(files.values()):
        save_file({key: weights[key] for key in weights if files[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    loaded = sorted(parameter.sum().item() for parameter in read(folder).parameters())
    assert loaded == pytest.approx(sorted(weight.sum().item() for weight in weights.values()), abs=1e-4)


@pytest.mark.parametrize("fault", ["lacks", "has unused", "has wrongly shaped"])
def test_a_missing_unused_or_misshapen_weight_is_named(folder, fault):
    weights = load_file(folder / "model.safetensors")
    key = next(key for key in weights if key.endswith("cond_proj.weight"))
    weight = weights.pop(key)
    if fault == "has unused":
        weights |= {key: weight, f"{key}2": weight.clone()}
    elif fault == "has wrongly shaped":
        weights[key] = weight[1:].clone()
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(SetupError, match=f"{fault} weights: .*cond_proj"):
        read(folder)


@pytest.mark.parametrize("config", ["{", "[]", '{"model_type": "qwen2"}', '{"decoder_config": {}}'])
def test_another_kind_of_folder_is_refused(tmp_path, config):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(SetupError, match="does not hold VibeVoice"):
        read(tmp_path)


def test_full_size_has_the_published_number_of_parameters():
    assert (
        vibevoice.empty_stock(ModelSpec("", "microsoft/VibeVoice-1.5B", "cpu", "full")).num_parameters()
        == 2_704_021_987
    )
    assert (
        round(vibevoice.empty_stock(ModelSpec("", "vibevoice/VibeVoice-7B", "cpu", "full")).num_parameters() / 1e9, 2)
        == 9.34
    )


def pretend_free(monkeypatch, gigabytes):
    monkeypatch.setattr(memory, "free_bytes", lambda _: int(gigabytes * 1e9))


def test_a_model_that_does_not_fit_says_what_it_needs_and_what_is_free(monkeypatch):
    pretend_free(monkeypatch, 16)
    with pytest.raises(SetupError, match=r"needs 4\d\.\d+ GB, and cpu has 16\.00 GB free"):
        vibevoice.load(ModelSpec("vibevoice-7b", "vibevoice/VibeVoice-7B", random_weights="full"))


def test_a_smaller_gpu_takes_fewer_jobs(monkeypatch):
    def jobs(gigabytes, max_jobs=None):
        pretend_free(monkeypatch, gigabytes)
        spec = ModelSpec("", "", "cuda", "full", {"precision": "bfloat16", "max_jobs": max_jobs})
        return memory.plan_streams("", vibevoice.memory_needs(spec), torch.device("cuda"))

    assert jobs(80) == 292
    assert 8 <= jobs(12) < 64
    with pytest.raises(SetupError, match="max_jobs"):
        jobs(12, max_jobs=256)
