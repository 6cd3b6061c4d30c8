import os
import re
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from gateway.broker.messages import Converse, Voice
from gateway.config.catalogue import CATALOGUE
from gateway.engine import memory
from gateway.errors import SetupError
from gateway.models import personaplex
from gateway.models.personaplex import FILES
from gateway.models.personaplex.config import FULL, TINY
from gateway.models.personaplex.weights import language_weights, mimi_weights
from gateway.runners.base import ModelSpec
from tests.models.personaplex.runs import assert_same, noise, pack_voices, run


@pytest.fixture
def load(published, monkeypatch):
    monkeypatch.setattr(personaplex, "FULL", TINY)
    return lambda: personaplex.load(ModelSpec("personaplex", str(published)))


def test_full_size_has_the_published_weights():
    with torch.device("meta"):
        language, mimi = language_weights(FULL, 16), mimi_weights(FULL)
    assert len(language.state_dict()) == 475
    assert sum(each.numel() for each in language.parameters()) == 8_371_408_896
    assert round(sum(each.numel() for each in mimi.parameters()), -5) == 96_200_000


def test_a_checkpoint_of_8_depformer_steps_says_the_same_as_one_of_16(load, published):
    script = Converse("Talk about the fox.", "NATF2", seed=1), noise(0, 6)
    model = load()
    assert model.info.voices == [Voice("NATF2", "en", "female")]
    assert not model.info.random_weights
    unwanted = r"(depformer_in|linears|gating)\.([89]|1\d)\.|depformer_emb\.([789]|1\d)\."
    weights = {key: each for key, each in load_file(published / FILES[0]).items() if not re.search(unwanted, key)}
    halved = {key: each.chunk(2)[0] for key, each in weights.items() if re.match("depformer.*self_attn", key)}
    (expected,) = run(model, script)
    save_file(weights | halved, published / "cut")
    (published / "cut").replace(published / FILES[0])
    assert_same(*run(load(), script), expected)


@pytest.mark.parametrize(
    ("file", "key"), [(FILES[0], "linears.3.weight"), (FILES[1], "upsample.convtr.convtr.convtr.weight")]
)
@pytest.mark.parametrize("fault", ["lacks", "has unused", "has wrongly shaped"])
def test_a_checkpoint_with_other_keys_is_refused(load, published, file, key, fault):
    weights = {name: each.clone() for name, each in load_file(published / file).items()}
    weight = weights.pop(key)
    weights |= {"has unused": {key: weight, "extra": torch.ones(1)}, "has wrongly shaped": {key: weight[1:]}}.get(
        fault, {}
    )
    save_file(weights, published / file)
    with pytest.raises(SetupError, match=f"{fault} weights"):
        load()


@pytest.mark.parametrize("file", FILES)
def test_a_truncated_file_is_reported(load, published, file):
    (published / file).write_bytes((published / file).read_bytes()[:100])
    with pytest.raises(SetupError, match="Could not read"):
        load()


class MakesFolder:
    def __init__(self, path):
        self._path = str(path)

    def __reduce__(self):
        return os.mkdir, (self._path,)


def test_a_voice_file_with_more_than_tensors_is_refused_unrun(load, published):
    pack_voices(published / FILES[3], {"NATF0": {"embeddings": MakesFolder(published / "ran")}})
    with pytest.raises(SetupError, match=r"NATF0\.pt .* is not a voice"):
        load()
    assert not (published / "ran").exists()


def test_a_voice_of_another_model_is_refused(load, published, cases):
    voice = {"embeddings": torch.from_numpy(cases["voice_embeddings"]), "cache": torch.full((1, 17, 4), 2000)}
    pack_voices(published / FILES[3], {"NATF0": voice})
    with pytest.raises(SetupError, match="is not a voice"):
        load()


def plan(monkeypatch, free_gb, context_s):
    monkeypatch.setattr(memory, "free_bytes", lambda device: free_gb * 1e9)
    monkeypatch.setattr(personaplex, "compute_dtype", lambda *_, **__: torch.bfloat16)
    needs = personaplex.memory_needs(ModelSpec("personaplex", "", "cuda", options={"context_s": context_s}))
    return memory.plan_streams("PersonaPlex", needs, torch.device("cuda")), needs


def test_80_gb_holds_32_whole_windows_or_128_short_ones(monkeypatch):
    calls, needs = plan(monkeypatch, 80, 240)
    assert calls >= 32
    np.testing.assert_allclose(needs.stream_bytes - 2 * FULL.codec.slot_bytes, 1.57e9, rtol=0.01)
    assert plan(monkeypatch, 80, 60)[0] == 128


def test_a_device_that_is_too_small_is_told_what_it_needs(monkeypatch):
    with pytest.raises(SetupError, match=r"max_jobs = 1 needs 18\.\d\d GB, and cuda has 16\.00 GB free"):
        plan(monkeypatch, 16, 240)


class GatedHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()


def test_without_the_licence_a_download_says_what_to_do(tmp_path, monkeypatch):
    advice = "Accept its licence at https://huggingface.co/nvidia/personaplex-7b-v1, then set HF_TOKEN"
    with HTTPServer(("127.0.0.1", 0), GatedHub) as server:
        local = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path, "token": False}
        monkeypatch.setattr(huggingface_hub, "snapshot_download", partial(huggingface_hub.snapshot_download, **local))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with pytest.raises(SetupError, match=advice):
                personaplex.download(ModelSpec("personaplex", CATALOGUE["personaplex"].source))
        finally:
            server.shutdown()
