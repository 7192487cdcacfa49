"""The ASGI application: Starlette's router over a list of routes, with 404s and 405s that say what was wrong."""

import re
from collections.abc import Awaitable, Callable, Sequence

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Match, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from tercel.engine.tracker import EngineUnavailable
from tercel.protocol.call import Framing
from tercel.protocol.openai.framing import OPENAI_FRAMING
from tercel.server.service import Service

GET = ("GET", "HEAD")
POST = ("POST",)
MATCHED = "tercel.matched"  # a key of the ASGI scope: the method and the pattern of the route that took the request


class ApiRoute(Route):
    """A route that takes exactly these methods, and whose errors are formatted by `framing`."""

    def __init__(
        self,
        path: str,
        methods: Sequence[str],
        handler: Callable[[Request], Awaitable[ASGIApp]],
        framing: Framing = OPENAI_FRAMING,
    ) -> None:
        super().__init__(path, handler, methods=methods)
        self.framing = framing
        self._methods = methods
        self.methods = set(methods)  # Starlette would add HEAD to GET, and a HEAD must not flush the cache
        # Starlette's pattern would take "/health\n" for "/health".
        self.path_regex = re.compile(self.path_regex.pattern.removesuffix("$") + r"\Z", re.DOTALL)

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] not in self._methods:
            allowed = ", ".join(self._methods)
            raise HTTPException(
                405, f"{self.path_format} takes {' or '.join(allowed.rsplit(', ', 1))}", {"Allow": allowed}
            )
        scope[MATCHED] = (scope["method"], self.path_format)
        await super().handle(scope, receive, send)


class App:
    """Routes each request. Errors are raised, for `ErrorMiddleware` to answer."""

    def __init__(self, routes: Sequence[ApiRoute]) -> None:
        self.service: Service | None = None  # the port is open, and answers 503, while the model loads
        self._routes = routes
        self._router = Router(routes, redirect_slashes=False, default=_not_found)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self
        await self._router(scope, receive, send)

    def loaded_service(self) -> Service:
        if self.service is None:
            raise EngineUnavailable("the model is still loading")
        return self.service

    def framing_for(self, scope: Scope) -> Framing:
        """The framing for this request's errors: that of the route at its path, or OpenAI's if there is no route."""
        matching = (route for route in self._routes if route.matches(scope)[0] is not Match.NONE)
        return next((route.framing for route in matching), OPENAI_FRAMING)


def service_of(request: Request) -> Service:
    """The service behind a request's application. Raises `EngineUnavailable` until the model has loaded."""
    app: App = request.app
    return app.loaded_service()


async def _not_found(scope: Scope, _: Receive, __: Send) -> None:
    raise HTTPException(404, f"there is no route {scope['path'][:200]}")
