import pytest
import torch
from huggingface_hub.utils import are_progress_bars_disabled
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from gateway.engine.loader import Checkpoint, empty_model, transformers_key_map
from gateway.errors import SetupError

SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


def load(checkpoint, model_type="llama", **settings):
    model = empty_model(
        AutoModelForCausalLM, AutoConfig.for_model(model_type, num_key_value_heads=1, **SIZES, **settings)
    )
    assert all(parameter.is_meta for parameter in model.parameters())
    checkpoint.load(model, torch.device("cpu"), torch.float32, key_map=transformers_key_map(model))
    return model


@pytest.mark.parametrize(("model_type", "settings"), [("llama", {"tie_word_embeddings": True}), ("qwen3_moe", EXPERTS)])
def test_shards_load_as_transformers_loads_them(tmp_path, model_type, settings):
    load(Checkpoint("", "tiny"), model_type, **settings).save_pretrained(tmp_path, max_shard_size="8KB")
    model, ids = load(Checkpoint(str(tmp_path)), model_type, **settings), torch.arange(9)[None]
    expected = AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits
    assert torch.equal(model(ids).logits, expected) and expected.std() > 0.1
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (model_type == "llama")


@pytest.mark.parametrize("gain", [1, 2])
def test_a_stored_copy_of_a_tied_weight_is_kept_only_if_it_differs(tmp_path, gain):
    load(Checkpoint("", "tiny"), tie_word_embeddings=True).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file(weights | {"lm_head.weight": gain * weights["model.embed_tokens.weight"]}, tmp_path / "model.safetensors")
    model = load(Checkpoint(str(tmp_path)), tie_word_embeddings=True)
    assert torch.equal(model.lm_head.weight, gain * model.model.embed_tokens.weight)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (gain == 1)


def test_a_part_is_read_or_made_up_and_a_damaged_one_names_its_folder(tmp_path):
    assert Checkpoint("no such model", "tiny").read(None, str.upper) == "TINY"
    with pytest.raises(SetupError, match=f"{tmp_path}: FileNotFoundError"):
        Checkpoint(str(tmp_path)).read(lambda folder: (folder / "config.json").read_text(), None)


def test_loading_draws_no_bar_and_leaves_those_of_downloads_on(tmp_path, capsys):
    load(Checkpoint("", "tiny")).save_pretrained(tmp_path)
    capsys.readouterr()
    load(Checkpoint(str(tmp_path)))
    assert capsys.readouterr().err == ""
    assert not are_progress_bars_disabled()
