"""A download that was cut short is finished, and `pull` calls nothing ready that would not load."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from gateway.config import Config
from gateway.engine import hub
from gateway.errors import SetupError
from gateway.workers.loader import ModelLoader

COMMIT = "a" * 40
FILES = {"config.json": b"{}", "tokenizer.json": b"[]", "one.safetensors": b"first", "two.safetensors": b"second"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        listing = [{"type": "file", "path": name, "size": len(data), "oid": etag(data)} for name, data in FILES.items()]
        answer = listing if "/tree/" in self.path else {"id": "org/model", "sha": COMMIT}
        body = FILES.get(self.path.rpartition("/")[2]) or json.dumps(answer).encode()
        self.send_response(200)
        for name, value in {"content-length": len(body), "etag": etag(body), "x-repo-commit": COMMIT}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def etag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, url = 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield server
        server.shutdown()


def locate_afresh(name):
    hub._checked.clear()
    return hub.locate(name)


def test_a_partial_cache_that_another_program_left_is_completed_and_then_needs_no_network(server, tmp_path):
    repository = tmp_path / "models--org--partial"
    for name, data in {"refs/main": COMMIT.encode(), **FILES}.items():
        path = repository / (name if "/" in name else f"snapshots/{COMMIT}/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if name not in ("two.safetensors", "tokenizer.json"):
            path.write_bytes(data)
    assert {path.name: path.read_bytes() for path in locate_afresh("org/partial").iterdir()} == FILES
    asked = server.requests
    assert locate_afresh("org/partial").name == COMMIT and server.requests == asked


def test_weights_that_were_cut_short_are_fetched_again(server):
    (locate_afresh("org/cut") / "two.safetensors").write_bytes(b"sec")
    assert (locate_afresh("org/cut") / "two.safetensors").read_bytes() == b"second"


@pytest.mark.parametrize("name", ["whisper-base", "smollm2"])
@pytest.mark.parametrize("damage", ["tokenizer|vocabulary", "no file model-2", "Could not read"])
def test_pull_refuses_a_folder_that_would_not_load(tmp_path, name, damage):
    whole = hub.locate(ModelLoader.of(name, Config()).source)
    for path in whole.glob("*.*"):
        if not (damage.startswith("tokenizer") and path.name in ("tokenizer.json", "vocab.json", "merges.txt")):
            (tmp_path / path.name).symlink_to(path)
    weights = tmp_path / "model.safetensors"
    if damage == "no file model-2":
        shutil.move(weights, tmp_path / "model-1-of-2.safetensors")
        index = {"weight_map": {"a": "model-1-of-2.safetensors", "b": "model-2-of-2.safetensors"}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    elif damage == "Could not read":
        weights.unlink()
        with (whole / weights.name).open("rb") as file:
            weights.write_bytes(file.read(1 << 20))
    with pytest.raises(SetupError, match=rf"{tmp_path}.* ({damage})|({damage}).*{tmp_path}"):
        ModelLoader.of(str(tmp_path), Config()).download()
