"""The ASGI application: the routes, wrapped in what all replies have in common."""

from collections.abc import Sequence

from litestar import Litestar
from litestar.datastructures import State
from litestar.types import ControllerRouterHandler, Receive, Scope, Send

from gateway.config.keys import read_keys
from gateway.http.connections import Connections
from gateway.http.errors import error_response
from gateway.http.middleware import RequestContextMiddleware
from gateway.http.origins import OriginPolicy
from gateway.pipelines.context import Services
from gateway.realtime.sideband import SidebandRouter

Routes = Sequence[ControllerRouterHandler]


class App:
    """The ASGI application. Serve it inside `services.running()`."""

    def __init__(self, services: Services, routes: Routes, *, on_loopback: bool = True) -> None:
        self._on_loopback = on_loopback
        self.connections, self.sidebands = Connections(), SidebandRouter(services)
        self._routes = Litestar(
            routes,
            state=State({"sidebands": self.sidebands, "connections": self.connections}),
            exception_handlers={Exception: error_response},
            request_max_body_size=int(services.config.limits.request_body_mb * 1e6),
            openapi_config=None,
            logging_config=None,
        )
        self.state = self._routes.state
        self.use(services)

    def use(self, services: Services) -> None:
        """Serves new requests with `services`, and ends those under way whose key it has revoked."""
        keys = read_keys(services.config)
        origins = OriginPolicy(services.config.access, has_keys=bool(keys), on_loopback=self._on_loopback)
        self._routes.state.update(services=services, api_keys=keys)
        self.connections.use_keys(keys)
        self._outermost = RequestContextMiddleware(self._routes, origins, services.metrics)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._outermost(scope, receive, send)
