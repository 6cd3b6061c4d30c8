"""Custom voices: their stored form, and finding one by id or name."""

import asyncio
import hashlib
import secrets
import time
from dataclasses import dataclass
from typing import Literal

import msgspec

from gateway.broker.messages import Sample
from gateway.errors import ApiError, quoted
from gateway.storage.backends import VoiceStorage

FORMAT = 1


class _Versioned(msgspec.Struct):
    """The one field that a stored voice has in every format."""

    format: int


class VoiceRecord(_Versioned, omit_defaults=True):
    """What is stored about a custom voice, besides its audio.

    Every later release must open this. A new field has a default; any other change needs a new `FORMAT`.
    """

    name: str
    type: Literal["audio_sample", "prompt"]
    created_at: float
    sha256: str
    """Of the audio, which is 24 kHz mono 16-bit little-endian PCM."""
    consent: str | None = None
    prompt: str | None = None


@dataclass(frozen=True)
class VoiceListing:
    """One tenant's voices, by id."""

    records: dict[str, VoiceRecord]
    """Oldest first."""
    unreadable: dict[str, ApiError]

    def find(self, wanted: str) -> str | None:
        """The id of the voice with that id, or of the newest with that name, in any letter case."""
        wanted = wanted.strip().casefold()
        if wanted in self.unreadable:
            raise self.unreadable[wanted]
        by_name = {record.name.casefold(): id for id, record in self.records.items()}
        return wanted if wanted in self.records else by_name.get(wanted)


class CustomVoices:
    """Lists, adds and removes each tenant's custom voices, up to a limit."""

    def __init__(self, storage: VoiceStorage, limit: int) -> None:
        self._storage = storage
        self._limit = limit

    async def list(self, tenant: str) -> VoiceListing:
        opened = {id: _decode_record(id, stored) for id, stored in (await self._storage.records(tenant)).items()}
        records = [(id, record) for id, record in opened.items() if isinstance(record, VoiceRecord)]
        return VoiceListing(
            dict(sorted(records, key=lambda entry: entry[1].created_at)),
            {id: error for id, error in opened.items() if isinstance(error, ApiError)},
        )

    async def sample(self, tenant: str, id: str, record: VoiceRecord) -> Sample:
        """A voice's recording, checked against its record's hash."""
        sample = await asyncio.to_thread(as_sample, await self._storage.audio(tenant, id))
        if sample.digest != record.sha256:
            raise _damaged_error(id, "audio")
        return sample

    async def check_room(self, tenant: str) -> None:
        """Raises if the tenant has no room for another voice."""
        if len(await self._storage.records(tenant)) >= self._limit:
            raise self._limit_error()

    async def add(
        self, tenant: str, name: str, sample: Sample, *, consent: str | None, prompt: str | None
    ) -> tuple[str, VoiceRecord]:
        id = f"voice_{secrets.token_hex(12)}"
        record = VoiceRecord(
            FORMAT, name, "prompt" if prompt else "audio_sample", time.time(), sample.digest, consent, prompt
        )
        if not await self._storage.add(tenant, id, msgspec.json.encode(record), sample.pcm, limit=self._limit):
            raise self._limit_error()
        return id, record

    async def remove(self, tenant: str, id: str) -> bool:
        """Deletes a voice, even one that cannot be read. False if there is none with that id."""
        if found := id in await self._storage.records(tenant):
            await self._storage.remove(tenant, id)
        return found

    def _limit_error(self) -> ApiError:
        return ApiError(f"The limit of {self._limit} custom voices has been reached. Delete one.", "limit_exceeded")


def as_sample(pcm: bytes) -> Sample:
    return Sample(hashlib.sha256(pcm).hexdigest(), pcm)


def _decode_record(id: str, stored: bytes) -> VoiceRecord | ApiError:
    """A stored record, or the error that says why it cannot be read."""
    try:
        version = msgspec.json.decode(stored, type=_Versioned).format
        if version <= FORMAT:
            return msgspec.json.decode(stored, type=VoiceRecord)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return _damaged_error(id, "record")
    message = f"The voice {quoted(id)} is stored in format {version}, and this server reads up to {FORMAT}. Upgrade it."
    return ApiError(message, "voice_unreadable", status=500, param="voice")


def _damaged_error(id: str, part: str) -> ApiError:
    message = f"The stored {part} of the voice {quoted(id)} is damaged. Restore it from a backup, or delete the voice."
    return ApiError(message, "voice_unreadable", status=500, param="voice")
