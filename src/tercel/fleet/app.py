"""The router's application: the server's routes, with headers that say where a request went, and a few of its own."""

import ipaddress
from dataclasses import asdict

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tercel.core.version import __version__
from tercel.engine.tracker import EngineUnavailable
from tercel.fleet.client import on_routed
from tercel.fleet.config import worker_url
from tercel.fleet.members import Fleet
from tercel.fleet.metrics import FleetMetrics
from tercel.fleet.routed_request import RoutedRequest
from tercel.protocol.fields import WireStruct
from tercel.server.app import GET, ApiRoute, App
from tercel.server.bodies import json_response, read_body
from tercel.server.reports import parser_report
from tercel.server.routes import HEALTH_PATHS, ROUTES
from tercel.server.static import is_page


class WorkerBody(WireStruct):
    url: str


class FleetApp(App):
    def __init__(self, fleet: Fleet) -> None:
        own_routes = [
            # Not POST, which a web page could send to a router on its reader's machine.
            ApiRoute("/workers", (*GET, "PUT", "DELETE"), self._workers),
            ApiRoute("/metrics", GET, self._metrics),
            ApiRoute("/server_info", GET, self._server_info),
            ApiRoute("/get_server_info", GET, self._server_info),
        ]
        super().__init__([*own_routes, *ROUTES])  # of two routes with one path, the first wins
        self._fleet = fleet
        self._own_paths = {route.path for route in own_routes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in HEALTH_PATHS and not self._fleet.ready(self._fleet.model):
            raise EngineUnavailable("no worker is ready")  # these routes need no key, so they name no worker
        needs_model = scope["path"] not in self._own_paths and not is_page(scope["path"])
        if needs_model and self.service is None and not self._fleet.ready(self._fleet.model):
            raise EngineUnavailable(self._fleet.why_none())
        routed_requests: list[RoutedRequest] = []

        async def send_with_placement(message: Message) -> None:
            reservation = routed_requests[0].reservation if routed_requests else None
            if message["type"] == "http.response.start" and reservation:
                placement = [
                    (b"x-tercel-worker", reservation.cache.url.encode()),
                    (b"x-tercel-overlap-tokens", b"%d" % reservation.overlap),
                ]
                message = {**message, "headers": [*message["headers"], *placement]}
            await send(message)

        token = on_routed.set(routed_requests.append)
        try:
            await super().__call__(scope, receive, send_with_placement)
        finally:
            on_routed.reset(token)

    async def _workers(self, request: Request) -> Response:
        if request.method not in GET:
            # Whoever adds a worker gets to read other people's prompts, which the clients' key must not allow.
            if request.client is None or not ipaddress.ip_address(request.client.host).is_loopback:
                raise HTTPException(403, "workers can be added and removed only from the router's own machine")
            if "origin" in request.headers:  # CORS does not stop a page that has the router's own origin
                raise HTTPException(403, "a web page cannot add or remove workers, even from an allowed origin")
            body = await read_body(request, self._fleet.config, WorkerBody.read)
            url = worker_url(body.url)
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
        """The fields on which all ready workers agree, overridden by the router's own flags and limits."""
        fleet = self._fleet
        reports = [worker.server_info for worker, _ in fleet.ready(fleet.model)]
        if self.service is None or not reports:
            raise EngineUnavailable(fleet.why_none())
        report = {key: value for key, value in reports[0].items() if all(each.get(key) == value for each in reports)}
        report |= asdict(self.service.config)
        report |= {key: report[key] and "<redacted>" for key in ("api_key", "worker_api_key")}
        info = self.service.info
        report |= parser_report(self.service)
        report |= {"max_req_len": info.room, "max_req_input_len": info.room - 1, "dp_size": len(reports)}
        report |= {"max_total_num_tokens": info.max_total_tokens, "version": __version__}
        report["internal_states"] = [state for each in reports for state in each.get("internal_states") or ()]
        return json_response(report | {"kv_events": None, "relay_version": None, "workers": fleet.describe()})
