"""Merges all that a call receives, when that is more than one socket: a media track, a data channel and sidebands."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal

from gateway.realtime.senders import Sender
from gateway.wire.common import Json
from gateway.wire.realtime import Samples

EndReason = Literal["close_requested", "expired", "remote_hangup", "connection_lost"]

# A data channel cannot be made to wait, so a client that gets this far ahead of its call is cut off.
_MAX_WAITING_BYTES = 64_000_000
_ENTRY_BYTES = 200


@dataclass(frozen=True)
class Command:
    """A client event, still as JSON."""

    data: bytes
    sender: Sender = field(default_factory=Sender)


@dataclass(frozen=True)
class Notice:
    """Something that happened in the call, for a dialect that has to act on it."""

    kind: str
    fields: Json


Entry = Command | Samples | Notice


class Inbox:
    def __init__(self) -> None:
        self.end_reason: EndReason | None = None
        self._entries: asyncio.Queue[Entry | None] = asyncio.Queue()
        self._waiting_bytes = 0

    def put(self, entry: Entry) -> None:
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            self.end("connection_lost")
        if self.end_reason is None:
            self._waiting_bytes += _size_bytes(entry)
            self._entries.put_nowait(entry)

    async def drain(self) -> None:
        """For a source that can wait."""
        await self._entries.join()

    def end(self, reason: EndReason) -> None:
        """The first reason holds. What is still waiting is dropped."""
        self.end_reason = self.end_reason or reason
        self._entries.put_nowait(None)

    async def __aiter__(self) -> AsyncIterator[Entry]:
        while (entry := await self._entries.get()) and self.end_reason is None:
            self._waiting_bytes -= _size_bytes(entry)
            self._entries.task_done()
            yield entry

    async def realtime_events(self) -> AsyncIterator[Command | Samples]:
        async for entry in self:
            if not isinstance(entry, Notice):
                yield entry


def _size_bytes(entry: Entry) -> int:
    return _ENTRY_BYTES + len(entry.data if isinstance(entry, Command) else getattr(entry, "pcm", b""))
