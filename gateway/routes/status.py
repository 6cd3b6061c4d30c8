"""For load balancers and Prometheus. Only the usage of each key needs a credential."""

import asyncio
import os
from contextlib import suppress

from litestar import Request, Response, get
from litestar.datastructures import State
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry

from gateway.broker.admission import PRIORITIES, queue_name
from gateway.broker.base import BrokerError
from gateway.config.keys import digest
from gateway.http.auth import authenticate, bearer_key
from gateway.pipelines.context import Services
from gateway.pipelines.retries import broker_unavailable
from gateway.telemetry.metrics import exposition

_SHARE_EVERY_S = 2


@get("/health")
async def health(request: Request) -> dict[str, str]:
    _connected_services(request)
    return {"status": "ok"}


@get("/ready")
async def ready(request: Request) -> dict[str, object]:
    registry = _connected_services(request).registry
    registry.check_ready()
    asleep = [name for name in registry.models() if registry.state(name) in ("asleep", "loading")]
    return {"status": "ready", "asleep": asleep} if asleep else {"status": "ready"}


@get("/metrics")
async def metrics(request: Request) -> Response[bytes]:
    services: Services = request.app.state.services
    visible_keys = _visible_keys(request)
    if shared := request.app.state.get("shared_metrics"):
        texts = {str(number): text for number, key in enumerate(shared) if (text := await services.broker.get(key))}
        text = await asyncio.to_thread(exposition, CollectorRegistry(), texts, visible_keys, "process")
    else:
        text = await _own_metrics(services, visible_keys)
    return Response(text, headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})


async def share_metrics(state: State, group: str, number: int, count: int) -> None:
    """Keeps this process's metrics in the broker, for the others behind the same socket.

    A scrape may reach any of them, so each reports them all.
    """
    state.shared_metrics = [f"metrics:{group}:{each}" for each in range(count)]
    while True:
        with suppress(BrokerError):
            text = await _own_metrics(state.services, None)
            await state.services.broker.put(state.shared_metrics[number], text, 10 * _SHARE_EVERY_S)
        await asyncio.sleep(_SHARE_EVERY_S)


async def _own_metrics(services: Services, visible_keys: list[str] | None) -> bytes:
    """This process's metrics as text, with those that the workers announce."""
    _measure_fleet(services)
    if services.dispatcher.connected:
        with suppress(BrokerError):
            await _measure_queues(services)
    return await asyncio.to_thread(exposition, services.metrics.registry, _worker_metrics(services), visible_keys)


def _visible_keys(request: Request) -> list[str] | None:
    """The names of the keys whose usage the scraper may see, or None for all. Raises a 401 for a wrong credential."""
    given, metrics_key = bearer_key(request), os.environ.get("GATEWAY_METRICS_KEY", "").strip()
    if not request.app.state.api_keys or (given and digest(given) == digest(metrics_key)):
        return None
    return [authenticate(request).key.name] if given else []


def _worker_metrics(services: Services) -> dict[str, bytes]:
    """The metrics that the workers announce.

    Of several API processes only one reports them, so that sums count them once.
    """
    leases, own = services.dispatcher.leases, services.dispatcher.id
    if any(process.startswith("api-") and process < own for process in leases):
        return {}
    return {worker: lease.metrics for worker, lease in leases.items() if lease.metrics}


def _connected_services(request: Request) -> Services:
    """The process's services. Raises a 503 if it cannot reach the broker."""
    services: Services = request.app.state.services
    if not services.dispatcher.connected:
        raise broker_unavailable(services.dispatcher.failure)
    return services


def _measure_fleet(services: Services) -> None:
    """Sets the gauges of the broker and of each model's workers."""
    services.metrics.broker_connected.set(services.dispatcher.connected)
    for model in services.registry.models():
        ready = [host for host in services.dispatcher.hosts(model).values() if not host.problem]
        services.metrics.ready_workers.labels(model).set(len(ready))
        services.metrics.awake_workers.labels(model).set(sum(host.state == "awake" for host in ready))
        # Prometheus sees a first retry only in a series that it has already seen at zero.
        services.metrics.retries.labels(model)


async def _measure_queues(services: Services) -> None:
    for model in list(services.registry.models()):
        for priority in PRIORITIES:
            waiting = await services.broker.waiting(queue_name(model, priority))
            services.metrics.queue_depth.labels(model, priority).set(len(waiting))


HANDLERS = [health, ready, metrics]
