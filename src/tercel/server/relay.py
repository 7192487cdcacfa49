"""POST /relay, which the router uses: one engine `Request` in, its `Delta`s out as server-sent events."""

from collections.abc import Iterable

import msgspec

from tercel.core.errors import RequestError
from tercel.core.output import Delta
from tercel.core.request import Request
from tercel.engine.tracker import EngineUnavailable
from tercel.protocol.fields import Fields, Object
from tercel.protocol.requests import MAX_CHOICES, MAX_LABEL_LENGTH
from tercel.server.service import Service

RELAY_VERSION = 1  # raise it when `Request` or `Delta` changes; a router of another version then uses /generate


class RelayCall:
    stream = True

    def __init__(self, service: Service, fields: Fields) -> None:
        expected = fields.require("version", int), fields.require("numerics_fingerprint", str)
        if expected != (RELAY_VERSION, service.info.numerics_fingerprint):
            raise EngineUnavailable("this worker is not the one that the router's card describes")
        try:
            request = msgspec.convert(fields.require("request", Object), Request, str_keys=True)
        except msgspec.ValidationError as error:
            raise RequestError(f"request is invalid: {error}") from None
        grammar = request.sampling.grammar
        for name, value, most in (
            ("choice", request.choice, MAX_CHOICES - 1),
            ("rid's length", len(request.rid), MAX_LABEL_LENGTH),
            ("cache_salt's length", len(request.cache_salt), 3 * MAX_LABEL_LENGTH),  # with extra_key joined to it
            ("grammar's after_token", (grammar and grammar.after_token) or 0, service.info.vocab_size - 1),
        ):
            if not 0 <= value <= most:
                raise RequestError(f"the request's {name} must be from 0 to {most}")
        service.info.check(request)
        self.requests = [request]

    def push(self, deltas: Iterable[Delta]) -> list[Object]:
        return [msgspec.to_builtins(delta) for delta in deltas]

    def last_chunks(self) -> list[Object]:
        return []

    def result(self) -> None:
        """Never asked for: a relay always streams."""
