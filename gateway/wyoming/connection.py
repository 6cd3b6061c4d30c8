"""One client's events, read and written within the server's limits."""

import asyncio
from contextlib import suppress
from typing import Any, cast

from wyoming.error import Error
from wyoming.event import Event, Eventable, async_read_event, async_write_event
from wyoming.info import Describe
from wyoming.ping import Ping, Pong

from gateway.errors import ApiError
from gateway.http.listeners import ListenerHost
from gateway.wire.decoding import convert
from gateway.wyoming.info import describe

MAX_HEADER_BYTES = 1 << 20
_FAREWELL_S = 1


class Connection:
    """One Wyoming client's TCP connection."""

    def __init__(self, host: ListenerHost, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.host = host
        self.limits = host.services.config.limits
        self._reader = reader
        self._bounded = cast(Any, _BoundedReader(reader, self.limits.realtime_message_mib))
        self._writer = writer

    async def receive(self, timeout_s: float) -> Event:
        """The client's next event.

        Answers `describe` and `ping` on the way. Raises `ConnectionError` once the client has gone.
        """
        while True:
            event = await self._read(timeout_s)
            if Describe.is_type(event.type):
                await self.send(await describe(self.host.context()))
            elif Ping.is_type(event.type):
                await self.send(Pong(convert(event.data.get("text") or "", str) or None))
            else:
                return event

    async def send(self, message: Eventable) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        try:
            async with asyncio.timeout(self.limits.stalled_client_s):
                await async_write_event(message.event(), self._writer)
        except TimeoutError:
            self._writer.transport.abort()
            raise ConnectionAbortedError from None

    async def refuse(self, error: ApiError) -> None:
        """Sends an error and ends the connection, since that is the only sign of failure that Home Assistant heeds."""
        with suppress(OSError):
            async with asyncio.timeout(_FAREWELL_S):
                await self.send(Error(error.message, error.code))
                self._writer.write_eof()
                # Closing with input unread would reset the connection, and the client might never see the error.
                while await self._reader.read(MAX_HEADER_BYTES):
                    pass

    async def _read(self, timeout_s: float) -> Event:
        """Reads and checks one event."""
        try:
            async with asyncio.timeout(timeout_s):
                event = await async_read_event(self._bounded)
        except TimeoutError:
            raise ApiError(f"Nothing came for the limit of {timeout_s:g} s.", "request_timeout", status=408) from None
        except asyncio.IncompleteReadError:
            raise ConnectionResetError from None
        except (AttributeError, KeyError, TypeError, RecursionError):
            event = None
        if event is None and self._reader.at_eof():
            raise ConnectionResetError
        if event is None or not isinstance(event.type, str) or not isinstance(event.data or {}, dict):
            raise ApiError("That is not a Wyoming event, which starts with a line of JSON.", "invalid_event")
        event.data = event.data or {}
        return event


class _BoundedReader:
    """A stream reader that refuses a payload over the limit.

    The `wyoming` package would read as much as a header announces.
    """

    def __init__(self, reader: asyncio.StreamReader, max_mib: float) -> None:
        self.readline = reader.readline
        self._reader = reader
        self._max_mib = max_mib

    async def readexactly(self, size_bytes: int) -> bytes:
        if size_bytes > self._max_mib * 2**20:
            raise ApiError(f"The event is larger than the limit of {self._max_mib:g} MiB.", "request_too_large")
        return await self._reader.readexactly(size_bytes)
