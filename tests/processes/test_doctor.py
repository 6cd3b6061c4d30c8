"""`doctor`, with a hub of the test's own on loopback."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gateway.cli.doctor import machine, real_weights
from gateway.config import Config
from gateway.workers.gpus import GpuSurvey
from gateway.workers.loader import ModelLoader
from tests.models.real import needs_real
from tests.servers import START_TIMEOUT_S, free_port, launch


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        is_gated = "personaplex" in self.path
        self.send_response(403 if is_gated else 200)
        self.send_header("X-Error-Code", "GatedRepo" if is_gated else "")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def doctor(hub, *arguments, config="", **env):
    with launch("doctor", "--device", "cpu", *arguments, config=config, env={"HF_ENDPOINT": hub, **env}) as run:
        return run.process.wait(START_TIMEOUT_S), run.log()


def test_a_healthy_cpu_passes_and_a_gated_model_that_is_not_served_is_only_noted(hub):
    ModelLoader.of("piper", Config()).download()
    status, report = doctor(hub, config='serve = ["piper"]')
    assert status == 0 and "FAIL" not in report, report
    assert all(f" {subject} " in report for subject in ("Device", "Driver", "Redis", "Hub", "Memory", "Preset"))
    assert "nvidia/personaplex-7b-v1 is gated. Accept its licence" in report


@needs_real("piper")
def test_a_named_model_is_tried_on_its_real_weights(hub):
    for name in ("piper", "whisper-base"):
        ModelLoader.of(name, Config()).download()
    status, report = doctor(hub, "--model", "piper")
    assert status == 0 and "Its speech, transcribed: 'The weather is lovely this morning" in report


def test_a_gated_model_and_a_redis_that_is_down_fail_with_remedies_and_no_password(hub, tmp_path):
    url = f"redis://:hunter2@127.0.0.1:{free_port()}"
    status, report = doctor(hub, "--model", "personaplex", "--redis", url, HF_HUB_CACHE=str(tmp_path))
    failures = [line for line in report.splitlines() if line.startswith("FAIL")]
    assert status == 1 and len(failures) == 2 and "hunter2" not in report
    assert "correct --redis" in failures[0] and "HF_TOKEN" in failures[1]


def test_a_hub_that_is_down_matters_only_if_something_must_be_downloaded(monkeypatch):
    def unreachable(source):
        raise ConnectionError

    monkeypatch.setattr(machine, "auth_check", unreachable)
    loader = ModelLoader.of("smollm2", Config())
    for cached, status in (({loader.source}, "note"), (set(), "FAIL")):
        monkeypatch.setattr(machine, "_downloaded", cached.copy)
        assert [(each.status, each.subject) for each in machine.check_hub([loader])] == [(status, "Hub")]


def test_a_redis_that_answers_passes(redis_server):
    assert machine.check_redis(redis_server.url).status == "ok"
    assert "hunter2" not in machine.check_redis("redis://:x@127.0.0.1:hunter2").text


def test_an_unusable_gpu_fails_with_its_cause():
    finding = next(machine.check_device(GpuSurvey(problem="Update the driver.")))
    assert finding.status == "FAIL" and "Update the driver." in finding.text and "--device cpu" in finding.text


@pytest.mark.parametrize("name", ["smollm2", "moss-voicegen", "qwen3-omni", "personaplex"])
def test_every_kind_of_trial_runs_and_a_model_that_talks_nonsense_fails(name, monkeypatch):
    """Random weights play the broken model, and nothing is transcribed."""
    loader, load = ModelLoader.of(name, Config(models={name: {"max_jobs": 1}})), ModelLoader.load
    monkeypatch.setattr(
        ModelLoader, "load", lambda self, device, _: load(self, device, "tiny" if self is loader else None)
    )
    monkeypatch.setattr(real_weights, "_transcribe", lambda pcm: f"{len(pcm)} bytes")
    monkeypatch.setattr(real_weights, "_MAX_REPLY_TOKENS", 2)
    monkeypatch.setattr(real_weights, "_MAX_REPLY_FRAMES", 2)
    loaded, *trials, speed = real_weights._check_model(loader, "cpu")
    assert re.search(r"takes \d+\.\d ms", speed.text)
    assert loaded.status == "ok" and len(trials) == {"qwen3-omni": 4, "personaplex": 2}.get(name, 1)
    assert all(each.status == "FAIL" and "which lacks" in each.text for each in trials)


def test_a_kernel_that_cannot_be_launched_is_noted_with_what_triton_needs(monkeypatch):
    from gateway.cli.doctor.machine import check_kernels

    finding = check_kernels("cpu")
    assert finding.status == "note" and "Python.h" in finding.text
    monkeypatch.setenv("GATEWAY_DISABLE", "kernel")
    assert check_kernels("cpu").status == "FAIL"
