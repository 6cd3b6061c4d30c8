"""Converted weights, kept on disk."""

import os

import numpy as np
import pytest
import torch

from gateway.engine import loader
from gateway.engine.cache import cached
from tests.models.chat_runs import answer, ask
from tests.models.test_causal_lm import STORY, load, save


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GATEWAY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(loader, "_LEAST_CACHED_BYTES", 0)
    return tmp_path / "cache"


def unexpected(*_):
    raise AssertionError("It was made again.")


def test_arrays_come_back_with_their_values_layout_and_ties():
    tied = torch.nn.Parameter(torch.randn(3, 5).bfloat16())
    last = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    made = [tied, tied, last, last[:, 1:, ::2], torch.tensor(True), torch.zeros(0), np.arange(7, dtype=np.uint16)]
    cached("name", 1, lambda: made)
    found = cached("name", 1, unexpected)
    assert [(type(each), each.dtype, each.tolist()) for each in found] == [
        (type(each), each.dtype, each.tolist()) for each in made
    ]
    assert found[0] is found[1] and found[2].stride() == last.stride()
    found[-1][:] = 0
    assert cached("name", 1, unexpected)[-1].any()


def test_a_stale_or_damaged_file_is_made_again_and_an_unused_one_is_deleted(folder):
    cached("name", 1, lambda: np.ones(99))
    assert cached("name", 2, lambda: "new") == cached("name", 2, unexpected) == "new"
    (file,) = folder.iterdir()
    for length in (0, 9, -1):
        file.write_bytes(file.read_bytes()[:length])
        assert cached("name", 2, lambda: "again") == "again"
    os.utime(file, (0, 0))
    cached("other", 1, list)
    assert not file.exists()


def test_a_folder_that_cannot_be_written_costs_only_a_warning(folder, caplog):
    folder.touch()
    assert cached("name", 1, lambda: 7) == 7 and str(folder) in caplog.text


@pytest.mark.parametrize(("precision", "head_size"), [("int8", 16), ("int4", 16), ("int4", 8)])
def test_a_second_load_rounds_nothing_and_replies_the_same_until_the_weights_change(
    tmp_path, monkeypatch, precision, head_size
):
    """The CPU's kernels take no head of 8, so those weights are quantised as for a GPU."""

    def reply():
        model = load(tmp_path, precision=precision, max_jobs=1, context_tokens=256)
        return answer(model, ask(STORY, max_tokens=4, top_logprobs=0)).logprobs

    stock = save(tmp_path, "qwen3", head_dim=head_size)
    first = reply()
    with monkeypatch.context() as patch:
        patch.setattr(loader, "quantize", unexpected)
        patch.setattr("gateway.engine.int8.product.KernelLinear.__init__", unexpected)
        assert reply() == first
    stock.model.layers[0].mlp.up_proj.weight.data.neg_()
    stock.save_pretrained(tmp_path)
    assert reply() != first
