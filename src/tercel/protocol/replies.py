"""From `Delta`s to the replies of /generate and `Engine.generate`."""

import time
from collections.abc import Iterable
from typing import Any

from tercel.core.output import Delta, Finish, SpeculationStats, TokenLogprob
from tercel.core.request import Request
from tercel.protocol.fields import Fields, Object
from tercel.protocol.requests import RequestReader
from tercel.text.tokenizer import Tokenizer

WEIGHT_VERSION = "default"  # SGLang's value until weights are replaced, which Tercel never does


class GenerateCall:
    """One call's requests, and the reply that grows from their deltas."""

    def __init__(self, reader: RequestReader, fields: Fields, incremental: bool, text_field: str = "text") -> None:
        self.stream: bool = fields.get("stream", bool, False)
        namer = reader.tokenizer if fields.get("return_text_in_logprobs", bool, False) else None
        self.requests, self._is_list = reader.read_generate(fields, text_field)
        self._incremental = incremental and self.stream
        self._replies = {request.rid: _Reply(request, index, namer) for index, request in enumerate(self.requests)}

    def push(self, deltas: Iterable[Delta]) -> list[Object]:
        """Take in deltas. A stream gets one chunk for each sequence that moved, however far it moved."""
        moved = {}
        for delta in deltas:
            moved[delta.rid] = self._replies[delta.rid]
            moved[delta.rid].add(delta)
        if not self.stream:
            return []
        return [
            reply.render(self._incremental) | ({"index": reply.index} if self._is_list else {})
            for reply in moved.values()
        ]

    def last_chunks(self) -> list[Object]:
        return []

    def result(self) -> Object | list[Object]:
        replies = [reply.render(forget=False) for reply in self._replies.values()]
        return replies if self._is_list else replies[0]


def speculation_figures(stats: SpeculationStats | None, completion_tokens: int) -> Object:
    if stats is None or stats.verify_count == 0:
        return {}
    return {
        "spec_verify_ct": stats.verify_count,
        "spec_num_correct_drafts": stats.accepted,
        "spec_num_proposed_drafts": stats.proposed,
        "spec_accept_rate": stats.accepted / stats.proposed if stats.proposed else 0.0,
        "spec_accept_length": completion_tokens / stats.verify_count,
        "spec_correct_drafts_histogram": stats.histogram,
    }


class _Reply:
    def __init__(self, request: Request, index: int, namer: Tokenizer | None) -> None:
        self.index = index
        self._request = request
        self._namer = namer
        self._started = time.monotonic()
        self._text = ""
        self._ids: list[int] = []
        self._logprobs: dict[str, list[Any]] = {}
        self._meta: Object = {
            "id": request.rid,
            "finish_reason": None,
            "prompt_tokens": len(request.prompt),
            "completion_tokens": 0,
            "reasoning_tokens": 0,  # only chat tells reasoning from the answer
            "cached_tokens_details": None,
            "weight_version": WEIGHT_VERSION,
        }

    def add(self, delta: Delta) -> None:
        meta = self._meta
        if meta["completion_tokens"] == 0 and delta.token_ids:
            meta["first_token_latency"] = time.monotonic() - self._started
        self._text += delta.text
        self._ids += delta.token_ids
        meta["completion_tokens"] += len(delta.token_ids)
        meta["cached_tokens"] = delta.cached_tokens
        meta["transferred_tokens"] = delta.transferred_tokens
        meta["num_retractions"] = delta.retractions
        if delta.dp_rank is not None:
            meta["dp_rank"] = delta.dp_rank
        meta["queue_time"] = delta.queue_seconds
        if self._request.logprobs is not None:
            self._add_logprobs("input", delta.prompt_logprobs)
            self._add_logprobs("output", delta.logprobs)
            meta["output_token_logprobs_length"] = meta["completion_tokens"]
        if delta.finish is not None:
            meta["finish_reason"] = _finish_reason(delta.finish, meta["completion_tokens"])
            meta["e2e_latency"] = time.monotonic() - self._started
            meta |= speculation_figures(delta.speculation, meta["completion_tokens"])

    def render(self, forget: bool) -> Object:
        """A snapshot that later deltas leave alone. With `forget`, the next one starts where this one ends."""
        logprobs = {key: list(entries) for key, entries in self._logprobs.items()}
        reply = {"text": self._text, "output_ids": list(self._ids), "meta_info": self._meta | logprobs}
        if forget:
            self._text = ""
            self._ids = []
            self._logprobs = {}
        return reply

    def _add_logprobs(self, side: str, positions: list[TokenLogprob]) -> None:
        options = self._request.logprobs
        assert options is not None
        columns: dict[str, list[Any]] = {"token": [self._entry(each.token, each.logprob) for each in positions]}
        if options.top:
            columns["top"] = [self._entries(each, each.top) for each in positions]
        if options.token_ids:
            columns["token_ids"] = [self._entries(each, each.requested) for each in positions]
        for name, entries in columns.items():
            self._logprobs.setdefault(f"{side}_{name}_logprobs", []).extend(entries)

    def _entries(self, position: TokenLogprob, pairs: list[tuple[int, float]]) -> list[list[Any]] | None:
        return None if position.logprob is None else [self._entry(token, logprob) for token, logprob in pairs]

    def _entry(self, token: int, logprob: float | None) -> list[Any]:
        return [logprob, token, self._namer.token_text(token) if self._namer else None]


def _finish_reason(finish: Finish, length: int) -> Object:
    if finish.reason == "stop":
        return {"type": "stop", "matched": finish.matched}
    if finish.reason == "length":
        return {"type": "length", "length": length, "ignored_stop": None}
    return {"type": "abort", "message": finish.message or "Aborted", "status_code": None, "err_type": None}
