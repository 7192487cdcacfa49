"""POST /relay, between a router and a Tercel worker: one engine `Request` in, and its `Delta`s out as a stream.

The router has already prepared the request, so this is the one format that starts after `ServedModel.prepare`.
"""

from collections.abc import Iterable
from typing import Self

import msgspec

from tercel.core.errors import InvariantError, RequestError
from tercel.core.output import Delta
from tercel.core.request import MAX_STOP_STRINGS, Request
from tercel.engine.tracker import EngineUnavailable
from tercel.protocol.budget import CallBudget
from tercel.protocol.call import HttpCall
from tercel.protocol.events import Event, Generation, Output
from tercel.protocol.fields import Object, WireStruct
from tercel.protocol.model import MAX_LABEL_LENGTH, ServedModel
from tercel.protocol.openai.framing import OPENAI_FRAMING
from tercel.protocol.request import MAX_CHOICES, Prompt

# Raise this when a field of `Request`, `Delta` or a struct inside them is removed, renamed, made required or given a
# new meaning. A router of another version then uses /generate. A new optional field keeps the version, because
# earlier releases ignore it: say in docs/compatibility.md what they do without it.
RELAY_VERSION = 1


class ExpectedWorker(WireStruct):
    """The worker that the router believes it is talking to. The body also has `RelayBody`'s field."""

    version: int
    numerics_fingerprint: str


class RelayBody(WireStruct):
    request: Object  # a `Request`, if the versions agree


class RelayCall(HttpCall):
    framing = OPENAI_FRAMING

    @classmethod
    def read(cls, model: ServedModel, values: Object) -> Self:
        if ExpectedWorker.read(values) != ExpectedWorker(RELAY_VERSION, model.info.numerics_fingerprint):
            raise EngineUnavailable("this worker is not the one that the router's card describes")
        try:
            request = msgspec.convert(RelayBody.read(values).request, Request, str_keys=True)
        except msgspec.ValidationError as error:
            raise RequestError(f"request is invalid: {error}") from None
        _check_limits(request, model.info.vocab_size)
        model.info.check(request)
        prompt = Prompt(request.prompt, request.sampling, logprobs=request.logprobs)
        CallBudget([prompt], model.info.room, model.max_call_tokens).admit(request, choices=1)
        return cls(Generation([Output(0, request)]), stream=True)

    def push(self, deltas: Iterable[Delta]) -> list[Object]:
        """Pass the deltas on as they are. The router parses and counts them."""
        return [msgspec.to_builtins(delta) for delta in deltas]

    def write(self, events: list[Event]) -> list[Object]:
        raise InvariantError("a relay makes no events")

    def result(self) -> Object:
        raise InvariantError("a relay always streams")


def relay_body(request: Request, numerics_fingerprint: str) -> Object:
    """The body that a router posts to /relay."""
    return {"version": RELAY_VERSION, "numerics_fingerprint": numerics_fingerprint, "request": request}


def read_relayed(chunk: Object) -> Delta:
    """Decode a chunk of a /relay stream, for the router."""
    return msgspec.convert(chunk, Delta)


def _check_limits(request: Request, vocab_size: int) -> None:
    """Apply the limits that the other wire formats enforce while they read a body, a step that /relay skips."""
    grammar = request.sampling.grammar
    marks = request.sampling.stop_after
    for name, value, most in (
        ("choice", request.choice, MAX_CHOICES - 1),
        ("rid's length", len(request.rid), MAX_LABEL_LENGTH),
        ("call's length", len(request.call), MAX_LABEL_LENGTH),
        ("number of reasoning marks", len(marks.ends) if marks else 0, MAX_STOP_STRINGS),
        ("cache_salt's length", len(request.cache_salt), 3 * MAX_LABEL_LENGTH),  # with extra_key joined to it
        ("grammar's after_token", (grammar.after_token or 0) if grammar else 0, vocab_size - 1),
        ("grammar's reasoning_token", (grammar.reasoning_token or 0) if grammar else 0, vocab_size - 1),
    ):
        if not 0 <= value <= most:
            raise RequestError(f"the request's {name} must be from 0 to {most}")
