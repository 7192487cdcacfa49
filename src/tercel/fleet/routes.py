"""The router's routes: the server's, with headers that say where a request went, and a few of its own."""

import ipaddress
from collections.abc import Awaitable, Callable
from dataclasses import asdict

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tercel.core.version import __version__
from tercel.engine.tracker import EngineUnavailable
from tercel.fleet.client import on_departure
from tercel.fleet.config import worker_url
from tercel.fleet.journey import Journey
from tercel.fleet.members import Fleet
from tercel.fleet.metrics import FleetMetrics
from tercel.server.routes import HEALTH_PATHS, Routes
from tercel.server.wire import json_response, read_body

_READ = ("GET", "HEAD")


class FleetRoutes(Routes):
    def __init__(self, fleet: Fleet) -> None:
        super().__init__()
        self._fleet = fleet
        self._own: dict[tuple[str, str], Callable[[Request], Awaitable[Response]]] = {
            # Not POST, which a web page could send to a router on its reader's machine.
            **{(method, "/workers"): self._workers for method in (*_READ, "PUT", "DELETE")},
            **{(method, "/metrics"): self._metrics for method in _READ},
            **{(method, path): self._server_info for method in _READ for path in ("/server_info", "/get_server_info")},
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if handler := self._own.get(route := (scope["method"], scope["path"])):
            scope["matched"] = route
            await (await handler(Request(scope, receive)))(scope, receive, send)
            return
        if scope["path"] == "/workers":
            raise HTTPException(405, "/workers takes GET, PUT or DELETE", {"Allow": "GET, HEAD, PUT, DELETE"})
        if scope["path"] in HEALTH_PATHS and not self._fleet.ready(self._fleet.model):
            raise EngineUnavailable("no worker is ready")  # these need no key, so they name no worker
        if self.service is None and not self._fleet.ready(self._fleet.model):
            raise EngineUnavailable(self._fleet.why_none())
        journeys: list[Journey] = []

        async def send_with_placement(message: Message) -> None:
            if message["type"] == "http.response.start" and journeys and (booking := journeys[0].booking):
                placement = {b"x-tercel-worker": booking.rank.url, b"x-tercel-overlap-tokens": str(booking.overlap)}
                added = [(name, value.encode()) for name, value in placement.items()]
                message = {**message, "headers": [*message["headers"], *added]}
            await send(message)

        token = on_departure.set(journeys.append)
        try:
            await super().__call__(scope, receive, send_with_placement)
        finally:
            on_departure.reset(token)

    async def _workers(self, request: Request) -> Response:
        if request.method not in _READ:
            # Whoever adds a worker gets to read other people's prompts, which the clients' key must not allow.
            if request.client is None or not ipaddress.ip_address(request.client.host).is_loopback:
                raise HTTPException(403, "workers can be added and removed only from the router's own machine")
            url = worker_url(await read_body(request, self._fleet.config, lambda fields: fields.require("url", str)))
            if request.method == "PUT":
                self._fleet.add(url)
            elif url in self._fleet.workers:
                self._fleet.remove(url)
            else:
                raise HTTPException(404, f"there is no worker {url}")
        return json_response({"workers": self._fleet.describe()})

    async def _metrics(self, _: Request) -> Response:
        text = (self.service.metrics.render() if self.service else b"") + generate_latest(FleetMetrics(self._fleet))
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _server_info(self, _: Request) -> Response:
        """What all ready workers say alike, under the router's own flags."""
        fleet = self._fleet
        reports = [worker.server_info for worker, _ in fleet.ready(fleet.model)]
        if self.service is None or not reports:
            raise EngineUnavailable(fleet.why_none())
        report = {key: value for key, value in reports[0].items() if all(each.get(key) == value for each in reports)}
        report |= asdict(self.service.config)
        report |= {key: report[key] and "<redacted>" for key in ("api_key", "worker_api_key")}
        info = self.service.info
        chat_format = self.service.chat_format
        report |= {"tool_call_parser": chat_format.tool_call_parser, "reasoning_parser": chat_format.reasoning_parser}
        report |= {"max_req_len": info.room, "max_req_input_len": info.room - 1, "dp_size": len(reports)}
        report |= {"max_total_num_tokens": info.max_total_tokens, "version": __version__}
        report["internal_states"] = [state for each in reports for state in each.get("internal_states") or ()]
        return json_response(report | {"kv_events": None, "relay_version": None, "workers": fleet.describe()})
