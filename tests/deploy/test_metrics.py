import sys
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.telemetry.metrics import ApiMetrics, WorkerMetrics
from gateway.workers.device import Device
from tests.api.calls import CHAT, RESPONSES, SPEECH, TRANSCRIPTIONS, user
from tests.realtime.phone import dial
from tests.servers import ROOT

SERVED = {"", "assistant", "fake-speech", "fake-ears", "fake-chat"}


def test_no_label_holds_anything_that_a_client_chose(fake):
    for model in ["zz9", "gpt-zz9", "tts-zz9", "FAKE-chat", " Fake-Speech ", "ASSISTANT", 'zz9"}\n']:
        headers = {"x-request-id": "zz9", "authorization": "Bearer zz9", "user-agent": "zz9"}
        for path, body in [
            (SPEECH, {"input": "zz9", "voice": "zz9"}),
            (SPEECH, {"input": "zz9", "response_format": "pcm"}),
            (CHAT, {"messages": user("zz9"), "user": "zz9"}),
            (RESPONSES, {"input": "zz9"}),
            ("/v1/realtime/client_secrets", {"session": {"type": "realtime", "model": model}}),
            ("/v1/zz9", {}),
        ]:
            fake.http.post(f"{path}?zz9", json={"model": model, **body}, headers=headers)
        fake.http.post(TRANSCRIPTIONS, data={"model": model, "language": "zz9"}, files={"file": ("zz9", b"zz9")})
        with dial(fake, model) as phone:
            if phone.first["type"] != "error":
                phone.ask("zz9")
                phone.refused("zz9")

    text = fake.http.get("/metrics").text
    labels = [sample.labels for family in text_string_to_metric_families(text) for sample in family.samples]
    assert "zz9" not in text
    assert {each.get("model", "") for each in labels} == SERVED
    assert {"speech", "chat", "responses", "realtime"} <= {each.get("endpoint") for each in labels}


def test_the_manual_lists_every_metric():
    manual = (ROOT / "docs/monitoring.md").read_text()
    families = [family for metrics in (ApiMetrics(), WorkerMetrics()) for family in metrics.registry.collect()]
    names = [family.name + "_total" * (family.type == "counter") for family in families]
    assert not [name for name in names if name.startswith("gateway_") and f"`{name}`" not in manual]


def test_gpu_memory_is_that_of_the_workers_own_card(monkeypatch):
    device = Device("cpu")
    assert device.gpu_memory_bytes() is None
    device.name, device.uses_gpu = "cuda:1", True
    cuda = SimpleNamespace(mem_get_info={"cuda:0": (80, 80), "cuda:1": (50, 80)}.get)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    assert device.gpu_memory_bytes() == (30, 80)


@pytest.mark.gpu
def test_gpu_memory_counts_a_tensor():
    import torch

    tensor = torch.empty(2**30, dtype=torch.uint8, device="cuda:0")
    used, total = Device("cuda:0").gpu_memory_bytes()
    assert tensor.nbytes <= used <= total
