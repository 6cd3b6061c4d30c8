"""Runs the API on a socket."""

import asyncio
import gc
import logging
import socket
from collections.abc import Collection, Mapping
from contextlib import AsyncExitStack
from ipaddress import ip_address

import uvicorn

from gateway.config import Config
from gateway.config.keys import read_keys
from gateway.errors import SetupError
from gateway.http.app import App, Routes
from gateway.http.listeners import ListenerHost, StartListener
from gateway.http.uvicorn_internals import DrainingServer, http_protocol
from gateway.pipelines.context import Services
from gateway.realtime import webhooks

_BACKLOG = 4096
# Longer than clients and load balancers keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE_S = 75
# The kernel would hold megabytes, and take no more until a third had gone: a listener at playing speed looks stalled.
_UNSENT_BYTES = 1 << 16

logger = logging.getLogger(__name__)


def listen(config: Config, host: str, port: int, *, allow_anonymous: bool) -> socket.socket:
    """Opens the API's socket. It is done before any model loads, so that a port in use is reported at once."""
    _check_listeners(config)
    try:
        family, _, _, _, address = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[0]
        _check_guarded(config, str(address[0]), allow_anonymous)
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


def _check_guarded(config: Config, address: str, allow_anonymous: bool) -> None:
    """Raises if the server would be open to the network with no API key, unless that was asked for."""
    if not (read_keys(config) or ip_address(address).is_loopback or allow_anonymous):
        raise SetupError(
            f"Anyone who can reach {address} could use this server. Set GATEWAY_API_KEYS, add `keys` to the "
            "configuration, or pass --allow-anonymous."
        )


def _check_listeners(config: Config) -> None:
    """Raises if a webhook lacks its secret, or a listener names no valid key."""
    webhooks.check_secret(config)
    for table, settings in config.listeners().items():
        settings.check_key(table, [key.name for key in read_keys(config).values()])


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class ApiServer:
    """The API process's server: HTTP on one socket, and the SIP and Wyoming listeners if they are on."""

    def __init__(
        self, services: Services, routes: Routes, listener: socket.socket, protocols: Mapping[str, StartListener]
    ) -> None:
        """`protocols` start the other listeners, by their tables in the configuration."""
        self.services, config = services, services.config
        self._listener = listener
        self._retired: frozenset[str] = frozenset()
        self._app = App(services, routes, on_loopback=ip_address(listener.getsockname()[0]).is_loopback)
        self.state = self._app.state
        self._server = DrainingServer(
            uvicorn.Config(
                self._app,
                http=http_protocol(config.limits.stalled_client_s),
                ws="websockets-sansio",
                # Above the limit, so that a message just over it gets an error event rather than a closed socket.
                ws_max_size=int(2 * config.limits.realtime_message_mib * 2**20) + 2**16,
                ws_per_message_deflate=False,
                # A client may be too busy to answer pings. One that has vanished leaves them unacknowledged by TCP.
                ws_ping_timeout=None,
                lifespan="off",
                log_config=None,
                access_log=False,
                server_header=False,
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_S,
                timeout_graceful_shutdown=1,
            ),
            config.queue.drain_s,
            self._app.connections.close,
        )
        self._protocols = protocols
        shared = services, self._app.connections, self._app.sidebands, self._server.server_state.tasks
        self._hosts = [ListenerHost(table, *shared) for table in config.listeners()]

    async def run(self, drain: asyncio.Event) -> None:
        """Serves until `drain` is set, then takes no more requests and finishes those it has."""
        async with self.services.running(), AsyncExitStack() as listeners:
            for host in self._hosts:
                try:
                    await listeners.enter_async_context(self._protocols[host.table](host))
                except OSError as error:
                    address = host.settings.listen
                    raise SetupError(f"Cannot listen on {address}: {error}. Change `{host.table}.listen`.") from None
            gc.freeze()
            logger.info("Listening on %s.", url_of(self._listener))
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._server.serve([self._listener]))
                    await drain.wait()
                    self._server.should_exit = True
                    for host in self._hosts:
                        host.draining = True
            finally:
                await self._server.stop()

    def check(self, config: Config) -> None:
        """Raises a `SetupError` if the new keys are bad, or would leave open a server that has had keys."""
        _check_listeners(config)
        if not read_keys(config) and read_keys(self.services.config):
            raise SetupError(
                "It has no keys, which would open the server to everyone. To revoke the last key, put another in its "
                "place. To run without keys, restart the server."
            )

    def reconfigure(self, config: Config, retiring: Collection[str] = ()) -> set[asyncio.Task[None]]:
        """Serves new requests with `config`.

        Returns the requests that are under way. Models in `retiring` are hidden, unless `config` serves them.
        """
        self.check(config)
        retired = self._retired.union(retiring).difference(config.serve)
        services = self.services.with_config(config, retired)
        if misconfiguration := services.registry.misconfiguration():
            raise SetupError(misconfiguration)
        self._app.use(services)
        for host in self._hosts:
            host.services = services
        self.services, self._retired = services, retired
        return self._server.requests
