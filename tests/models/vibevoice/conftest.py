import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import VibeVoiceForConditionalGeneration

from gateway.engine.loader import Checkpoint, empty_model
from gateway.models.vibevoice import config
from gateway.models.vibevoice.prompt import CONTROL_TOKENS
from gateway.runners.chat.toy_tokenizer import toy_tokenizer
from tests.models.vibevoice.runs import load_tiny
from tests.servers import ROOT


@pytest.fixture(scope="session")
def tiny():
    return load_tiny(precision="float32", max_jobs=4)


@pytest.fixture(scope="session")
def golden_folder(tmp_path_factory):
    """A checkpoint in Microsoft's layout, and what their code made of it, with a tokenizer that has its control ids."""
    source = ROOT / "tests/models/golden/vibevoice"
    folder = tmp_path_factory.mktemp("golden")
    for name in ("config.json", "model.safetensors", "cases.npz"):
        shutil.copyfile(source / name, folder / name)
    ids = json.loads((folder / "config.json").read_text())["test_token_ids"]
    names = dict(zip(map(ids.get, ["speech_start", "speech_end", "speech_frame", "eos"]), CONTROL_TOKENS, strict=True))
    tokenizer = Tokenizer(models.BPE({names.get(id, f"t{id}"): id for id in range(64)}, []))
    tokenizer.add_special_tokens(list(CONTROL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="session")
def transformers_folder(tmp_path_factory):
    """As transformers writes a checkpoint, with an output head of its own like 7B's."""
    folder, settings = tmp_path_factory.mktemp("transformers"), config.for_random_weights("", "tiny")
    settings.tie_word_embeddings = settings.text_config.tie_word_embeddings = False
    stock = empty_model(VibeVoiceForConditionalGeneration, settings)
    Checkpoint("", "tiny").load(stock, torch.device("cpu"), torch.float32, adjust_random=config.adjust_random)
    stock.save_pretrained(folder)
    tokenizer = toy_tokenizer().backend_tokenizer
    tokenizer.add_special_tokens(list(CONTROL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
