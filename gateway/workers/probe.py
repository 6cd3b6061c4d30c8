"""A worker's own HTTP port: its metrics, and at /ready whether it serves all its models yet."""

import threading
from collections.abc import Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from gateway.errors import SetupError


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


def serve_probes(port: int, registry: CollectorRegistry, ready: threading.Event) -> None:
    """Serves /ready and the metrics on a background thread."""
    metrics = make_wsgi_app(registry)

    def app(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if environ["PATH_INFO"] != "/ready":
            return metrics(environ, start_response)
        is_ready = ready.is_set()
        start_response("200 OK" if is_ready else "503 Service Unavailable", [("content-type", "text/plain")])
        return [b"ready\n" if is_ready else b"loading\n"]

    try:
        server = make_server("0.0.0.0", port, app, ThreadingWSGIServer, _QuietHandler)
    except OSError as error:
        raise SetupError(f"Cannot serve metrics on port {port}: {error.strerror}.") from None
    threading.Thread(target=server.serve_forever, name="probes", daemon=True).start()
