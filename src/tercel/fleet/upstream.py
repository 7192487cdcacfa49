"""One request's deltas from one worker: over /relay from Tercel, and over /generate from SGLang.

A fault of the request raises `RequestError`. Any other fault raises `EngineUnavailable`: try another worker.
"""

import contextlib
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import replace

import httpx
import msgspec

from tercel.core.collector import collector_paused
from tercel.core.errors import ContextLengthExceeded, RequestError, TercelError
from tercel.core.output import Delta
from tercel.core.request import Request
from tercel.engine.tracker import EngineUnavailable
from tercel.fleet.card import Card
from tercel.protocol.call import Failure
from tercel.protocol.fields import Object
from tercel.protocol.relay import read_relayed, relay_body
from tercel.protocol.sglang.client import GenerateStream, generate_body

_JSON = {"content-type": "application/json"}


def renamed(request: Request) -> Request:
    """The request under a new id, since a worker may have other clients, or an earlier attempt."""
    return replace(request, rid=uuid.uuid4().hex)


async def deltas(http: httpx.AsyncClient, card: Card, dp_rank: int, request: Request) -> AsyncGenerator[Delta, None]:
    """Run a request on a worker. Closing the generator early drops the connection, which aborts the request."""
    if len(card.sources) > 1:
        request = replace(request, dp_rank=dp_rank)
    read: Callable[[Object], Delta | Failure]
    if card.fingerprint is None:
        path = "/generate"
        body = generate_body(request)
        read = GenerateStream(card.incremental).read
    else:
        path = "/relay"
        body = relay_body(request, card.fingerprint)
        read = read_relayed
    finished = False
    async with http.stream("POST", path, content=msgspec.json.encode(body), headers=_JSON) as response:
        if response.status_code != 200:
            await response.aread()
            raise _as_error(Failure(response.status_code, _error_message(response)))
        async for line in _lines(response):  # to the end, so that the connection can be used again
            if line.startswith(b"data:") and not finished and line[5:].strip() != b"[DONE]":
                with collector_paused():
                    delta = _parse(line[5:], read)
                finished = delta.finish is not None
                yield delta
    if not finished:
        raise EngineUnavailable("its stream ended early")


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    """The body's whole lines. httpx's `aiter_lines` would also split at Unicode line breaks inside JSON strings."""
    parts: list[bytes] = []
    async for data in response.aiter_bytes():
        *line_ends, rest = data.split(b"\n")
        for line_end in line_ends:
            yield b"".join([*parts, line_end])
            parts = []
        parts.append(rest)


def _parse(event: bytes, read: Callable[[Object], Delta | Failure]) -> Delta:
    try:
        chunk = msgspec.json.decode(event)
        if "error" in chunk:
            outcome: Delta | Failure = Failure(chunk["error"].get("code"), chunk["error"]["message"])
        else:
            outcome = read(chunk)
    except TercelError:
        raise
    except (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise EngineUnavailable(f"its stream cannot be read: {error!r:.200}") from None
    if isinstance(outcome, Failure):
        raise _as_error(outcome)
    return outcome


def _as_error(failure: Failure) -> TercelError:
    if failure.status in (400, 413):
        return ContextLengthExceeded.from_message(failure.message) or RequestError(failure.message)
    return EngineUnavailable(f"it answered {failure.status}: {failure.message}")


def _error_message(response: httpx.Response) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        body = response.json()
        error = body.get("error", body)
        return error if isinstance(error, str) else str(error["message"])
    return response.text[:200]
