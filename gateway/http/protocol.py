"""Two things that uvicorn's HTTP protocol lacks, and has no setting for."""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


def http_protocol(header_timeout_s: float) -> type[asyncio.Protocol]:
    class HttpProtocol(HttpToolsProtocol):
        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._await_headers()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_waiting()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            """The parser ends a request at its headers if it offers an upgrade, as Java's client does to h2c.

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
            self._stop_waiting()
            if not self._offers_upgrade():
                super().on_headers_complete()

        def on_message_complete(self) -> None:
            if not self._offers_upgrade():
                super().on_message_complete()

        def _offers_upgrade(self) -> bool:
            return self.parser.should_upgrade() and bool(self._get_upgrade()) and not self._should_upgrade()

        def _await_headers(self) -> None:
            """A client that sends none, or a byte at a time, would otherwise keep its connection for ever."""
            self._timer = self._timer or self.loop.call_later(header_timeout_s, self.transport.close)

        def _stop_waiting(self) -> None:
            if self._timer:
                self._timer.cancel()
            self._timer = None

    return HttpProtocol
