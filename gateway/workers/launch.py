"""Starts a worker: loads its models on the thread that will step them, then serves."""

import asyncio
import gc
import logging
import threading
from collections.abc import Sequence
from typing import Any

from gateway.broker.base import Broker
from gateway.config import Config
from gateway.engine.memory import free_bytes
from gateway.runners.base import Runner
from gateway.telemetry.metrics import WorkerMetrics
from gateway.workers.descriptions import describe
from gateway.workers.device import Device
from gateway.workers.loader import RandomWeights, model_loaders
from gateway.workers.model_process import ModelProcess
from gateway.workers.on_demand import OnDemandRunner, SharedMemory
from gateway.workers.plan import make_plan
from gateway.workers.probe import serve_probes
from gateway.workers.worker import Worker

logger = logging.getLogger(__name__)


async def run_worker(
    broker: Broker,
    config: Config,
    names: Sequence[str],
    drain: asyncio.Event,
    *,
    device: str,
    random_weights: RandomWeights,
    metrics_port: int | None = None,
    tag: str = "",
) -> None:
    """Plans the device's memory, loads the models, and serves them until `drain` is set.

    With no port for its metrics, the worker announces them, and they appear in each API's `/metrics`.
    """
    loaders = model_loaders(names, config)
    hardware, metrics = Device(device, used_here=not all(each.on_demand for each in loaders)), WorkerMetrics()
    ready = threading.Event()
    if metrics_port:
        serve_probes(metrics_port, metrics.registry, ready)
    loop, thread = asyncio.get_running_loop(), hardware.threads(1, "step")
    described = {
        each.name: await loop.run_in_executor(thread, describe, each, hardware.name, random_weights)
        for each in loaders
        if each.on_demand
    }
    known = {name: each.needs for name, each in described.items()}
    free = await loop.run_in_executor(thread, _free_bytes, hardware)
    plan = await loop.run_in_executor(thread, make_plan, loaders, hardware.name, free, random_weights, known)
    if plan.allocations:
        logger.info("%s", plan)
    shared = SharedMemory(hardware.name, plan.on_demand_bytes, config.queue.wait_s)
    models: dict[str, Runner[Any]] = {}
    for loader in map(plan.apply, loaders):
        name = loader.name
        if loader.on_demand:
            size_bytes = plan.allocations[name].total_bytes if name in plan.allocations else 0
            models[name] = OnDemandRunner(loader, described[name].info, size_bytes, random_weights, shared)
        else:
            models[name] = await loop.run_in_executor(thread, loader.load, hardware.name, random_weights)
        if drain.is_set():
            return
    gc.freeze()  # A full collection over torch's objects would pause every stream.
    worker = Worker(broker, models, hardware, config.queue, metrics, announce_metrics=not metrics_port, tag=tag)
    worker.announced = ready
    try:
        await worker.run(thread, drain)
    finally:
        for model in shared.models:
            model.close()


def _free_bytes(device: Device) -> int:
    """The device's free memory.

    A GPU that this process does not use is asked from another, since asking takes memory for good.
    """
    if device.uses_gpu or device.name == "cpu":
        return free_bytes(device.name)
    process = ModelProcess(device.name)
    try:
        return int(process.call("free_bytes").result())
    finally:
        process.kill().result()
