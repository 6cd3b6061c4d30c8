"""Where recordings of calls are kept until they expire: as Ogg Opus files, by tenant and by the call's id."""

import asyncio
import os
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from gateway.broker.redis import RedisBroker

# Each tenant has a set of its recordings' keys, which lasts as long as the last of them.
_PUT = """
redis.call('SET', KEYS[2], ARGV[1], 'PX', ARGV[2])
redis.call('SADD', KEYS[1], KEYS[2])
redis.call('PEXPIRE', KEYS[1], math.max(redis.call('PTTL', KEYS[1]), tonumber(ARGV[2])))
"""

_SIZE = """
local total = 0
for _, key in ipairs(redis.call('SMEMBERS', KEYS[1])) do
    local size = redis.call('STRLEN', key)
    if size == 0 then redis.call('SREM', KEYS[1], key) end
    total = total + size
end
return total
"""


class RecordingStorage(ABC):
    """Keeps calls' recordings until they expire. Tenants and ids must be the server's own, or be checked first."""

    @abstractmethod
    async def put(self, tenant: str, call_id: str, audio: bytes, lifetime_s: float) -> None: ...

    @abstractmethod
    async def get(self, tenant: str, call_id: str) -> bytes | None: ...

    @abstractmethod
    async def delete(self, tenant: str, call_id: str) -> bool: ...

    @abstractmethod
    async def size_bytes(self, tenant: str) -> int:
        """How much all of the tenant's recordings take."""

    async def delete_expired(self) -> None:  # noqa: B027
        pass


class RedisRecordingStorage(RecordingStorage):
    def __init__(self, broker: RedisBroker) -> None:
        self._broker = broker

    async def put(self, tenant: str, call_id: str, audio: bytes, lifetime_s: float) -> None:
        await self._broker.script(_PUT, [_key(tenant), _key(tenant, call_id)], audio, max(1, round(1000 * lifetime_s)))

    async def get(self, tenant: str, call_id: str) -> bytes | None:
        return await self._broker.command("GET", _key(tenant, call_id))

    async def delete(self, tenant: str, call_id: str) -> bool:
        return bool(await self._broker.command("DEL", _key(tenant, call_id)))

    async def size_bytes(self, tenant: str) -> int:
        return await self._broker.script(_SIZE, [_key(tenant)])


def _key(tenant: str, call_id: str = "") -> str:
    return f"gateway:recordings:{tenant}:{call_id}"


class FolderRecordingStorage(RecordingStorage):
    """Keeps recordings as files, each with a name that starts with the Unix time at which it expires."""

    def __init__(self, root: Path) -> None:
        self._root = root

    async def put(self, tenant: str, call_id: str, audio: bytes, lifetime_s: float) -> None:
        def write() -> None:
            (folder := self._root / f"tenant-{tenant}").mkdir(0o700, parents=True, exist_ok=True)
            draft = folder / f"{round(time.time() + lifetime_s)}-{call_id}.draft"
            draft.write_bytes(audio)
            os.replace(draft, draft.with_suffix(".ogg"))

        await asyncio.to_thread(write)

    async def get(self, tenant: str, call_id: str) -> bytes | None:
        with suppress(FileNotFoundError):
            for path in await asyncio.to_thread(self._find, tenant, call_id):
                return await asyncio.to_thread(path.read_bytes)
        return None

    async def delete(self, tenant: str, call_id: str) -> bool:
        return await asyncio.to_thread(lambda: _delete(self._find(tenant, call_id)))

    async def size_bytes(self, tenant: str) -> int:
        return await asyncio.to_thread(lambda: sum(map(_file_bytes, self._find(tenant, "*"))))

    async def delete_expired(self) -> None:
        await asyncio.to_thread(lambda: _delete(list(filter(_has_expired, self._root.glob("*/*-*")))))

    def _find(self, tenant: str, call_id: str) -> list[Path]:
        return [path for path in self._root.glob(f"tenant-{tenant}/*-{call_id}.ogg") if not _has_expired(path)]


def _has_expired(path: Path) -> bool:
    expiry = path.name.partition("-")[0]
    return expiry.isdecimal() and int(expiry) <= time.time()


def _file_bytes(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def _delete(paths: list[Path]) -> bool:
    """Deletes the files. False if there were none."""
    for path in paths:
        path.unlink(missing_ok=True)
    return bool(paths)
