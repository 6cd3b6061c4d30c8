"""One family's trial: its server, its device, and the rows measured so far."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from benchmarks.gpu.results import Results, Row
from gateway.config.catalogue import CATALOGUE
from gateway.engine.floor import bytes_per_s
from gateway.engine.linear import compute_dtype
from gateway.engine.memory import free_bytes
from gateway.runners.base import ModelSpec
from gateway.workers.device import Device
from tests.servers import Server, serve

REPEATS = 3


class Trial:
    def __init__(self, model: str, size: Any, device: str, file: Path) -> None:
        """`size` is None for real weights."""
        self.spec = ModelSpec(model, CATALOGUE[model].source if model in CATALOGUE else "", Device(device).name, size)
        self.device = torch.device(self.spec.device)
        self.dtype = compute_dtype(self.device, "auto")
        self.on_gpu = self.device.type == "cuda"
        self.file = file
        hardware = torch.cuda.get_device_name(self.device) if self.on_gpu else "A CPU, under a lighter load"
        weights = f"random weights at {size} size" if size else f"{model} on real weights"
        queue = "Redis" if any(map(shutil.which, ("redis-server", "valkey-server"))) else "one process, without Redis"
        conditions = f"{hardware}; {weights}; torch {torch.__version__}; {queue}"
        self._results = Results(model, conditions, bytes_per_s(self.device))
        self._free_bytes = free_bytes(self.device)

    def scaled(self, on_gpu: int, on_cpu: int) -> int:
        return on_gpu if self.on_gpu else on_cpu

    @contextmanager
    def server(self, **settings: Any) -> Iterator[Server]:
        name, size = self.spec.name, self.spec.random_weights
        settings |= {"family": "benchmarks.gpu.rigged", "device": self.spec.device}
        config = "\n".join([f"[models.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in settings.items())])
        with serve("--model", name, *(["--random-weights", size] if size else []), config=config) as server:
            yield server

    def memory_gb(self, server: Server) -> float:
        """On a GPU, torch keeps what it has once used, so this is the peak."""
        if self.on_gpu:
            return (self._free_bytes - free_bytes(self.device)) / 1e9
        return sum(each.memory_info().rss for each in [psutil.Process(server.process.pid), *server.children()]) / 1e9

    def add(self, measure: str, target: str, result: str, floor: str = "") -> Row:
        """Each row is saved at once, so that a later failure loses none."""
        self._results.rows.append(row := Row(measure, target, result, floor))
        self._results.write(self.file)
        return row

    def compare(self, row: Row, stock: str) -> None:
        row.stock = stock
        self._results.write(self.file)

    def weight_bytes(self, *modules: nn.Module) -> int:
        return self.dtype.itemsize * sum(each.numel() for module in modules for each in module.parameters())

    def reading_s(self, size_bytes: float) -> float:
        return size_bytes / self._results.bytes_per_s


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def places_for(streams: int) -> int:
    """The least `max_jobs` that takes so many, since a worker keeps one place in eight for live calls."""
    return next(places for places in count(streams) if places - max(1, places // 8) >= streams)
