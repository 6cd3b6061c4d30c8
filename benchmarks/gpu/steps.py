"""One case of `--quick`: `python -m benchmarks.gpu.steps MODEL PRECISION SIZE DEVICE REPORT`."""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gateway.cli.process import set_up_process

set_up_process()
# Kernels that were timed while other models loaded must not be remembered.
os.environ |= {"GATEWAY_CACHE_DIR": "", "HF_HUB_OFFLINE": "1"}

import torch  # noqa: E402

from gateway.broker.messages import Chat  # noqa: E402
from gateway.cli.doctor.steps import RunningJobs, usual_task  # noqa: E402
from gateway.config import Config  # noqa: E402
from gateway.engine import floor, kernels  # noqa: E402
from gateway.engine.fallbacks import FALLBACKS  # noqa: E402
from gateway.runners.base import Runner  # noqa: E402
from gateway.runners.frame_speech.base import FrameBounds, SpeechStream  # noqa: E402
from gateway.workers.device import Device  # noqa: E402
from gateway.workers.loader import ModelLoader  # noqa: E402

_CHAT = {"context_tokens": 2048, "kv_cache_mb": 1500}
_SETTINGS: dict[str, dict[str, Any]] = {
    "qwen3-4b": _CHAT | {"family": "causal_lm"},
    "qwen3-omni": _CHAT,
    "minicpm-v": _CHAT,
    "personaplex": {"context_s": 60},
    "kokoro": {"max_batch": 16},
    "whisper-turbo": {"max_jobs": 16},
    "parakeet": {"max_jobs": 16},
}
_COSTLIEST = 6


def running(runner: Runner[Any], rows: int) -> RunningJobs:
    """Random weights would end a job at random, so these are kept from ending."""
    jobs = []
    for seed in range(rows):
        task = usual_task(runner.info, seed)
        if isinstance(task, Chat):
            task.sampling.logit_bias = dict.fromkeys(runner._parsers._vocabulary.eos_ids, -100)
        jobs.append(job := runner.prepare(task, ""))
        if isinstance(job, SpeechStream):
            job.bounds = FrameBounds(100, 100)
    return RunningJobs(runner, jobs)


def step_lines(runner: Runner[Any], device: torch.device) -> Iterator[str]:
    rate = floor.bytes_per_s(device)
    yield f"Memory at {rate / 1e9:,.0f} GB/s.\n"
    yield "| Rows | Step | Floor | The costliest kernels of a step |\n|---|---|---|---|"
    for rows in (1, runner.info.max_jobs):
        with running(runner, rows) as jobs:
            step_ms = 1000 * jobs.step_s()
        with running(runner, rows) as jobs:
            costliest = ", ".join(costliest_kernels(jobs, device))
            yield f"| {jobs.rows} | {step_ms:.2f} ms | {1000 * jobs.step_bytes() / rate:.2f} ms | {costliest} |"


def costliest_kernels(jobs: RunningJobs, device: torch.device) -> Iterator[str]:
    kind = torch.profiler.ProfilerActivity.CUDA if device.type == "cuda" else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[kind]) as profile:
        jobs.step()
        jobs.step()
    field = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    for event in sorted(profile.key_averages(), key=lambda each: -getattr(each, field))[:_COSTLIEST]:
        yield f"`{event.key[:60]}` {getattr(event, field) / 2000:.2f} ms in {event.count / 2:g}"


def kernel_lines(checked: list[tuple[kernels.CheckedKernel, Any, list[Any]]]) -> Iterator[str]:
    """Where ours is the only kernel, it is timed beside torch's attention or its grouped product."""
    if checked:
        yield "\n| Operation | Sizes | Each kernel, on the start-up check's examples |\n|---|---|---|"
    for operation, case, examples in checked:
        candidates = operation._right_candidates(examples)
        if len(candidates) == 1:
            candidates["torch"] = operation._plain
        times = ", ".join(
            f"{name} {1000 * kernels.time_ms(each, examples):.0f} µs" for name, each in candidates.items()
        )
        yield f"| {operation.name} | {case} | {times} |"


@torch.inference_mode()
def main(name: str, precision: str, size: Any, wanted: str, file: str) -> None:
    report, device = Path(file), torch.device(Device(wanted).name)
    settings = {"precision": precision, "max_jobs": 32} | _SETTINGS.get(name, {})
    settings |= {"max_jobs": 2} if device.type == "cpu" else {}
    settings |= {"source": str(report.parent)} if "family" in settings else {}
    checked, fastest = [], kernels.CheckedKernel._fastest
    kernels.CheckedKernel._fastest = lambda *given: checked.append(given) or fastest(*given)
    started = time.monotonic()
    runner = ModelLoader.of(name, Config(models={name: settings})).load(str(device), size)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
    heading = f"### {name}, precision {precision}\n\nRandom weights at {size} size on {hardware}."
    report.write_text(f"{heading} Loaded in {time.monotonic() - started:.0f} s.\n")
    sys.stdin.readline()
    with report.open("a", buffering=1) as lines:
        for source in (step_lines(runner, device), kernel_lines(checked)):
            for line in source:
                print(line, file=lines)
        print(f"\nFallbacks: {', '.join(sorted(FALLBACKS)) or 'none'}.", file=lines)


if __name__ == "__main__":
    main(*sys.argv[1:])
