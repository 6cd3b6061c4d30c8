"""The family that a trial's worker loads: the real one, with lengths fixed and ticks timed.

Random weights stop at random, and no request can ask for a number of frames or for a call that is minutes old.
"""

import importlib
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from gateway.config.catalogue import CATALOGUE
from gateway.runners.base import ModelSpec, Runner
from gateway.runners.frame_speech.base import FrameBounds

AGED = "[aged]"
"""In a call's role: it begins `frames` before its attention window is full."""


def load(spec: ModelSpec) -> Runner[Any]:
    family, options = CATALOGUE[spec.name].family, dict(spec.options)
    frames, tick_file = options.pop("frames", 0), options.pop("tick_file", "")
    model = importlib.import_module(f"gateway.models.{family}").load(replace(spec, options=options))
    prepare = model.prepare

    def prepare_rigged(task: Any, tenant: str) -> Any:
        job = prepare(task, tenant)
        if family in ("vibevoice", "moss"):
            job.bounds = FrameBounds(frames, frames)
        elif family == "personaplex":
            job.frames_to_full = frames if AGED in task.role else 0
        return job

    model.prepare = prepare_rigged
    if tick_file:
        _time_ticks(model, Path(tick_file))
    return model


def _time_ticks(model: Any, file: Path) -> None:
    """Writes each tick's milliseconds on a line. The metrics have them only in buckets."""
    step, lines = model.step, file.open("w", buffering=1)

    def timed(calls: list[Any]) -> Any:
        for call in calls:
            if call.frames_to_full and call.has_read_prompt and not call.frames:
                # Attention costs the same whatever the keys are.
                call.frames, call.length = 1, model.model.window_frames - call.frames_to_full
                model.model.pool.reserve(call, call.length)
        is_tick, started = calls[0].has_read_prompt, time.perf_counter()
        made = step(calls)
        if is_tick:
            print(1000 * (time.perf_counter() - started), file=lines)
        return made

    model.step = timed
