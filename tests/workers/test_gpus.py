"""Each reason for which a GPU that is present cannot be used, simulated."""

from types import SimpleNamespace

import pytest
import torch

from gateway.config import cpus
from gateway.errors import SetupError
from gateway.workers import gpus
from gateway.workers.device import Device


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(card=True, driver="12.2", build="13.0", error=None, fails_at="init"):
        (device := tmp_path / "0000:01:00.0").mkdir()
        (device / "vendor").write_text("0x10de\n" if card else "0x8086\n")
        (device / "class").write_text("0x030000\n")

        def fail(*_, **__):
            raise RuntimeError(error)

        monkeypatch.setattr(gpus, "_PCI_DEVICES", tmp_path)
        monkeypatch.setattr(gpus, "driver_cuda_version", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "init", fail if fails_at == "init" else lambda: None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="", total_memory=1))
        monkeypatch.setattr(torch, "ones", fail)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return set_up


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"driver": None}, "its driver is not.*--gpus all"),
        ({"build": None}, "built for CPUs only"),
        ({"error": "The NVIDIA driver on your system is too old. Please update"}, r"too old.*CUDA 13\.0.*up to 12\.2"),
        ({"error": "CUDA error: no kernel image is available\nFor debugging", "fails_at": "kernel"}, "no kernel image"),
    ],
)
def test_auto_takes_the_cpu_and_says_why_and_cuda_is_refused(machine, state, cause, caplog):
    machine(**state)
    assert Device("auto").name == "cpu"
    with pytest.raises(SetupError, match=cause) as refusal:
        Device("cuda")
    (line,) = caplog.messages
    assert "run on the CPU" in line and str(refusal.value).endswith(line.partition("CPU. ")[2]) and "\n" not in line


@pytest.mark.parametrize(("card", "wanted"), [(False, "auto"), (True, "cpu")])
def test_nothing_is_said_without_a_card_or_when_the_cpu_is_asked_for(machine, card, wanted, caplog):
    machine(card=card, driver=None)
    assert Device(wanted).name == "cpu" and not caplog.messages


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "5000 100000\n"}, 1),
        ({"cpu.max": "9900000 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
    ],
)
def test_the_usable_processors_follow_a_containers_quota(files, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cpus, "_CGROUP", tmp_path)
    monkeypatch.setattr(cpus, "visible_cpus", lambda: 64)
    assert cpus.usable_cpus() == expected
