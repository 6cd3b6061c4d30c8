"""Where custom voices are kept: the only data that lasts. Every later release must read these names and paths."""

import asyncio
import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from gateway.broker.redis import RedisBroker
from gateway.errors import ApiError
from gateway.storage.recordings import FolderRecordingStorage, RecordingStorage, RedisRecordingStorage

T = TypeVar("T")

_ADD = """
if redis.call('HLEN', KEYS[1]) >= tonumber(ARGV[4]) then return 0 end
redis.call('HSET', KEYS[2], ARGV[1], ARGV[3])
return redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
"""

_REMOVE = """
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HDEL', KEYS[2], ARGV[1])
"""

logger = logging.getLogger(__name__)


class VoiceStorage(ABC):
    """Keeps each tenant's custom voices.

    A voice is a small record and its audio. Tenants and ids are the server's own, never a client's text.
    """

    recordings: RecordingStorage
    """Calls' recordings, which are kept beside the voices."""

    @abstractmethod
    async def records(self, tenant: str) -> dict[str, bytes]:
        """The tenant's stored records, by voice id."""

    @abstractmethod
    async def audio(self, tenant: str, id: str) -> bytes:
        """A voice's PCM, or nothing if it is missing."""

    @abstractmethod
    async def add(self, tenant: str, id: str, record: bytes, audio: bytes, *, limit: int) -> bool:
        """Stores a voice whole or not at all. False if the tenant already has `limit`."""

    @abstractmethod
    async def remove(self, tenant: str, id: str) -> None: ...


class RedisVoiceStorage(VoiceStorage):
    def __init__(self, broker: RedisBroker) -> None:
        self._broker, self.recordings = broker, RedisRecordingStorage(broker)

    async def records(self, tenant: str) -> dict[str, bytes]:
        # A script's reply is a flat list in either version of Redis's protocol.
        flat = await self._broker.script("return redis.call('HGETALL', KEYS[1])", _keys(tenant))
        return {id.decode(errors="replace"): record for id, record in zip(flat[::2], flat[1::2], strict=True)}

    async def audio(self, tenant: str, id: str) -> bytes:
        return await self._broker.command("HGET", _keys(tenant)[1], id) or b""

    async def add(self, tenant: str, id: str, record: bytes, audio: bytes, *, limit: int) -> bool:
        return bool(await self._broker.script(_ADD, _keys(tenant), id, record, audio, limit))

    async def remove(self, tenant: str, id: str) -> None:
        await self._broker.script(_REMOVE, _keys(tenant), id)


class FolderVoiceStorage(VoiceStorage):
    """Keeps voices as files in the data folder. It creates nothing until a voice is added."""

    def __init__(self, data_dir: Path | None = None) -> None:
        default = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "omni-gateway")
        self._root = Path(os.path.expanduser(data_dir or default), "voices")
        self._adding = threading.Lock()
        self.recordings = FolderRecordingStorage(self._root.with_name("recordings"))

    async def records(self, tenant: str) -> dict[str, bytes]:
        return await self._run(lambda: {path.stem: _read(path) for path in self._record_paths(tenant)})

    async def audio(self, tenant: str, id: str) -> bytes:
        return await self._run(lambda: _read(self._folder(tenant) / f"{id}.pcm"))

    async def add(self, tenant: str, id: str, record: bytes, audio: bytes, *, limit: int) -> bool:
        folder = self._folder(tenant)

        def add() -> bool:
            with self._adding:
                if len(self._record_paths(tenant)) >= limit:
                    return False
                folder.mkdir(0o700, parents=True, exist_ok=True)
                # The voice exists from the moment that its record has its name.
                pcm, draft = folder / f"{id}.pcm", folder / f"{id}.draft"
                try:
                    _write(pcm, audio)
                    _write(draft, record)
                    draft.replace(folder / f"{id}.json")
                except OSError:
                    _unlink(pcm, draft)
                    raise
                _fsync_folder(folder)
                return True

        return await self._run(add)

    async def remove(self, tenant: str, id: str) -> None:
        folder = self._folder(tenant)
        await self._run(lambda: _unlink(folder / f"{id}.json", folder / f"{id}.pcm"))

    def _folder(self, tenant: str) -> Path:
        return self._root / _tenant_name(tenant)

    def _record_paths(self, tenant: str) -> list[Path]:
        try:
            return [path for path in self._folder(tenant).iterdir() if path.match("voice_*.json")]
        except FileNotFoundError:
            return []

    async def _run(self, work: Callable[[], T]) -> T:
        """Runs file work on a thread, and turns its failure into an error for the client."""
        try:
            return await asyncio.to_thread(work)
        except OSError as error:
            logger.error("Cannot keep voices in %s: %s. Check --data-dir.", self._root, error)
            message = f"The server cannot use its folder of voices: {error.strerror}."
            raise ApiError(message, "voice_store_failed", status=500) from None


def _tenant_name(tenant: str) -> str:
    """The tenant as it stands in a path or a key. A server without API keys has one, called "open"."""
    return tenant or "open"


def _keys(tenant: str) -> tuple[str, str]:
    """The Redis hashes of a tenant's voice records and of their audio."""
    return f"gateway:voices:{_tenant_name(tenant)}:records", f"gateway:voices:{_tenant_name(tenant)}:audio"


def _read(path: Path) -> bytes:
    """A file's bytes, or nothing if it cannot be read, so that it spoils only its own voice."""
    try:
        return path.read_bytes()
    except OSError as error:
        logger.warning("Cannot read a voice: %s", error)
        return b""


def _write(path: Path, content: bytes) -> None:
    with path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _unlink(*paths: Path) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def _fsync_folder(folder: Path) -> None:
    """Flushes a folder's entries, so that a power cut does not undo a renaming. Some file systems cannot."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
