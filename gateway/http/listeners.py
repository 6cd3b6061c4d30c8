"""What a protocol on a port of its own is given, so that it shares the routes' keys, quotas, metrics and shutdown."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from gateway.config.keys import ANONYMOUS, read_keys
from gateway.http.connections import Connections
from gateway.http.errors import as_api_error
from gateway.http.quotas import within_quota
from gateway.pipelines.context import RequestContext, Services
from gateway.realtime.sideband import SidebandRouter
from gateway.telemetry.logs import current_request, fields
from gateway.telemetry.traces import Span, current_span

logger = logging.getLogger(__name__)
request_logger = logging.getLogger("gateway.requests")


@dataclass
class ListenerRequest:
    """One request or call on a SIP or Wyoming port, with what is recorded of it."""

    context: RequestContext
    model: str = ""
    """The served name that answers. Never a client's own text, since it labels metrics."""
    outcome: str = "ok"
    """What is recorded if the block ends without an error."""


class ListenerHost:
    """What the API gives a SIP or Wyoming listener: its services, settings, key and quotas."""

    def __init__(
        self,
        table: str,
        services: Services,
        connections: Connections,
        sidebands: SidebandRouter,
        tasks: set[asyncio.Task[Any]],
    ) -> None:
        """`tasks` are the requests that a shutdown or a reload waits for."""
        self.table = table
        self.services = services
        """Replaced by each reload."""
        self.connections, self.sidebands = connections, sidebands
        self.draining = False
        self._tasks = tasks
        self._has_refused = False

    @property
    def settings(self) -> Any:
        """Its table of the configuration, a `Listener`."""
        return getattr(self.services.config, self.table)

    def admits(self, peer: str) -> bool:
        """Whether to take a new connection or call from that IP address."""
        if self.settings.admits(peer):
            return not self.draining
        level, self._has_refused = logging.DEBUG if self._has_refused else logging.WARNING, True
        logger.log(level, "Refused %s. If it is yours, add it to `%s.allowed_networks`.", peer, self.table)
        return False

    def context(self) -> RequestContext:
        """A new request, made as the listener's key."""
        keys = {key.name: key for key in read_keys(self.services.config).values()}
        key = keys[self.settings.key] if keys else ANONYMOUS
        return RequestContext(self.services, f"req_{secrets.token_hex(12)}", key)

    @asynccontextmanager
    async def request(self, endpoint: str) -> AsyncIterator[ListenerRequest]:
        """Counts the block as one request or call. Whatever goes wrong in it comes out as an `ApiError`.

        Use `connections.guard` or `connections.watch` inside, to end it when its key is revoked or the server stops.
        """
        request = ListenerRequest(self.context())
        with self._recorded(request, endpoint):
            async with within_quota(request.context, {}):
                yield request

    @contextmanager
    def _recorded(self, request: ListenerRequest, endpoint: str) -> Iterator[None]:
        """Records the block as one request in the metrics, the trace and the log."""
        context, metrics, task = request.context, self.services.metrics, asyncio.current_task()
        span, outcome, code = Span("request", "SERVER"), "cancelled", None
        assert task
        self._tasks.add(task)
        current_request.set(context.request_id)
        current_span.set(span)
        try:
            yield
            outcome = request.outcome
        except ConnectionError:
            raise
        except Exception as error:
            explained = as_api_error(error, context.request_id)
            outcome, code = explained.outcome, explained.code
            raise explained from None
        finally:
            self._tasks.discard(task)
            taken_s = time.monotonic() - context.started
            metrics.requests.labels(request.model, endpoint, outcome).inc()
            metrics.key_requests.labels(context.key.name, outcome).inc()
            if outcome == "ok":
                metrics.duration.labels(request.model, endpoint).observe(taken_s)
            known: dict[str, Any] = {"key": context.key.name, "model": request.model, "code": code}
            span.end(outcome, endpoint, request_id=context.request_id, **known)
            details = fields(outcome=outcome, usage=context.usage or None, duration_ms=round(1e3 * taken_s, 1), **known)
            request_logger.info("%s", endpoint, extra=details)


StartListener = Callable[[ListenerHost], AbstractAsyncContextManager[object]]
"""Binds `host.settings.address` and serves while its block lasts. The block ends after the last request has."""
