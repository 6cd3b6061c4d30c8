"""The messages that are waiting to go to one client."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable

import msgspec

from gateway.errors import ApiError
from gateway.ids import new_id
from gateway.wire.common import Json

# A model's output pauses beyond this. What waits when the caller interrupts has to cross the link before the news.
MAX_WAITING_BYTES = 64_000

Transmit = Callable[[bytes], Awaitable[None]]
"""Sends one message, and waits while the connection has no room."""


class ClientStalled(Exception):
    """The client has stopped reading."""


def error_event(error: ApiError, client_event_id: str | None = None) -> Json:
    return {"type": "error", "error": error.envelope()["error"] | {"event_id": client_event_id}}


class Outbox:
    """The queue of messages to one client.

    Sending never waits, so a change of state and its events are one step. Whoever sends much awaits `drain`.
    """

    def __init__(self, transmit: Transmit, stalled_s: float) -> None:
        self._transmit, self._stalled_s = transmit, stalled_s
        self._messages: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._waiting_bytes = 0
        self._progress = asyncio.Event()
        self._event_ids = map(f"{new_id('event_')}{{:x}}".format, itertools.count())

    def encode(self, event: Json) -> bytes:
        """The event as a message, with an id of its own."""
        return msgspec.json.encode({"type": event["type"], "event_id": next(self._event_ids)} | event)

    def send(self, event: Json | bytes) -> None:
        message = event if isinstance(event, bytes) else self.encode(event)
        self._waiting_bytes += len(message)
        self._messages.put_nowait(message)

    async def drain(self, max_waiting_bytes: int = MAX_WAITING_BYTES) -> None:
        """Waits until no more than that is waiting to be sent."""
        while self._waiting_bytes > max_waiting_bytes:
            self._progress.clear()
            await self._progress.wait()

    async def deliver(self) -> None:
        """Sends the queued messages, until `close`. Raises `ClientStalled` if the client stops reading."""
        while (message := await self._messages.get()) is not None:
            try:
                async with asyncio.timeout(self._stalled_s):
                    await self._transmit(message)
            except TimeoutError:
                raise ClientStalled from None
            self._waiting_bytes -= len(message)
            self._progress.set()

    def close(self) -> None:
        self._messages.put_nowait(None)
