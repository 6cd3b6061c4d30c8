"""scripts/serve, with a stand-in for pip that records what it is asked."""

import shutil
import subprocess
import sys

import pytest

from tests.servers import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has two builds of torch")


def install(folder, *, has_card=False, index_answers=True, **env):
    shutil.copytree(ROOT / "scripts", folder / "scripts")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, folder)
    with (folder / "scripts/environment.sh").open("a") as script:
        script.write(f"has_nvidia_card() {{ {str(has_card).lower()}; }}\n")
    python = f'echo "$*" >> {folder}/calls\ncase "$*" in *--index-url*) exit {int(not index_answers)};; esac'
    (tools := folder / ".venv/bin").mkdir(parents=True)
    for name, body in {"python": python, "omni-gateway": "echo served"}.items():
        (tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (tools / name).chmod(0o755)
    result = subprocess.run(
        [folder / "scripts/serve"], env={"PATH": "/usr/bin:/bin", **env}, capture_output=True, text=True
    )
    assert result.stdout == "served\n", result.stderr
    return [call for call in (folder / "calls").read_text().splitlines() if call.endswith((" torch", "-e .[sip]"))]


@pytest.mark.parametrize("index_answers", [True, False])
def test_without_a_card_torchs_cpu_build_is_tried_first(tmp_path, index_answers):
    torch, package = install(tmp_path, index_answers=index_answers)
    assert torch.endswith("/whl/cpu torch") and "constraints.txt" in torch
    assert package.endswith("-e .[sip]") and "--index-url" not in package


@pytest.mark.parametrize("machine", [{"has_card": True}, {"TORCH_INDEX_URL": ""}])
def test_with_a_card_or_no_index_only_pips_own_is_used(tmp_path, machine):
    (package,) = install(tmp_path, **machine)
    assert "--index-url" not in package


def test_serving_installs_nothing_whose_dependencies_are_missing(tmp_path):
    install(tmp_path, has_card=True)
    assert "--no-deps" not in (tmp_path / "calls").read_text()
