"""The ASGI application: the routes, wrapped in what all replies have in common."""

from collections.abc import Sequence

from litestar import Litestar
from litestar.datastructures import State
from litestar.types import ASGIApp, ControllerRouterHandler

from gateway.config.keys import read_keys
from gateway.http.errors import error_response
from gateway.http.middleware import RequestContextMiddleware
from gateway.http.origins import OriginPolicy
from gateway.pipelines.context import Services
from gateway.realtime.sideband import SidebandRouter

Routes = Sequence[ControllerRouterHandler]


def create_app(services: Services, routes: Routes, *, on_loopback: bool = True) -> ASGIApp:
    """Serve it inside `services.running()`."""
    keys = read_keys(services.config)
    app = Litestar(
        routes,
        state=State({"services": services, "api_keys": keys, "sidebands": SidebandRouter(services)}),
        exception_handlers={Exception: error_response},
        request_max_body_size=int(services.config.limits.request_body_mb * 1e6),
        openapi_config=None,
        logging_config=None,
    )
    origins = OriginPolicy(services.config.access, has_keys=bool(keys), on_loopback=on_loopback)
    return RequestContextMiddleware(app, origins, services.metrics)
