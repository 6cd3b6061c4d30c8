"""The fake models, reporting a KV pool, a cache and a GPU that they do not have."""

import itertools

from gateway.runners.base import RunnerStats
from gateway.workers.device import Device
from tests import fakes


def load(spec):
    model, reads = fakes.load(spec), itertools.count()
    model.stats = lambda: RunnerStats(250, 1000, {"prefix": next(reads)}, {"prefix": next(reads)})
    Device.gpu_memory_bytes = lambda self: (30, 80)
    return model
