"""Client secrets: keys that a browser may hold, because they expire and open only one kind of call."""

import secrets

import msgspec

from gateway.config.keys import digest
from gateway.errors import ApiError
from gateway.pipelines.context import RequestContext, Services
from gateway.realtime.core.session import Session, Settings
from gateway.wire.realtime import Lock, SecretRequest

PREFIX = "ek_"

# A secret stays in the broker's memory for up to two hours.
_MAX_BYTES = 1_000_000


class Grant(msgspec.Struct):
    """What a client secret allows."""

    id: str
    key_sha256: str
    settings: Settings
    lasts_s: int
    locks: list[Lock]
    max_calls: int | None

    def check_change(self, before: Session, after: Session) -> None:
        """Raises if the secret's holder may not make this change to a session."""
        if before.settings.type != after.settings.type:
            message = f"This client secret opens only a {before.settings.type} session."
            raise ApiError(message, "secret_not_allowed", status=403, param="session.type")
        for lock in self.locks:
            if _lockable_values(before)[lock] != _lockable_values(after)[lock]:
                self.check_unlocked(lock)

    def check_unlocked(self, lock: Lock) -> None:
        """Raises if the secret locks that setting."""
        if lock in self.locks:
            message = f"This client secret may not change the session's {lock}."
            raise ApiError(message, "secret_not_allowed", status=403, param=f"session.{lock}")

    async def count_call(self, context: RequestContext) -> None:
        """Counts one more call against the secret.

        Raises if the secret has opened all the calls that it may, over all API processes.
        """
        if self.max_calls:
            verdict, _ = await context.services.broker.admit(
                self.id, context.request_id, cost_s=0, permits=self.max_calls, ttl_s=self.lasts_s
            )
            if verdict == "full":
                message = f"This client secret has opened its limit of {self.max_calls} calls."
                raise ApiError(message, "invalid_api_key", status=401)


def _lockable_values(session: Session) -> dict[Lock, object]:
    """The session's value for each setting that a secret can lock."""
    return {
        "model": (session.model, session.transcriber),
        "instructions": session.instructions,
        "tools": session.settings.tools,
        "voice": session.settings.voice,
    }


async def issue(context: RequestContext, session: Session, request: SecretRequest) -> str:
    """Makes a client secret, and stores what it allows until it expires."""
    secret, lasts_s = PREFIX + secrets.token_hex(24), request.expires_after.seconds
    settings = session.settings
    grant = msgspec.json.encode(
        Grant(_key(secret), context.key.sha256, settings, lasts_s, request.lock, request.max_calls)
    )
    if len(grant) > _MAX_BYTES:
        message = f"The session is larger than the limit of {_MAX_BYTES / 1e6:g} MB for a client secret."
        raise ApiError(message, "limit_exceeded", param="session")
    await context.services.broker.put(_key(secret), grant, lasts_s)
    return secret


async def redeem(services: Services, secret: str) -> Grant:
    """What a client secret allows. Raises a 401 if it is unknown or has expired."""
    grant = await services.broker.get(_key(secret))
    if grant is None:
        raise ApiError("The client secret is not valid, or has expired.", "invalid_api_key", status=401)
    return msgspec.json.decode(grant, type=Grant)


def _key(secret: str) -> str:
    """A secret's key in the broker. It is a digest, so that reading the broker does not give anyone a secret."""
    return f"secret:{digest(secret)}"
