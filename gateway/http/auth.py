"""Who is asking: the API key, or the client secret, that a connection presents."""

from litestar.connection import ASGIConnection

from gateway.config.keys import ANONYMOUS, ApiKey, digest
from gateway.errors import ApiError
from gateway.http.middleware import record_of
from gateway.pipelines.context import RequestContext
from gateway.realtime import client_secrets


def bearer_key(connection: ASGIConnection) -> str | None:
    scheme, _, key = connection.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else None


def authenticate(connection: ASGIConnection) -> RequestContext:
    """The context of a request, as its API key.

    Raises a 401 unless the Authorization header holds a known key, or the server is open.
    """
    return authenticate_key(connection, bearer_key(connection))


async def authenticate_key_or_secret(
    connection: ASGIConnection, given: str | None
) -> tuple[RequestContext, client_secrets.Grant | None]:
    """Authenticates with an API key or a client secret.

    A client secret acts as the key that it was issued to, within the limits of its grant.
    """
    state = connection.app.state
    if not given or not given.startswith(client_secrets.PREFIX) or digest(given) in state.api_keys:
        return authenticate_key(connection, given), None
    grant = await client_secrets.redeem(state.services, given)
    key = (state.api_keys or {ANONYMOUS.sha256: ANONYMOUS}).get(grant.key_sha256)
    if key is None:
        raise ApiError(
            "The API key that this client secret came from is no longer valid.", "invalid_api_key", status=401
        )
    return _context(connection, key), grant


def authenticate_key(connection: ASGIConnection, given: str | None) -> RequestContext:
    """The context of a request that presents the key `given`. Raises a 401 unless it is known or the server is open."""
    keys: dict[str, ApiKey] = connection.app.state.api_keys
    key = keys.get(digest(given or "")) if keys else ANONYMOUS
    if key is None:
        problem = "The API key is not valid" if given else "No API key was given"
        raise ApiError(f"{problem}. Send one as `Authorization: Bearer KEY`.", "invalid_api_key", status=401)
    return _context(connection, key)


def _context(connection: ASGIConnection, key: ApiKey) -> RequestContext:
    """Makes a request's context, and notes its key for the log."""
    record = record_of(connection.scope)
    record.key = key.name
    return RequestContext(connection.app.state.services, record.id, key, usage=record.usage)
