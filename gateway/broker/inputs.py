"""Keeps a large conversation outside its jobs, so that it reaches the broker once however many jobs need it.

Each large file is a value of its own. It is sent as it is, since packing it would hold up the event loop.
"""

import asyncio
import secrets
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from gateway.broker.base import Broker
from gateway.broker.messages import Chat, Media

# Anything smaller is not worth a round trip of its own.
LARGE_BYTES = 1 << 18


def text_size(task: Chat) -> int:
    """Roughly how many characters the model has to read."""
    texts = [part for message in task.messages for part in message.parts if isinstance(part, str)]
    texts += [call.arguments for message in task.messages for call in message.tool_calls]
    return sum(map(len, texts)) + len(msgspec.msgpack.encode([task.tools, task.json_schema]))


def input_size(task: Chat) -> int:
    """Roughly the bytes of a chat task's text and files."""
    return text_size(task) + sum(len(file.data) for file in _files(task))


class StoredInput:
    """A task's messages, tools and schema in the broker, for as long as any of `users` needs them."""

    def __init__(self, broker: Broker, task: Chat, ttl_s: float) -> None:
        self.key = f"input:{secrets.token_hex(12)}"
        self.users: set[str] = set()
        self._broker, self._task = broker, task
        self._values = {f"{self.key}:{file.digest}": file.data for file in _files(task) if _is_large(file)}
        messages = [replace(message, parts=list(map(_without_data, message.parts))) for message in task.messages]
        self._values[self.key] = msgspec.msgpack.encode(Chat(messages, tools=task.tools, json_schema=task.json_schema))
        self._storing = asyncio.create_task(self._store(ttl_s))

    def holds(self, task: Chat) -> bool:
        """Whether this is the stored copy of that task's input."""
        own = self._task
        return task.messages is own.messages and task.tools is own.tools and task.json_schema is own.json_schema

    async def strip_from(self, task: Chat) -> Chat:
        """The task without the stored parts, once they are in the broker."""
        await asyncio.shield(self._storing)
        return replace(task, messages=[], tools=[], json_schema=None)

    async def delete(self) -> None:
        await asyncio.gather(self._storing, return_exceptions=True)
        for key in self._values:
            await self._broker.delete(key)

    async def _store(self, ttl_s: float) -> None:
        for key, value in self._values.items():
            await self._broker.put(key, value, ttl_s)


async def read_input(broker: Broker, key: str) -> Chat | None:
    """Fetches a stored input with its files. None if it is gone, as it is once its request has ended."""
    if (packed := await broker.get(key)) is None:
        return None
    stored = msgspec.msgpack.decode(packed, type=Chat)
    for file in _files(stored):
        if (data := file.data or await broker.get(f"{key}:{file.digest}")) is None:
            return None
        file.data = data
    return stored


def with_input(task: Chat, stored: Chat) -> Chat:
    """The task with its stored messages, tools and schema put back."""
    return replace(task, messages=stored.messages, tools=stored.tools, json_schema=stored.json_schema)


def _files(task: Chat) -> Iterator[Media]:
    return (part for message in task.messages for part in message.parts if isinstance(part, Media))


def _is_large(file: Media) -> bool:
    return len(file.data) >= LARGE_BYTES


def _without_data(part: str | Media) -> str | Media:
    """A message's part, emptied if it is a large file, which is stored apart."""
    return replace(part, data=b"") if isinstance(part, Media) and _is_large(part) else part
