"""Sorts out the data of a Redis that held both the queue and the voices, once the voices have one of their own.

Either of the two may be the old one. Every step can be repeated, so several API processes may do this at once.
"""

import asyncio
import logging
import re
import secrets
from collections.abc import AsyncIterator

from gateway.broker.base import BrokerError
from gateway.broker.redis import RedisBroker
from gateway.storage.recordings import RedisRecordingStorage

_RETRY_S = 1
_PROBE_MS = 60_000
_STORED_RESPONSE = re.compile(rb"gateway:\d+:(value|group|total):response:")

_CREATE = """
if redis.call('EXISTS', KEYS[1]) == 1 then return end
for index = 3, #ARGV do redis.call(ARGV[1], KEYS[1], ARGV[index]) end
redis.call('PEXPIRE', KEYS[1], ARGV[2])
"""

logger = logging.getLogger(__name__)


async def separate_stores(queue: RedisBroker, voices: RedisBroker) -> None:
    """Moves voices to their own Redis, and the queue's data out of it. Keeps trying until both answer."""
    has_warned = False
    while queue is not voices:
        try:
            if not await _is_same_database(queue, voices):
                await _move_voices(queue, voices)
                await _move_recordings(queue, voices)
                await _clear_queue_data(queue, voices)
            return
        except BrokerError as error:
            if not has_warned:
                logger.warning("Could not yet check that the custom voices are in their own Redis: %s", error)
            has_warned = True
            await asyncio.sleep(_RETRY_S)


async def _is_same_database(queue: RedisBroker, voices: RedisBroker) -> bool:
    """Whether the two URLs name one database, in which moving a key would delete it."""
    probe = f"gateway:probe:{secrets.token_hex(8)}"
    await queue.command("SET", probe, 1, "PX", _PROBE_MS)
    return bool(await voices.command("EXISTS", probe))


async def _move_voices(queue: RedisBroker, voices: RedisBroker) -> None:
    # A voice exists once it has a record, so its audio goes first.
    for part in ("audio", "records"):
        async for key in _keys(queue, f"gateway:voices:*:{part}"):
            for id in await queue.command("HKEYS", key):
                if (value := await queue.command("HGET", key, id)) is not None:
                    await voices.command("HSETNX", key, id, value)
                    await queue.command("HDEL", key, id)
            logger.info("Moved %s to the voices' Redis.", key.decode())


async def _move_recordings(queue: RedisBroker, voices: RedisBroker) -> None:
    async for key in _keys(queue, "gateway:recordings:*"):
        tenant, _, call_id = key.decode().removeprefix("gateway:recordings:").rpartition(":")
        if call_id and (audio := await queue.command("GET", key)) and (ttl_ms := await queue.command("PTTL", key)) > 0:
            await RedisRecordingStorage(voices).put(tenant, call_id, audio, ttl_ms / 1000)
        await queue.command("DEL", key)


async def _clear_queue_data(queue: RedisBroker, voices: RedisBroker) -> None:
    """Stored responses go to the queue's Redis. Rewriting the append-only file then takes old prompts off the disk."""
    found = False
    async for key in _keys(voices, "gateway:[0-9]*"):
        if _STORED_RESPONSE.match(key):
            await _copy(key, voices, queue)
        await voices.command("DEL", key)
        found = True
    if found and (await voices.command("INFO")).get("aof_enabled"):
        await voices.command("BGREWRITEAOF")


async def _copy(key: bytes, source: RedisBroker, target: RedisBroker) -> None:
    """Copies a key with its expiry.

    It goes by value, since a dump opens only in the same or a later release of Redis.
    """
    if b":group:" in key:
        write, values = "RPUSH", await source.command("LRANGE", key, 0, -1)
    else:
        write, values = "SET", [await source.command("GET", key)]
    if (ttl_ms := await source.command("PTTL", key)) > 0:
        await target.script(_CREATE, [key.decode()], write, ttl_ms, *values)


async def _keys(redis: RedisBroker, pattern: str) -> AsyncIterator[bytes]:
    cursor = None
    while cursor != 0:
        cursor, keys = await redis.command("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)
        for key in keys:
            yield key
