"""Which web pages may use the server. Without keys, any page that its user opens could otherwise do so."""

import re

from gateway.config import Access
from gateway.errors import ApiError, quoted

Headers = dict[str, str]

# DNS rebinding needs a name that a stranger's DNS answers for, which none of these is.
_OWN_HOSTS = re.compile(r"[\d.]+|\[[\da-f:.]+\]|(.+\.)?localhost|host\.(docker|containers)\.internal")
_PORT = re.compile(r":\d*$")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
# /metrics needs no key, so no other origin may read it.
_SHARED_PATHS = ("/v1/", "/health", "/ready")
_EXPOSED = (
    "location, retry-after, x-gateway-model, x-ratelimit-limit-requests, x-ratelimit-remaining-requests, "
    "x-ratelimit-reset-requests, x-request-id"
)


class OriginPolicy:
    """Decides which web pages and host names may reach the server."""

    def __init__(self, settings: Access, *, has_keys: bool, on_loopback: bool) -> None:
        default = ["*"] if has_keys else []
        self._origins = set(map(_as_browsers_send, default if settings.origins is None else settings.origins))
        self._hosts = {_host_name(host) for host in settings.hosts}
        # On a network the server has names that it cannot know, unless it is told them.
        self._checks_host = not has_keys and (on_loopback or bool(settings.hosts))

    def check(self, request: Headers) -> None:
        """Raises a 403 for a page that is not allowed. Other clients send neither Origin nor Sec-Fetch-Site."""
        host, origin = request.get("host", "").lower(), request.get("origin")
        name = _host_name(host)
        if self._checks_host and name and name not in self._hosts and not _OWN_HOSTS.fullmatch(name):
            message = f"This server has no API key, so it does not answer to {quoted(name)}. Add it to `access.hosts`."
            raise ApiError(message, "host_not_allowed", status=403)
        site = request.get("sec-fetch-site", "none")
        if origin is None:
            # A picture, script or frame on another site's page. A link to the playground is no such use.
            foreign = site in ("cross-site", "same-site") and request.get("sec-fetch-dest") != "document"
        else:
            # The scheme may differ behind a proxy that ends TLS.
            foreign = site != "same-origin" and origin.lower().partition("://")[2] != host
        if foreign and not self._allows(origin or ""):
            page = f"A page from {quoted(origin)}" if origin else "A page from another origin"
            message = f"{page} may not use this server. Add its origin to `access.origins`."
            raise ApiError(message, "origin_not_allowed", status=403)

    def reply_headers(self, request: Headers, path: str) -> Headers:
        """The CORS headers that let an allowed page read a reply.

        No cookies are involved: a page must send a key itself.
        """
        origin = request.get("origin")
        if origin is None or not self._allows(origin) or not path.startswith(_SHARED_PATHS):
            return {"vary": "origin"}
        allowed = "*" if "*" in self._origins else origin
        return {"vary": "origin", "access-control-allow-origin": allowed, "access-control-expose-headers": _EXPOSED}

    def _allows(self, origin: str) -> bool:
        return "*" in self._origins or origin.lower() in self._origins


def preflight_headers(request: Headers) -> Headers:
    return {
        "access-control-allow-methods": "GET, POST, DELETE",
        # SDKs add headers of their own, and a wildcard would not cover Authorization.
        "access-control-allow-headers": request.get("access-control-request-headers", "authorization"),
        "access-control-allow-private-network": "true",
        "access-control-max-age": "7200",
    }


def _host_name(host: str) -> str:
    """A Host header's name, in small letters and without its port."""
    return _PORT.sub("", host.lower()).removesuffix(".")


def _as_browsers_send(origin: str) -> str:
    """An origin as a browser writes it: in small letters, with no default port or last slash."""
    origin = origin.lower().removesuffix("/")
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))
