"""For load balancers and Prometheus. None of these needs a key."""

import asyncio
from contextlib import suppress

from litestar import Request, Response, get
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gateway.broker.admission import PRIORITIES, queue_name
from gateway.broker.base import BrokerError
from gateway.pipelines.context import Services
from gateway.pipelines.retries import broker_unavailable
from gateway.telemetry.metrics import exposition


@get("/health")
async def health(request: Request) -> dict[str, str]:
    _connected_services(request)
    return {"status": "ok"}


@get("/ready")
async def ready(request: Request) -> dict[str, str]:
    _connected_services(request).registry.check_ready()
    return {"status": "ready"}


@get("/metrics")
async def metrics(request: Request) -> Response[bytes]:
    services: Services = request.app.state.services
    _measure_fleet(services)
    if services.dispatcher.connected:
        with suppress(BrokerError):
            await _measure_queues(services)
    workers = {worker: lease.metrics for worker, lease in services.dispatcher.leases.items() if lease.metrics}
    text = await asyncio.to_thread(exposition, services.metrics.registry, workers)
    return Response(text, headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})


def _connected_services(request: Request) -> Services:
    services: Services = request.app.state.services
    if not services.dispatcher.connected:
        raise broker_unavailable()
    return services


def _measure_fleet(services: Services) -> None:
    services.metrics.broker_connected.set(services.dispatcher.connected)
    for model in services.registry.models():
        services.metrics.ready_workers.labels(model).set(
            sum(not host.problem for host in services.dispatcher.hosts(model).values())
        )
        # Prometheus sees a first retry only in a series that it has already seen at zero.
        services.metrics.retries.labels(model)


async def _measure_queues(services: Services) -> None:
    for model in list(services.registry.models()):
        for priority in PRIORITIES:
            waiting = await services.broker.waiting(queue_name(model, priority))
            services.metrics.queue_depth.labels(model, priority).set(len(waiting))


HANDLERS = [health, ready, metrics]
