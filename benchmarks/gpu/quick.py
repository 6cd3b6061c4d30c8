"""`--quick`: every family's step on random weights, with no server and no download.

Models load and compile side by side, as many as the card holds, each in a process of its own. Then they are timed in
turn: `python -m benchmarks.gpu.steps` waits for a line of input before it measures.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from tests.servers import ROOT

QWEN3_4B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
# About what each takes of a card, in GB, with the jobs that it is given. Qwen3-Omni in 16 bits would need it all.
CASES_GB = {
    "qwen3-omni:int4": 29,
    "qwen3-4b:auto": 12,
    "qwen3-4b:int8": 9,
    "qwen3-4b:int4": 8,
    "minicpm-v:auto": 7,
    "kokoro:auto": 4,
    "whisper-turbo:auto": 4,
    "personaplex:auto": 34,
    "moss-voicegen:auto": 18,
    "vibevoice:auto": 12,
    "parakeet:auto": 5,
}
LIMIT_S = 530
_TURN_S = 12


def run_quick(arguments: argparse.Namespace) -> bool:
    """Prints the report, and returns whether every case was measured."""
    from gateway.workers.device import gpu_index
    from gateway.workers.gpus import survey_gpus_in_subprocess

    (arguments.out / "config.json").write_text(json.dumps(QWEN3_4B))
    gpus = [] if arguments.device == "cpu" else survey_gpus_in_subprocess().gpus
    cases = [case for case in CASES_GB if not arguments.parts or case.partition(":")[0] in arguments.parts]
    waves = list(_waves(cases, 0.9e-9 * gpus[gpu_index(arguments.device)].total_bytes if gpus else 0))
    end, sections, failures = time.monotonic() + LIMIT_S, [], []
    for number, wave in enumerate(waves):
        # A CPU's dry run has no time limit to share out.
        wave_end = time.monotonic() + ((end - time.monotonic()) / (len(waves) - number) if gpus else arguments.limit_s)
        for case, failure in _run_wave(wave, arguments, wave_end):
            report = arguments.out / f"{_stem(case)}.md"
            sections += [report.read_text()] if report.exists() else []
            failures += [f"FAILED: {case} {failure}. See {report.with_suffix('.log')}.\n"] if failure else []
            (arguments.out / "table.md").write_text("\n".join([*sections, *failures]))
    print("\n".join([*sections, *failures]), end="")
    return not failures


def _waves(cases: list[str], room_gb: float) -> Iterator[list[str]]:
    wave: list[str] = []
    for case in cases:
        if wave and sum(CASES_GB[each] for each in [*wave, case]) > room_gb:
            yield wave
            wave = []
        wave.append(case)
    yield wave


def _run_wave(wave: list[str], arguments: argparse.Namespace, end: float) -> Iterator[tuple[str, str | None]]:
    """Yields each case, and why it failed if it did."""
    from benchmarks.gpu.__main__ import end_with_children

    processes = {case: _start(case, arguments) for case in wave}

    def is_loading(case: str) -> bool:
        return processes[case].poll() is None and not (arguments.out / f"{_stem(case)}.md").exists()

    try:
        while any(map(is_loading, wave)) and time.monotonic() < end - _TURN_S * len(wave):
            time.sleep(0.2)
        late = list(filter(is_loading, wave))
        for case in late:
            end_with_children(processes.pop(case))
            yield case, "did not load in time"
        for case, process in processes.items():
            try:
                process.communicate(b"\n", timeout=max(1, end - time.monotonic()))
                yield case, f"ended with status {process.returncode}" if process.returncode else None
            except subprocess.TimeoutExpired:
                end_with_children(process)
                yield case, "ran out of time"
    finally:
        for process in processes.values():
            if process.poll() is None:
                end_with_children(process)


def _start(case: str, arguments: argparse.Namespace) -> psutil.Popen:
    report: Path = arguments.out / f"{_stem(case)}.md"
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "benchmarks.gpu.steps", *case.split(":"), arguments.size, arguments.device, report]
    with report.with_suffix(".log").open("wb") as log:
        return psutil.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=log, stderr=log)


def _stem(case: str) -> str:
    return case.replace(":", "-")
