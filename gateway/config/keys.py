"""The API keys that a server accepts, and what each may do."""

import hashlib
import os
import re
from dataclasses import dataclass

from gateway.config import Config
from gateway.errors import SetupError

_TENANT_DIGITS = 32


@dataclass(frozen=True)
class ApiKey:
    """An API key's name, tenant and limits. The key itself is not kept."""

    name: str
    """What metrics and logs call it."""
    sha256: str = ""
    tenant: str = ""
    """Owns voices, audio ids and cache entries. Voices last, so the way that it is derived can never change."""
    models: list[str] | None = None
    requests_per_minute: int | None = None
    concurrency: int | None = None


ANONYMOUS = ApiKey("anonymous")


def digest(key: str) -> str:
    """A key's SHA-256.

    All that is kept of a key, so that none reaches Redis, and the time a lookup takes says nothing about them.
    """
    return hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()


def read_keys(config: Config) -> dict[str, ApiKey]:
    """The keys of GATEWAY_API_KEYS and of the configuration, by digest. With none, the server is open."""
    given = filter(None, map(str.strip, os.environ.get("GATEWAY_API_KEYS", "").split(",")))
    digests = dict.fromkeys(map(digest, given))
    from_environment = {each: ApiKey(f"env-{n}", each, each[:_TENANT_DIGITS]) for n, each in enumerate(digests, 1)}
    configured: dict[str, ApiKey] = {}
    for name, table in config.keys.items():
        key = ApiKey(
            name, table.sha256.lower(), table.tenant, table.models, table.requests_per_minute, table.concurrency
        )
        _check(key)
        if twin := configured.get(key.sha256):
            raise SetupError(f"`keys.{twin.name}` and `keys.{name}` have the same `sha256`.")
        if (twin := from_environment.get(key.sha256)) and twin.tenant != key.tenant:
            raise SetupError(
                f"`keys.{name}` is also in GATEWAY_API_KEYS, where it has another tenant. To keep its voices, set its "
                f"`tenant` to the first {_TENANT_DIGITS} digits of its `sha256`."
            )
        configured[key.sha256] = key
    return from_environment | configured


def _check(key: ApiKey) -> None:
    """Raises if a configured key's name, digest or tenant is malformed.

    No message repeats the digest, in case it is the key itself.
    """
    if not re.fullmatch(r"\w[\w.@-]{0,63}", key.name) or re.fullmatch(r"env-\d+", key.name):
        raise SetupError(f"A key cannot be named {key.name!r}. Use up to 64 letters, digits and `._@-`, and not env-N.")
    if not re.fullmatch(r"[0-9a-f]{64}", key.sha256):
        raise SetupError(f'`keys.{key.name}.sha256` must be the 64 hex digits from `printf %s "$KEY" | sha256sum`.')
    if key.sha256 in (digest(""), digest("\n")):
        raise SetupError(f"`keys.{key.name}.sha256` is the digest of an empty key.")
    # It names a folder, on file systems that may ignore letter case.
    if not re.fullmatch(r"[0-9a-z_-]{1,64}", key.tenant):
        raise SetupError(f"`keys.{key.name}.tenant` must be up to 64 small letters, digits, `_` and `-`.")
