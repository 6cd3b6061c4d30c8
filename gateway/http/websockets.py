"""What the WebSocket routes share."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from urllib.parse import quote, unquote

from litestar import WebSocket
from litestar.exceptions import WebSocketDisconnect
from litestar.status_codes import WS_1000_NORMAL_CLOSURE, WS_1008_POLICY_VIOLATION, WS_1013_TRY_AGAIN_LATER

from gateway.errors import ApiError
from gateway.http.auth import bearer_key
from gateway.http.connections import Connections
from gateway.http.errors import explain
from gateway.http.middleware import record_of
from gateway.realtime.outbox import ClientStalled, Outbox, error_event
from gateway.wire.common import Json

ErrorEvent = Callable[[ApiError, str | None], Json]
"""Makes a protocol's error event, from the error and the id of the client's event that caused it."""

# Browsers cannot set headers on a WebSocket, so they offer their key as a subprotocol.
_KEY_PROTOCOL = "openai-insecure-api-key."
# A subprotocol's name cannot hold "/" or "=", so the playground offers its key percent-encoded.
_ENCODED_KEY_PROTOCOL = "percent-encoded-api-key."
_CLOSE_S = 1


class Socket:
    """A client's WebSocket, with its key, its record for the log, and ways to refuse and close it."""

    def __init__(self, connection: WebSocket) -> None:
        self.connection = connection
        self.record = record_of(connection.scope)
        self.connections: Connections = connection.app.state.connections
        self.subprotocols = list(connection.scope["subprotocols"])
        self.stalled_s: float = connection.app.state.services.config.limits.stalled_client_s

    @property
    def key(self) -> str | None:
        """The API key or client secret that the client gave, in a header or as a subprotocol."""
        offered = (name.removeprefix(_KEY_PROTOCOL) for name in self.subprotocols if name.startswith(_KEY_PROTOCOL))
        encoded = (name.partition(".")[2] for name in self.subprotocols if name.startswith(_ENCODED_KEY_PROTOCOL))
        return bearer_key(self.connection) or next(offered, None) or next(map(unquote, encoded), None)

    async def accept(self) -> None:
        if self.record.status is None:
            headers = {"x-gateway-model": quote(self.record.model, safe="/:@+")} if self.record.model else {}
            await self.connection.accept("realtime" if "realtime" in self.subprotocols else None, headers)

    async def messages(self) -> AsyncIterator[bytes]:
        while (message := await self.connection.receive())["type"] == "websocket.receive":
            yield message.get("bytes") or (message.get("text") or "").encode()

    async def transmit(self, message: bytes) -> None:
        try:
            await self.record.send({"type": "websocket.send", "text": message.decode()})
        except (OSError, RuntimeError):
            return  # The client has gone, or the server has closed on a bad frame. The reader notices.

    async def refuse(
        self, error: Exception, endpoint: str, as_event: ErrorEvent = error_event, event_id: str | None = None
    ) -> None:
        """Accepts the socket only to send an error event, and closes it.

        A browser cannot see why a handshake failed, and clients decide whether to retry by the error event.
        """
        failure = explain(self.connection, error)
        self.record.outcome = failure.outcome
        self.connection.app.state.services.metrics.requests.labels("", endpoint, failure.outcome).inc()
        await self.accept()
        outbox = Outbox(self.transmit, self.stalled_s)
        outbox.send(as_event(failure, event_id))
        outbox.close()
        with suppress(ClientStalled):
            await outbox.deliver()
        await self.close(failure)

    async def close(self, failure: ApiError | None = None) -> None:
        code = WS_1000_NORMAL_CLOSURE
        if failure:
            self.record.code = failure.code
            code = WS_1013_TRY_AGAIN_LATER if failure.retry_after_s else WS_1008_POLICY_VIOLATION
        with suppress(WebSocketDisconnect, OSError, TimeoutError):
            async with asyncio.timeout(_CLOSE_S):
                await self.connection.close(code)
