"""POST /generate, and `Engine.generate`."""

import time
from collections import defaultdict
from typing import Self

from tercel.core.output import Finish, TokenLogprob
from tercel.core.request import LogprobOptions
from tercel.protocol.budget import logprobs_per_token
from tercel.protocol.call import HttpCall
from tercel.protocol.events import Event, Output
from tercel.protocol.extensions import speculation_figures
from tercel.protocol.fields import Object
from tercel.protocol.growing_lists import GrowingList, in_batches, list_type
from tercel.protocol.model import ServedModel
from tercel.protocol.openai.framing import OPENAI_FRAMING
from tercel.protocol.sglang.body import GenerateBody
from tercel.text.tokenizer import Tokenizer

WEIGHT_VERSION = "default"  # SGLang's value until weights are replaced, which Tercel never does
# A cumulative chunk repeats every logprob so far. To bound that cost, a chunk is held back until it would repeat at
# most this many logprobs per new token.
_REPEATED_LOGPROBS_PER_TOKEN = 16384


class GenerateCall(HttpCall):
    framing = OPENAI_FRAMING

    def __init__(self, model: ServedModel, body: GenerateBody, values: Object) -> None:
        request, is_batch = body.to_request(model, values)
        super().__init__(model.prepare(request), body.stream)
        self._is_list = is_batch or len(self.requests) > 1
        self._incremental = model.incremental_streaming
        tokenizer = model.tokenizer if body.return_text_in_logprobs else None
        new_list = list_type(model.encodes_logprobs)
        self._replies = [_Reply(output, tokenizer, new_list) for output in self.generation.outputs]

    @classmethod
    def read(cls, model: ServedModel, values: Object) -> Self:
        return cls(model, GenerateBody.read(values), values)

    def write(self, events: list[Event]) -> list[Object]:
        """At most one chunk for each sequence that has events, however many it has."""
        for event in events:
            self._replies[event.index].add(event)
        if not self.stream:
            return []
        chunks = []
        for index in dict.fromkeys(event.index for event in events):
            if not self._replies[index].is_due:
                continue
            chunk = self._replies[index].render(forget=self._incremental)
            if self._is_list:
                chunk["index"] = index
            chunks.append(chunk)
        return chunks

    def result(self) -> Object | list[Object]:
        replies = [reply.render(forget=False) for reply in self._replies]
        return replies if self._is_list else replies[0]


class _Reply:
    """Writes one sequence. With a tokenizer, its logprobs name their tokens."""

    def __init__(self, output: Output, tokenizer: Tokenizer | None, new_list: type[GrowingList]) -> None:
        self._output = output
        self._tokenizer = tokenizer
        self._started = time.monotonic()
        self._text_start = 0  # where in the output's text the next snapshot starts
        self._ids: list[int] = []
        self._logprobs: dict[str, GrowingList] = defaultdict(new_list)
        self._logprob_count = 0
        self._repeated_logprobs = 0  # how many of the last snapshot's logprobs the next one will repeat
        self._tokens_shown = 0
        self._meta: Object = {
            "id": output.request.rid,
            "finish_reason": None,
            "prompt_tokens": len(output.request.prompt),
            "completion_tokens": 0,
            "reasoning_tokens": 0,  # only chat tells reasoning from the answer
            "cached_tokens_details": None,
            "weight_version": WEIGHT_VERSION,
        }

    @property
    def is_due(self) -> bool:
        """Whether enough is new to be worth another snapshot."""
        new_tokens = self._output.completion_tokens - self._tokens_shown
        return self._output.finish is not None or self._repeated_logprobs <= new_tokens * _REPEATED_LOGPROBS_PER_TOKEN

    def add(self, event: Event) -> None:
        meta = self._meta
        delta = event.delta
        if delta.token_ids and "first_token_latency" not in meta:
            meta["first_token_latency"] = time.monotonic() - self._started
        self._ids += delta.token_ids
        meta["completion_tokens"] = self._output.completion_tokens
        meta["cached_tokens"] = delta.cached_tokens
        if delta.cached_tokens:
            in_memory = delta.cached_tokens - delta.disk_tokens
            meta["cached_tokens_details"] = {"device": in_memory, "host": 0, "storage": delta.disk_tokens}
        meta["transferred_tokens"] = delta.transferred_tokens
        meta["num_retractions"] = delta.retractions
        if delta.dp_rank is not None:
            meta["dp_rank"] = delta.dp_rank
        meta["queue_time"] = delta.queue_seconds
        options = self._output.request.logprobs
        if options is not None:
            self._add_logprobs("input", delta.prompt_logprobs, options)
            self._add_logprobs("output", event.logprobs, options)
            meta["output_token_logprobs_length"] = meta["completion_tokens"]
        if event.finish is not None:
            meta["finish_reason"] = _finish_reason(event.finish, meta["completion_tokens"])
            meta["e2e_latency"] = time.monotonic() - self._started
            meta |= speculation_figures(self._output)

    def render(self, forget: bool) -> Object:
        """A copy of the reply so far. With `forget`, the next snapshot starts where this one ends."""
        logprobs = {key: entries.snapshot() for key, entries in self._logprobs.items()}
        text = self._output.reply.content[self._text_start :]
        reply = {"text": text, "output_ids": list(self._ids), "meta_info": self._meta | logprobs}
        if forget:
            self._text_start += len(text)
            self._ids = []
            self._logprobs.clear()
            self._logprob_count = 0
        self._repeated_logprobs = self._logprob_count
        self._tokens_shown = self._output.completion_tokens
        return reply

    def _add_logprobs(self, side: str, positions: list[TokenLogprob], options: LogprobOptions) -> None:
        self._logprob_count += len(positions) * logprobs_per_token(options)
        for batch in in_batches(positions) if positions else [[]]:  # an empty side still has its keys
            for name, entries in self._columns(batch, options).items():
                self._logprobs[f"{side}_{name}_logprobs"].extend(entries)

    def _columns(self, positions: list[TokenLogprob], options: LogprobOptions) -> dict[str, list[object]]:
        columns: dict[str, list[object]] = {"token": [self._entry(each.token, each.logprob) for each in positions]}
        if options.top:
            columns["top"] = [self._entries(each, each.top) for each in positions]
        if options.token_ids:
            columns["token_ids"] = [self._entries(each, each.requested) for each in positions]
        return columns

    def _entries(self, position: TokenLogprob, pairs: list[tuple[int, float]]) -> list[list[object]] | None:
        return None if position.logprob is None else [self._entry(token, logprob) for token, logprob in pairs]

    def _entry(self, token: int, logprob: float | None) -> list[object]:
        return [logprob, token, self._tokenizer.token_text(token) if self._tokenizer else None]


def _finish_reason(finish: Finish, length: int) -> Object:
    if finish.reason == "stop":
        return {"type": "stop", "matched": finish.matched}
    if finish.reason == "length":
        return {"type": "length", "length": length, "ignored_stop": None}
    return {"type": "abort", "message": finish.message or "Aborted", "status_code": None, "err_type": None}
