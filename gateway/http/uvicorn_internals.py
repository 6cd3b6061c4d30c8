"""What uvicorn lacks and has no setting for. All use of its private parts is here."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from socket import socket
from typing import Any, cast

import httptools
import uvicorn
from litestar.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# How long clients have to read the error that ends what was still running at shutdown.
_FAREWELL_S = 2


class DrainingServer(uvicorn.Server):
    """A uvicorn server that, at shutdown, gives calls the same time to finish as requests.

    uvicorn alone would close them at once.
    """

    def __init__(self, config: uvicorn.Config, drain_s: float, stop_all: Callable[[], None]) -> None:
        """`stop_all` tells the clients of whatever outlasts `drain_s`."""
        super().__init__(config)
        self._drain_s = drain_s
        self._stop_all = stop_all

    @property
    def requests(self) -> set[asyncio.Task[None]]:
        """The tasks of the requests and calls under way."""
        return set(self.server_state.tasks)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Keeps uvicorn from taking over the signals, which the command handles itself."""
        yield

    async def stop(self, drain_s: float = 0) -> None:
        """Takes no more connections, waits for those under way, and then ends the rest with an error."""
        for server in getattr(self, "servers", ()):
            server.close()
        for http in [each for each in self.server_state.connections if isinstance(each, HttpToolsProtocol)]:
            http.shutdown()
        await self._wait_until_idle(drain_s)
        self._stop_all()
        await self._wait_until_idle(_FAREWELL_S)
        # A request ends more quietly if its client seems to have gone than if it is cancelled.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        if self.requests:
            await asyncio.wait(self.requests, timeout=1)

    async def shutdown(self, sockets: list[socket] | None = None) -> None:
        await self.stop(self._drain_s)
        await super().shutdown(sockets)

    async def _wait_until_idle(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                # A WebRTC call has a task, but no connection here.
                while self.server_state.connections or self.server_state.tasks:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)


def abandon_reply(scope: Scope) -> None:
    """Closes the connection of a reply that will not be finished. uvicorn would log that as the application's fault."""
    protocol: HttpToolsProtocol = cast(Any, scope)["extensions"]["protocol"]
    protocol.cycle.disconnected = True
    protocol.transport.close()


def http_protocol(header_timeout_s: float) -> type[asyncio.Protocol]:
    """uvicorn's HTTP protocol, with a time limit on headers, and with offers to upgrade to h2c ignored."""

    class HttpProtocol(HttpToolsProtocol):
        """One HTTP connection, which is closed if its headers are slow, and which ignores offers to upgrade to h2c."""

        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._await_headers()

        def connection_lost(self, exc: Exception | None) -> None:
            self._cancel_header_timer()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            """Parses more of a request.

            The parser ends a request at its headers if it offers an upgrade, as Java's client does to h2c.

            So the request is parsed again without the offer.
            """
            self._unset_keepalive_if_required()
            if self.cycle is None or self.cycle.response_complete:
                self._await_headers()
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")
            except httptools.HttpParserUpgrade as upgrade:
                if self._should_upgrade():
                    self.handle_websocket_upgrade()
                elif self._get_upgrade():
                    head = [b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)]
                    head += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
                    self.parser = httptools.HttpRequestParser(self)
                    self.data_received(b"\r\n".join([*head, b"", data[upgrade.args[0] :]]))

        def on_headers_complete(self) -> None:
            self._cancel_header_timer()
            cast(Any, self.scope)["extensions"] = {"protocol": self}
            if not self._offers_upgrade():
                super().on_headers_complete()

        def on_message_complete(self) -> None:
            if not self._offers_upgrade():
                super().on_message_complete()

        def _offers_upgrade(self) -> bool:
            """Whether the request offers to upgrade to something other than a WebSocket."""
            return self.parser.should_upgrade() and bool(self._get_upgrade()) and not self._should_upgrade()

        def _await_headers(self) -> None:
            """Starts the timer that closes the connection unless headers come.

            A client that sends none, or a byte at a time, would otherwise keep its connection for ever.
            """
            self._timer = self._timer or self.loop.call_later(header_timeout_s, self.transport.close)

        def _cancel_header_timer(self) -> None:
            if self._timer:
                self._timer.cancel()
            self._timer = None

    return HttpProtocol
