"""One request's deltas from one worker: over /relay from Tercel, and over /generate from SGLang.

A fault of the request raises `RequestError`. Any other raises `EngineUnavailable`, and another worker may do better.
"""

import contextlib
import uuid
from collections.abc import AsyncGenerator, Callable
from dataclasses import fields, replace
from itertools import zip_longest
from typing import Any

import httpx
import msgspec

from tercel.core.errors import RequestError, TercelError
from tercel.core.output import LOWEST_LOGPROB, Delta, Finish, SpeculationStats, TokenLogprob
from tercel.core.request import Request, SamplingParams
from tercel.engine.tracker import EngineUnavailable
from tercel.fleet.card import Card
from tercel.protocol.fields import Object
from tercel.server.relay import RELAY_VERSION

_JSON = {"content-type": "application/json"}


def needs_relay(request: Request) -> bool:
    """/generate has no words for the grammar of a forced tool call, or for one that starts after the reasoning."""
    grammar = request.sampling.grammar
    return grammar is not None and (grammar.kind == "lark" or grammar.after_token is not None)


async def deltas(http: httpx.AsyncClient, card: Card, rank: int, request: Request) -> AsyncGenerator[Delta, None]:
    """Ends after a delta with `finish`. Closing it earlier drops the connection, which aborts the request."""
    request = replace(request, rid=uuid.uuid4().hex)  # the worker may have other clients, or an earlier attempt
    if len(card.sources) > 1:
        request.dp_rank = rank
    read: Callable[[Object], Delta]
    if card.fingerprint is None:
        path = "/generate"
        body = _generate_body(request)
        read = _GenerateStream(card.incremental).read
    else:
        path = "/relay"
        body = {"version": RELAY_VERSION, "numerics_fingerprint": card.fingerprint, "request": request}
        read = _read_relayed
    finished = False
    rest = b""
    async with http.stream("POST", path, content=msgspec.json.encode(body), headers=_JSON) as response:
        if response.status_code != 200:
            await response.aread()
            raise _failure(response.status_code, _error_message(response))
        async for data in response.aiter_bytes():  # to the end, so that the connection can be used again
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and not finished and line[5:].strip() != b"[DONE]":
                    delta = _parse(line[5:], read)
                    finished = delta.finish is not None
                    yield delta
    if not finished:
        raise EngineUnavailable("its stream ended early")


def _parse(event: bytes, read: Callable[[Object], Delta]) -> Delta:
    try:
        chunk = msgspec.json.decode(event)
        if "error" in chunk:
            raise _failure(chunk["error"].get("code"), chunk["error"]["message"])
        return read(chunk)
    except TercelError:
        raise
    except (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise EngineUnavailable(f"its stream cannot be read: {error!r:.200}") from None


def _failure(status: int | None, message: str) -> TercelError:
    return RequestError(message) if status in (400, 413) else EngineUnavailable(f"it answered {status}: {message}")


def _error_message(response: httpx.Response) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        body = response.json()
        error = body.get("error", body)
        return error if isinstance(error, str) else str(error["message"])
    return response.text[:200]


def _read_relayed(chunk: Object) -> Delta:
    return msgspec.convert(chunk, Delta)


def _generate_body(request: Request) -> Object:
    sampling = {entry.name: getattr(request.sampling, entry.name) for entry in fields(SamplingParams)}
    if grammar := sampling.pop("grammar"):
        sampling[grammar.kind] = grammar.source
    # SGLang's seeds are signed, and it knows nothing of the other choices.
    sampling["sampling_seed"] = (sampling["sampling_seed"] + request.choice) % 2**63
    sampling = {name: value for name, value in sampling.items() if value not in ([], {})}
    body = {"rid": request.rid, "input_ids": request.prompt, "sampling_params": sampling, "stream": True}
    if request.cache_salt:
        body["cache_salt"] = request.cache_salt
    if request.dp_rank is not None:
        body["routed_dp_rank"] = request.dp_rank
    if options := request.logprobs:
        body |= {
            "return_logprob": True,
            "top_logprobs_num": options.top,
            "token_ids_logprob": options.token_ids or None,
        }
        body["logprob_start_len"] = -1 if options.prompt_start is None else options.prompt_start
    return body


class _GenerateStream:
    """Turns the chunks of /generate, which are cumulative unless `incremental`, into deltas."""

    def __init__(self, incremental: bool) -> None:
        self._incremental = incremental
        self._tokens = self._characters = 0
        self._has_prompt_logprobs = False

    def read(self, chunk: Object) -> Delta:
        meta = chunk["meta_info"]
        tokens = chunk["output_ids"][self._tokens :]
        text = chunk["text"][self._characters :]
        delta = Delta("", tokens, [*[""] * (len(tokens) - 1), text], [False] * len(tokens))
        delta.logprobs = _logprobs(meta, "output", self._tokens)
        if not self._has_prompt_logprobs:
            delta.prompt_logprobs = _logprobs(meta, "input", 0)
            self._has_prompt_logprobs = bool(delta.prompt_logprobs)
        if not self._incremental:
            self._tokens += len(tokens)
            self._characters += len(text)
        delta.cached_tokens = int(meta.get("cached_tokens", 0))
        delta.retractions = meta.get("num_retractions", 0)
        delta.queue_seconds = meta.get("queue_time") or 0.0
        if reason := meta["finish_reason"]:
            if reason.get("status_code"):
                raise _failure(reason["status_code"], reason["message"])
            delta.finish = Finish(reason["type"], reason.get("matched"), reason.get("message") or "")
            counts = ("spec_verify_ct", "spec_num_proposed_drafts", "spec_num_correct_drafts")
            delta.speculation = SpeculationStats(*(meta.get(name, 0) for name in counts))
            delta.speculation.histogram = meta.get("spec_correct_drafts_histogram", [])
        return delta


def _logprobs(meta: Object, side: str, start: int) -> list[TokenLogprob]:
    columns = [(meta.get(f"{side}_{name}_logprobs") or [])[start:] for name in ("token", "top", "token_ids")]
    return [TokenLogprob(own[1], own[0], _pairs(top), _pairs(listed)) for own, top, listed in zip_longest(*columns)]


def _pairs(entries: list[list[Any]] | None) -> list[tuple[int, float]]:
    return [(token, LOWEST_LOGPROB if logprob is None else logprob) for logprob, token, _ in entries or ()]
