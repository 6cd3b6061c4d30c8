"""Every Prometheus metric. Label values come from the configuration and the code, never from a client."""

import asyncio
import time
from collections.abc import Collection, Iterable
from typing import NoReturn

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.parser import text_string_to_metric_families

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.4, 0.6, 1, 1.5, 2.5, 5, 10, 30, 120)
_FACTORS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 5)
_TICK_SECONDS = (0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.06, 0.07, 0.08, 0.16, 0.4)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)


class _Metrics:
    """A process's Prometheus registry, with the metrics that every process has."""

    def __init__(self, prefix: str) -> None:
        self.registry = CollectorRegistry()
        self._prefix = prefix
        ProcessCollector(registry=self.registry)
        self.loop_lag = self._histogram("event_loop_lag_seconds", "How late the event loop ran a timer", _SECONDS)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, self._prefix, registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, self._prefix, registry=self.registry)

    def _histogram(self, name: str, meaning: str, buckets: Iterable[float], *labels: str) -> Histogram:
        return Histogram(name, meaning, labels, self._prefix, registry=self.registry, buckets=tuple(buckets))

    async def watch_loop_lag(self, interval_s: float = 0.1) -> NoReturn:
        while True:
            started = time.monotonic()
            await asyncio.sleep(interval_s)
            self.loop_lag.observe(max(0, time.monotonic() - started - interval_s))


class ApiMetrics(_Metrics):
    def __init__(self) -> None:
        super().__init__("gateway")
        self.requests = self._counter("requests", "Requests that ended", "model", "endpoint", "outcome")
        self.key_requests = self._counter("key_requests", "Requests and calls that ended", "key", "outcome")
        used = {"tokens": "Tokens used", "audio_seconds": "Audio heard or made", "characters": "Text spoken"}
        self.key_usage = {unit: self._counter(f"key_{unit}", used[unit], "key", "model", "direction") for unit in used}
        self.duration = self._histogram("request_duration_seconds", "To the last byte", _SECONDS, "model", "endpoint")
        self.per_token = self._histogram("time_per_output_token_seconds", "After the first", _SECONDS, "model")
        self.fallbacks = self._counter("fallbacks", "Jobs that went to the model's fallback", "model")
        self.retries = self._counter("retries", "Jobs that were started again", "model")
        self.broker_connected = self._gauge("broker_connected", "1 if this process can reach the broker")
        self.ready_workers = self._gauge("ready_workers", "Workers that announce the model", "model")
        self.awake_workers = self._gauge("awake_workers", "Ready workers that have the model loaded", "model")
        self.queue_depth = self._gauge("queue_depth", "Jobs that no worker has claimed", "model", "class")
        self.queue_wait = self._histogram("queue_wait_seconds", "From submitting to a claim", _SECONDS, "model")
        self.first_token = self._histogram("time_to_first_token_seconds", "From the request", _SECONDS, "model")
        self.first_audio = self._histogram("time_to_first_audio_seconds", "From the request", _SECONDS, "model")
        self.real_time_factor = self._histogram("real_time_factor", "Time taken per audio second", _FACTORS, "model")
        self.underruns = self._counter("underruns", "Times a listener would have run out of audio", "model")
        self.cutoffs = self._counter("speech_cutoffs", "Pieces of speech cut at their length bound", "model")
        self.calls = self._gauge("live_calls", "Open realtime sessions")
        self.turn_latency = self._histogram("turn_latency_seconds", "From end of speech to audio", _SECONDS, "model")
        self.turn_stages = self._histogram("turn_stage_seconds", "Each stage of a turn", _SECONDS, "model", "stage")


class WorkerMetrics(_Metrics):
    def __init__(self) -> None:
        super().__init__("gateway_worker")
        self.jobs = self._gauge("jobs", "Jobs held", "model")
        self.max_jobs = self._gauge("max_jobs", "Jobs that can be held", "model")
        self.ended = self._counter("jobs_ended", "Jobs that ended", "model", "outcome")
        self.batch_size = self._histogram("batch_size", "Jobs advanced by a step", _SIZES, "model")
        self.step_time = self._histogram("step_seconds", "Length of a step", _SECONDS, "model")
        self.tick_time = self._histogram("tick_seconds", "Length of a duplex tick", _TICK_SECONDS, "model")
        self.missed_ticks = self._counter("missed_ticks", "Ticks that ended late or were skipped", "model")
        self.dropped_frames = self._counter("dropped_frames", "Callers' frames dropped to keep delay down", "model")
        self.calls = self._gauge("live_calls", "Duplex calls held", "model")
        self.free_slots = self._gauge("free_slots", "Duplex calls that could still be taken", "model")
        self.kv_used = self._gauge("kv_used_bytes", "KV cache held by running jobs", "model")
        self.kv_total = self._gauge("kv_total_bytes", "Size of the KV pool", "model")
        self.gpu_used = self._gauge("gpu_memory_used_bytes", "GPU memory held by any process", "device")
        self.gpu_total = self._gauge("gpu_memory_total_bytes", "Size of the GPU's memory", "device")
        self.fallbacks = self._gauge("fallbacks", "1 for each fast path that gave way to the plain one", "path")
        self.out_of_memory = self._counter("out_of_memory", "Steps that ran out of memory", "model")
        self.cache_hits = self._counter("cache_hits", "Prefix tokens or files found", "model", "cache")
        self.cache_misses = self._counter("cache_misses", "Prefix tokens or files computed", "model", "cache")


class _Merged:
    """Presents ready-made metric families as a collector, so that the library can format them."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def exposition(
    registry: CollectorRegistry, others: dict[str, bytes], keys: Collection[str] | None, label: str = "worker"
) -> bytes:
    """The body of /metrics: the registry's text, with that of each other process folded in under `label`.

    Of the series that name an API key, it has those of `keys`, or all if that is None.
    """
    families = {family.name: family for family in registry.collect()}
    for name, text in others.items():
        for family in text_string_to_metric_families(text.decode()):
            if family.name.endswith("_created"):
                continue
            samples = [sample._replace(labels={**sample.labels, label: name}) for sample in family.samples]
            family.samples = []
            families.setdefault(family.name, family).samples.extend(samples)
    if keys is not None:
        for family in families.values():
            family.samples = [each for each in family.samples if "key" not in each.labels or each.labels["key"] in keys]
    return generate_latest(_Merged(families.values()))
