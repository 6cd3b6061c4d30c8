"""Stored responses. They expire, a tenant's oldest give way to its newest, and all may be lost with Redis."""

import re

import msgspec

from gateway.broker.base import Broker
from gateway.config import Responses
from gateway.wire.common import Json

_ID = re.compile(r"resp_[0-9a-f]{24}")


class StoredResponse(msgspec.Struct):
    """A response of the Responses API, kept so that a later one can follow it."""

    response: Json
    input: list[Json]
    """All that it answered, earlier turns included, so that it outlives the responses that it follows."""


class ResponseStore:
    """One tenant's stored responses, in the broker."""

    def __init__(self, broker: Broker, settings: Responses, tenant: str) -> None:
        self._broker = broker
        self._settings = settings
        self._tenant = tenant

    async def get(self, id: str) -> StoredResponse | None:
        found = await self._broker.get(self._key(id)) if self._settings.store and _ID.fullmatch(id) else None
        return msgspec.json.decode(found, type=StoredResponse) if found else None

    async def put(self, id: str, encoded: bytes) -> None:
        lifetime_s, max_bytes = self._settings.lifetime_s, int(self._settings.tenant_mb * 1e6)
        await self._broker.put_within(self._key("all"), self._key(id), encoded, lifetime_s, max_bytes)

    async def delete(self, id: str) -> bool:
        return bool(_ID.fullmatch(id)) and await self._broker.delete(self._key(id))

    def _key(self, id: str) -> str:
        return f"response:{self._tenant}:{id}"
