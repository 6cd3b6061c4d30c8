"""Starts a worker: loads its models on the thread that will step them, then serves."""

import asyncio
import gc
import logging
import threading
from collections.abc import Sequence

from gateway.broker.base import Broker
from gateway.config import Config
from gateway.engine.memory import free_bytes
from gateway.telemetry.metrics import WorkerMetrics
from gateway.workers.device import Device
from gateway.workers.loader import RandomWeights, model_loaders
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
    """With no port for its metrics, the worker announces them, and they appear in each API's `/metrics`."""
    place, metrics = Device(device), WorkerMetrics()
    ready = threading.Event()
    if metrics_port:
        serve_probes(metrics_port, metrics.registry, ready)
    loop, thread = asyncio.get_running_loop(), place.threads(1, "step")
    loaders = model_loaders(names, config)
    plan = await loop.run_in_executor(thread, make_plan, loaders, place.name, free_bytes(place.name), random_weights)
    if plan.allocations:
        logger.info("%s", plan)
    models = {}
    for loader in map(plan.apply, loaders):
        models[loader.name] = await loop.run_in_executor(thread, loader.load, place.name, random_weights)
        if drain.is_set():
            return
    gc.freeze()  # A full collection over torch's objects would pause every stream.
    worker = Worker(broker, models, place, config.queue, metrics, announce_metrics=not metrics_port, tag=tag)
    worker.announced = ready
    await worker.run(thread, drain)
