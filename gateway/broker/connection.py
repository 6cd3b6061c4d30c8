"""Connects to the Redis that a URL names, directly or through Sentinel, and follows it when it fails over."""

from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, ConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.exceptions import ReadOnlyError, RedisError

from gateway.errors import SetupError

_SENTINEL_PORT = 26379
_SENTINEL_TIMEOUT_S = 1


class _SentinelPool(SentinelConnectionPool, BlockingConnectionPool):  # type: ignore[misc]
    """Makes a command wait for a free connection, where the library's own would fail it."""


def connect(url: str) -> Redis:
    """A Redis client for the URL. It checks only the URL, and connects as commands need it to."""
    try:
        # A password with a bare `/`, `?` or `#` would be read as the host, which errors name.
        if not url.startswith("unix:") and "@" in url and "@" not in urlsplit(url).netloc:
            raise ValueError
        options: dict[str, Any] = {"max_connections": 128, "timeout": None, "socket_read_size": 1 << 18}
        # A primary that has become a replica ran nothing of the command. A new connection finds the new primary.
        options["retry"] = Retry(NoBackoff(), 1, supported_errors=(ReadOnlyError,))
        is_sentinel = urlsplit(url).scheme.endswith("+sentinel")
        pool = _sentinel_pool(url, options) if is_sentinel else BlockingConnectionPool.from_url(url, **options)
        # For this timeout redis-py uses `wait_for`, which on Python 3.11 can lose a cancellation.
        pool.connection_kwargs["socket_timeout"] = None
        pool.make_connection()
    except (ValueError, TypeError, RedisError):
        # The library's own message may quote the password.
        raise SetupError(
            "The Redis URL is not valid. Write redis://:PASSWORD@HOST:PORT, rediss:// for TLS, unix://PATH or "
            "redis+sentinel://:PASSWORD@HOST:PORT,HOST:PORT/NAME, with the password percent-encoded and only options "
            "that redis-py knows."
        ) from None
    return Redis.from_pool(pool)


def _sentinel_pool(url: str, options: dict[str, Any]) -> ConnectionPool:
    """A pool of connections to whichever primary the URL's Sentinels name."""
    parts = urlsplit(url)
    login, at, hosts = parts.netloc.rpartition("@")
    name, _, database = parts.path.strip("/").partition("/")
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not name or not all(address.hostname for address in addresses):
        raise ValueError
    given: dict[str, Any] = {**parse_url(f"redis://{login}{at}/{database}?{parts.query}")}
    given["ssl"] = parts.scheme == "rediss+sentinel"
    own = {key: given.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    own |= {key: value for key, value in given.items() if key.startswith("ssl")}
    own["max_connections"] = options["max_connections"]
    own |= dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _SENTINEL_TIMEOUT_S)
    sentinels = [(str(address.hostname), address.port or _SENTINEL_PORT) for address in addresses]
    return _SentinelPool(name, Sentinel(sentinels, sentinel_kwargs=own), **options | given)
