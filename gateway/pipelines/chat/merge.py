"""Reads several streams at once."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TypeVar

T = TypeVar("T")


async def merge(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[tuple[int, T], None]:
    """Yields each item as it comes, with its stream's index. An error in one stream, or closing, ends them all.

    A stream is read only a little ahead of the consumer, so a client that stops reading still pauses the work.
    """
    if len(streams) == 1:
        async with aclosing(streams[0]):
            async for item in streams[0]:
                yield 0, item
        return
    queue: asyncio.Queue[tuple[int, T] | Exception | None] = asyncio.Queue(len(streams))

    async def pump(index: int, stream: AsyncGenerator[T, None]) -> None:
        """Copies one stream's items to the queue, and then its error or None."""
        try:
            async with aclosing(stream):
                async for item in stream:
                    await queue.put((index, item))
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    pumps = [asyncio.create_task(pump(index, stream)) for index, stream in enumerate(streams)]
    try:
        for _ in pumps:
            while (entry := await queue.get()) is not None:
                if isinstance(entry, Exception):
                    raise entry
                yield entry
    finally:
        for task in pumps:
            task.cancel()
