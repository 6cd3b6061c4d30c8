"""Runs the API on a socket."""

import asyncio
import gc
import logging
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.protocol import OPEN

from gateway.config import Config
from gateway.config.keys import read_keys
from gateway.errors import SetupError
from gateway.http.app import Routes, create_app
from gateway.pipelines.context import Services

WRITE_NOW = "gateway.write_now"
_BACKLOG = 4096
# Longer than clients and load balancers keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE_S = 75
# The kernel would hold megabytes, and take no more until a third had gone: a listener at playing speed looks stalled.
_UNSENT_BYTES = 1 << 16
# uvicorn ticks ten times a second.
_TICKS_PER_SWEEP = 5
# The collector halts every stream for about a millisecond for each ten of them, and requests leave it next to nothing.
# So it runs while few are under way, and otherwise only after more new objects than the most streams would hold.
_TICKS_PER_COLLECTION = 50
_FEW_REQUESTS = 32
_MIN_NEW_OBJECTS, _MAX_NEW_OBJECTS = 1000, 300_000

logger = logging.getLogger(__name__)


def listen(config: Config, host: str, port: int, *, allow_anonymous: bool) -> socket.socket:
    """Binds before any model loads, so that a port in use is reported at once."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[0]
        if not (read_keys(config) or ip_address(address[0]).is_loopback or allow_anonymous):
            raise SetupError(
                f"Anyone who can reach {address[0]} could use this server. Set GATEWAY_API_KEYS, add `keys` to the "
                "configuration, or pass --allow-anonymous."
            )
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        return listener
    except (OSError, UnicodeError) as error:
        raise SetupError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Http(HttpToolsProtocol):
    def handle_websocket_upgrade(self) -> None:
        super().handle_websocket_upgrade()
        del self.parser  # It refers back to this object, which is now done with.


class _WebSocket(WebSocketsSansIOProtocol):
    """Lets a call write at once. Through ASGI, each event would first have to wake a task."""

    async def run_asgi(self) -> None:
        extensions: dict[str, Any] = self.scope["extensions"]
        extensions[WRITE_NOW] = self._write_now
        try:
            await super().run_asgi()
        finally:
            del extensions[WRITE_NOW]  # It refers back to this object.

    def _write_now(self, text: bytes) -> bool:
        if self.conn.state is not OPEN or not self.writable.is_set() or self.transport.is_closing():
            return False
        self.transport.write(text_frame(text))
        return True


def text_frame(text: bytes) -> bytes:
    """A whole, uncompressed message as a server sends it. The library's framing would slow a tick by a tenth."""
    size = len(text)
    if size < 126:
        return b"\x81%c%b" % (size, text)
    return (b"\x81\x7e" + size.to_bytes(2) if size < 1 << 16 else b"\x81\x7f" + size.to_bytes(8)) + text


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stalled_client_s: float) -> None:
        super().__init__(config)
        self._stalled_client_s = stalled_client_s
        self._unsent: dict[asyncio.Transport, tuple[int, float]] = {}
        """How many bytes wait for each client that is behind, and since when that number has not changed."""

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SWEEP == 0:
            self._drop_stalled()
        is_quiet = len(self.server_state.tasks) < _FEW_REQUESTS
        if counter % _TICKS_PER_COLLECTION == 0 and is_quiet and gc.get_count()[0] > _MIN_NEW_OBJECTS:
            gc.collect()
        return await super().on_tick(counter)

    def _drop_stalled(self) -> None:
        """Closing a connection waits for its unsent bytes to leave, which is for ever if the client reads nothing."""
        now, before, self._unsent = time.monotonic(), self._unsent, {}
        for transport in [connection.transport for connection in self.server_state.connections]:
            if size := transport.get_write_buffer_size():
                earlier_size, since = before.get(transport, (0, now))
                self._unsent[transport] = size, since if size == earlier_size else now
                if size == earlier_size and transport.is_closing() and now - since > self._stalled_client_s:
                    transport.abort()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Gives calls the same time to finish as requests. uvicorn alone would close them at once."""
        for server in self.servers:
            server.close()
        connections = self.server_state.connections
        for connection in [each for each in connections if isinstance(each, HttpToolsProtocol)]:
            connection.shutdown()
        with suppress(TimeoutError):
            async with asyncio.timeout(self.config.timeout_graceful_shutdown):
                while connections:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        self.config.timeout_graceful_shutdown = 1
        await super().shutdown(sockets)


async def run_api(services: Services, routes: Routes, listener: socket.socket, drain: asyncio.Event) -> None:
    """Serves until `drain` is set, then takes no more requests and finishes those it has."""
    config = services.config
    server = _Server(
        uvicorn.Config(
            create_app(services, routes, on_loopback=ip_address(listener.getsockname()[0]).is_loopback),
            http=_Http,
            ws=_WebSocket,
            # Above the limit, so that a message just over it gets an error event rather than a closed socket.
            ws_max_size=int(2 * config.limits.realtime_message_mib * 2**20) + 2**16,
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=round(config.queue.drain_s),
        ),
        config.limits.stalled_client_s,
    )
    async with services.running(), asyncio.TaskGroup() as group:
        gc.freeze()
        gc.set_threshold(_MAX_NEW_OBJECTS, 1, 1)
        logger.info("Listening on %s.", url_of(listener))
        group.create_task(server.serve([listener]))
        await drain.wait()
        server.should_exit = True
