"""The protocols that the API serves beside HTTP, by their tables in the configuration."""

from contextlib import AbstractAsyncContextManager
from importlib.util import find_spec

from gateway.errors import SetupError
from gateway.http.listeners import ListenerHost, StartListener
from gateway.wyoming.server import serve_wyoming


def _serve_sip(host: ListenerHost) -> AbstractAsyncContextManager[object]:
    if not find_spec("aiosipua"):
        raise SetupError("`sip.listen` needs the extra `sip`. Install it with: pip install 'omni-gateway[sip]'")
    from gateway.routes.phone import serve_sip

    return serve_sip(host)


LISTENERS: dict[str, StartListener] = {"sip": _serve_sip, "wyoming": serve_wyoming}
