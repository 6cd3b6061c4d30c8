"""Client secrets: keys that a browser may hold, because they expire and open nothing but calls."""

import secrets

import msgspec

from gateway.config.keys import digest
from gateway.errors import ApiError
from gateway.pipelines.context import RequestContext, Services
from gateway.realtime.session import Session
from gateway.wire.common import Json

PREFIX = "ek_"

# A secret stays in the broker's memory for up to two hours.
_MAX_BYTES = 1_000_000


class Grant(msgspec.Struct):
    key_sha256: str
    settings: Json


async def issue(context: RequestContext, session: Session, lasts_s: int) -> str:
    grant = msgspec.json.encode(Grant(context.key.sha256, msgspec.to_builtins(session.settings)))
    if len(grant) > _MAX_BYTES:
        message = f"The session is larger than the limit of {_MAX_BYTES / 1e6:g} MB for a client secret."
        raise ApiError(message, "limit_exceeded", param="session")
    secret = PREFIX + secrets.token_hex(24)
    await context.services.broker.put(_key(secret), grant, lasts_s)
    return secret


async def redeem(services: Services, secret: str) -> Grant:
    grant = await services.broker.get(_key(secret))
    if grant is None:
        raise ApiError("The client secret is not valid, or has expired.", "invalid_api_key", status=401)
    return msgspec.json.decode(grant, type=Grant)


def _key(secret: str) -> str:
    """A digest, so that reading the broker does not give anyone a secret."""
    return f"secret:{digest(secret)}"
