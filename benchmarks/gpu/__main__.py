"""Runs the GPU tests, then measures the large families through the whole server, with random weights.

Each part has a process of its own, so one that fails or runs out of time does not stop the others.
"""

import argparse
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.gpu.quick import CASES_GB, run_quick
from benchmarks.gpu.results import Results, table
from tests.servers import ROOT

TESTS = "tests"
USUAL = [TESTS, "vibevoice", "moss-voicegen", "qwen3-omni", "minicpm-v", "personaplex", "kokoro"]
# These download their weights.
ON_REQUEST = ["smolvlm", "parakeet", "whisper-turbo", "assistant"]


def command_for(part: str, arguments: argparse.Namespace) -> list[str]:
    if part != TESTS:
        return ["benchmarks.gpu.family", part, arguments.size, arguments.device, str(arguments.out / f"{part}.json")]
    # Collecting the other files would need every package that any test imports.
    files = [
        Path(folder, name)
        for folder, _, names in os.walk(ROOT / "tests")
        if ".venv" not in Path(folder).relative_to(ROOT).parts
        for name in names
        if re.fullmatch(r"test_.*\.py", name) and "mark.gpu" in Path(folder, name).read_text()
    ]
    return ["pytest", "-q", "-m", "gpu", "--continue-on-collection-errors", *sorted(map(str, files))]


def run_module(command: list[str], log: Path, limit_s: float) -> str | None:
    """Returns why it failed, if it did."""
    # Spinning threads are turned off as in a worker, for the baselines.
    environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ, "PYTHONUNBUFFERED": "1"}
    with log.open("wb") as file:
        process = psutil.Popen([sys.executable, "-m", *command], cwd=ROOT, env=environment, stdout=file, stderr=file)
    try:
        return f"ended with status {status}" if (status := process.wait(limit_s)) else None
    except psutil.TimeoutExpired:
        return f"was stopped after {limit_s:g} s"
    finally:
        if process.is_running():
            end_with_children(process)


def end_with_children(process: psutil.Process) -> None:
    """A server left behind would keep the GPU's memory from the next part."""
    members = [process, *process.children(recursive=True)]
    for member in members:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs(members, timeout=10)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    names = f"{', '.join(USUAL)}, and on request, with real weights, {', '.join(ON_REQUEST)}"
    parser.add_argument("parts", nargs="*", metavar="PART", help=names)
    parser.add_argument("--size", choices=["tiny", "full"], default="full")
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu", help="for the table, its figures and the logs")
    parser.add_argument("--limit-s", type=float, default=570, help="for each part; default: %(default)s")
    parser.add_argument("--quick", action="store_true", help="time every family's step instead, within 9 minutes")
    arguments = parser.parse_args()
    known = {case.partition(":")[0] for case in CASES_GB} if arguments.quick else {*USUAL, *ON_REQUEST}
    if unknown := set(arguments.parts) - known:
        parser.error(f"There is no part {min(unknown)!r}. The parts are: {', '.join(sorted(known))}.")
    arguments.out = arguments.out.resolve()
    return arguments


def main() -> None:
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.quick:
        sys.exit(not run_quick(arguments))
    measured, notes, failed = [], [], False
    for part in arguments.parts or USUAL:
        log, figures = (arguments.out / f"{part}.{ending}" for ending in ("log", "json"))
        print(f"Running {part}. Its log is {log}.", file=sys.stderr, flush=True)
        figures.unlink(missing_ok=True)
        failure = run_module(command_for(part, arguments), log, arguments.limit_s)
        last_line = re.split(r"[\r\n]", log.read_text(errors="replace").strip())[-1][:300]
        if failure:
            notes.append(f"FAILED: {part} {failure}: {last_line}")
            failed = True
        elif part == TESTS:
            notes.append(f"GPU tests: {last_line}")
        if figures.exists():
            measured.append(Results.read(figures))
        # After each part, in case the whole run is cut short.
        (arguments.out / "table.md").write_text(report := "\n\n".join([*table(measured), *notes]) + "\n")
    print(report, end="")
    sys.exit(failed)


if __name__ == "__main__":
    main()
