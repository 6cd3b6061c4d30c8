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
    return [call for call in (folder / "calls").read_text().splitlines() if call.endswith((" torch", "-e ."))]


@pytest.mark.parametrize("index_answers", [True, False])
def test_without_a_card_torchs_cpu_build_is_tried_first(tmp_path, index_answers):
    torch, package = install(tmp_path, index_answers=index_answers)
    assert torch.endswith("/whl/cpu torch") and "constraints.txt" in torch
    assert package.endswith("-e .") and "--index-url" not in package


@pytest.mark.parametrize("machine", [{"has_card": True}, {"TORCH_INDEX_URL": ""}])
def test_with_a_card_or_no_index_only_pips_own_is_used(tmp_path, machine):
    (package,) = install(tmp_path, **machine)
    assert "--index-url" not in package


def test_in_ci_a_test_that_skips_for_want_of_the_shared_folder_fails(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n"
        "@pytest.mark.skipif(True, reason='needs ../shared/data/golden')\ndef test_marked(): pass\n"
        "def test_called(): pytest.skip('needs ../shared/data/jfk.flac')\n"
        "def test_other(): pytest.skip('needs a CUDA GPU')\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.conftest", tmp_path]
    env = {"GATEWAY_TEST_NEEDS_SHARED": "1", "PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "1 failed, 1 skipped, 1 error" in result.stdout
    assert "GATEWAY_TEST_NEEDS_SHARED=1" in (ROOT / ".ci/run").read_text()
