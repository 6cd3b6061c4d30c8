"""What is done for every request, routed or not: it gets an id, its origin is checked, and its end is logged."""

import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, cast

import msgspec
from litestar.types import ASGIApp, Receive, Scope, Send

from gateway.errors import ApiError
from gateway.http.origins import OriginPolicy, preflight_headers
from gateway.http.unserved import no_route
from gateway.telemetry.logs import current_request, fields
from gateway.telemetry.metrics import ApiMetrics
from gateway.telemetry.traces import Span, current_span

# Asked for every few seconds, by machines.
_PROBES = ("/health", "/ready", "/metrics", "/playground/overview")
_STARTS = ("http.response.start", "websocket.accept", "websocket.http.response.start")

logger = logging.getLogger("gateway.requests")


@dataclass
class RequestRecord:
    """What is known of one request. Routes fill it in, and never with a client's own text."""

    id: str
    reply_headers: dict[str, str]
    send: Callable[[Any], Awaitable[None]]
    """The server's own, for a stream whose headers have gone. Every layer between would cost each chunk time."""
    started: float = field(default_factory=time.monotonic)
    status: int | None = None
    key: str = ""
    model: str = ""
    outcome: str = ""
    """Set by a request that makes models work, or by a call."""
    code: str | None = None
    usage: dict[str, dict[str, float]] = field(default_factory=dict)


def record_of(scope: Scope) -> RequestRecord:
    return scope["state"]["record"]


class RequestContextMiddleware:
    """Gives every request an id and a span, checks its origin, and logs its end."""

    def __init__(self, app: ASGIApp, origins: OriginPolicy, metrics: ApiMetrics) -> None:
        self._app = app
        self._origins = origins
        self._metrics = metrics
        self._explained: set[str | None] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        id = f"req_{secrets.token_hex(12)}"
        record = RequestRecord(id, {"x-request-id": id, **self._origins.reply_headers(headers, scope["path"])}, send)
        scope.setdefault("state", {})["record"] = record
        current_request.set(id)
        if scope.get("method") == "HEAD":
            # The server keeps the original, and so leaves the body out.
            scope = cast(Scope, {**scope, "method": "GET"})

        async def send_with_headers(message: Any) -> None:
            """Sends an ASGI message, adding the common headers to the one that starts the reply."""
            if message["type"] == "websocket.close" and record.status is None:
                # Routes accept a socket even to refuse it, so this is the router, and would be a bare 403.
                return await _refuse(scope, send_with_headers, no_route("GET", scope["path"]))
            if message["type"] in _STARTS:
                record.status = message.get("status", 101)
                added = [(name.encode(), value.encode("latin-1")) for name, value in record.reply_headers.items()]
                message["headers"] = [*message.get("headers", ()), *added]
            return await send(message)

        span = None if scope["path"] in _PROBES else Span("request", "SERVER", headers)
        current_span.set(span)
        try:
            await self._answer(scope, headers, receive, send_with_headers)
        finally:
            if span:
                name = f"{scope.get('method', 'WebSocket')} {scope.get('path_template') or '-'}"
                span.describe(_http_attributes(scope, record))
                known = {"request_id": id, "key": record.key, "model": record.model, "code": record.code}
                span.end(record.outcome, name, status=record.status, **known)
            self._report(scope, record)

    async def _answer(self, scope: Scope, headers: dict[str, str], receive: Receive, send: Send) -> None:
        """Refuses a page that is not allowed, answers a CORS preflight, and passes anything else to the routes."""
        record = record_of(scope)
        try:
            self._origins.check(headers)
        except ApiError as error:
            # A browser hides the body from the page, and from its own tools too if this is a preflight.
            record.reply_headers["x-gateway-error"] = error.message.encode("ascii", "backslashreplace").decode()
            if error.code not in self._explained:
                self._explained.add(error.code)
                setting = "access.hosts" if error.code == "host_not_allowed" else "access.origins"
                logger.warning("A browser was refused. If the page is yours, add it to `%s`.", setting)
            return await _refuse(scope, send, error)
        if scope.get("method") == "OPTIONS" and "access-control-request-method" in headers:
            record.reply_headers |= preflight_headers(headers)
            return await _reply(scope, send, 204, b"")
        return await self._app(scope, receive, send)

    def _report(self, scope: Scope, record: RequestRecord) -> None:
        """Counts a finished request against its key, and logs it."""
        if record.key and record.outcome:
            self._metrics.key_requests.labels(record.key, record.outcome).inc()
        # The route, since the path and its query are the client's text.
        route = scope.get("path_template")
        level = logging.DEBUG if route in _PROBES else logging.INFO
        if logger.isEnabledFor(level):
            details = fields(
                status=record.status,
                outcome=record.outcome,
                code=record.code,
                key=record.key,
                model=record.model,
                usage=record.usage or None,
                duration_ms=round(1000 * (time.monotonic() - record.started), 1),
            )
            logger.log(level, "%s %s", scope.get("method", "WebSocket"), route or "-", extra=details)


def _http_attributes(scope: Scope, record: RequestRecord) -> dict[str, str | int | None]:
    """A request's attributes for its span. The route stands in for the path, which is the client's text."""
    return {
        "http.request.method": str(scope.get("method", "GET")),
        "http.route": scope.get("path_template"),
        "http.response.status_code": record.status,
        "url.scheme": scope["scheme"],
        "network.protocol.version": scope["http_version"],
        "gen_ai.request.model": record.model,
    }


async def _refuse(scope: Scope, send: Any, error: ApiError) -> None:
    """Answers a request or a WebSocket handshake with an error."""
    record, body = record_of(scope), msgspec.json.encode(error.envelope())
    record.code = error.code
    record.reply_headers |= {"content-type": "application/json", "content-length": str(len(body))}
    await _reply(scope, send, error.status, body)


async def _reply(scope: Scope, send: Any, status: int, body: bytes) -> None:
    kind = "http.response" if scope["type"] == "http" else "websocket.http.response"
    await send({"type": f"{kind}.start", "status": status})
    await send({"type": f"{kind}.body", "body": body})
