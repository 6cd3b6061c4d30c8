import re
import subprocess
import sys

import torch

from gateway.engine.floor import bytes_read
from tests.servers import ROOT


def test_a_part_that_runs_out_of_time_is_reported_and_the_next_one_runs(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "vibevoice", "tests", "--limit-s", "0.01", "--out", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1
    assert "vibevoice was stopped" in result.stdout and "tests was stopped" in result.stdout
    assert (tmp_path / "table.md").read_text() == result.stdout


def test_the_quick_run_reports_a_step_beside_its_floor(tmp_path):
    arguments = ["--quick", "qwen3-omni", "--size", "tiny", "--device", "cpu", "--out", tmp_path]
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"^\| (\d) \| [\d.]+ ms \| [\d.]+ ms \| `", result.stdout, re.MULTILINE) == ["1", "2"]
    assert "Fallbacks: none." in result.stdout


def test_a_steps_floor_counts_what_it_reads_of_weights_and_state():
    weight, table, cache = torch.ones(100, 10), torch.ones(1000, 10), torch.ones(50, 100)

    def step():
        rows = torch.arange(2)
        cache.index_copy_(0, rows, table[rows] @ weight.T + table[rows] @ weight.T)

    assert bytes_read(step) == weight.nbytes + table[:2].nbytes
