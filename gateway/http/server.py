"""Runs the API on a socket."""

import asyncio
import gc
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway.config import Config
from gateway.config.keys import read_keys
from gateway.errors import SetupError
from gateway.http.app import Routes, create_app
from gateway.pipelines.context import Services

_BACKLOG = 4096
# Longer than clients and load balancers keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE_S = 75
# The kernel would hold megabytes, and take no more until a third had gone: a listener at playing speed looks stalled.
_UNSENT_BYTES = 1 << 16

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
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Closing a connection waits for its unsent bytes to leave, which is for ever if the client reads nothing.
            timeout_ms = min(2**31 - 1, int(2000 * config.limits.stalled_client_s))
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
        return listener
    except (OSError, UnicodeError) as error:
        raise SetupError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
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
                # A WebRTC call has a task, but no connection here.
                while connections or self.server_state.tasks:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        self.config.timeout_graceful_shutdown = 1
        await super().shutdown(sockets)


async def run_api(services: Services, routes: Routes, listener: socket.socket, drain: asyncio.Event) -> None:
    """Serves until `drain` is set, then takes no more requests and finishes those it has."""
    config = services.config
    server = _Server(
        uvicorn.Config(
            create_app(services, routes, on_loopback=ip_address(listener.getsockname()[0]).is_loopback),
            http="httptools",
            ws="websockets-sansio",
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
    )
    async with services.running(), asyncio.TaskGroup() as group:
        gc.freeze()
        logger.info("Listening on %s.", url_of(listener))
        group.create_task(server.serve([listener]))
        await drain.wait()
        server.should_exit = True
