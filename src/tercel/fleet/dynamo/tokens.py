"""Token mode: the frontend tokenises, routes by the cache and detokenises, and the worker sees only ids."""

import contextlib
import uuid
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import xxhash

from tercel.core.errors import RequestError
from tercel.core.output import Delta, TokenLogprob
from tercel.core.request import MAX_TOP_LOGPROBS, LogprobOptions, Request, SamplingParams
from tercel.fleet.dynamo.guided import grammar_fields
from tercel.fleet.dynamo.prefill import read_hand_off
from tercel.protocol.fields import Fields, Object
from tercel.protocol.requests import read_choices
from tercel.protocol.sampling import read_sampling
from tercel.server.openai.common import SPELLING
from tercel.server.service import Service

_UNSUPPORTED = dict.fromkeys(("prompt_embeds", "multi_modal_data", "bootstrap_info"))
_STOP_TOKEN_LISTS = ("stop_token_ids", "stop_token_ids_hidden", "stop_token_ids_visible")
_ANY_RANK = 2**32 - 1  # how Dynamo's C and Go routers say that they chose none
_TAIL_TOKENS = 64  # more than any template puts after the last message
_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"


class TokenCall:
    """One request, which has a sequence for each of its `n` choices."""

    def __init__(self, service: Service, fields: Fields, request_id: str) -> None:
        fields.refuse(_UNSUPPORTED)
        routing = fields.child("routing")
        output = fields.child("output_options")
        routing.refuse({"lora_name": None})
        self._tokenizer = service.tokenizer
        self._top = output.count("logprobs", 0, MAX_TOP_LOGPROBS)
        self._prompt_top = output.count("prompt_logprobs", 0, MAX_TOP_LOGPROBS)
        prompt = _read_prompt(fields)
        request = Request("", prompt, _read_sampling(service, fields, request_id))
        request.cache_salt = routing.get("cache_salt", str, "")  # unchanged, because the router hashes with it
        if routing.values.get("dp_rank") != _ANY_RANK:
            request.dp_rank = routing.count("dp_rank", 0, 1023)
        if self._top is not None or self._prompt_top is not None:
            start = None if self._prompt_top is None else 0
            request.logprobs = LogprobOptions(max(self._top or 0, self._prompt_top or 0), prompt_start=start)
        # Not Dynamo's id: a retry under it may arrive before the first attempt has ended here.
        prototypes = [(request, read_choices(fields.child("sampling_options")))]
        self.requests = service.reader.expand(Fields({}), prototypes, uuid.uuid4().hex)
        self.requests[0].hand_off = read_hand_off(fields)  # the other choices wait for its pages
        service.info.check(self.requests[0])
        if grammar := request.sampling.grammar:
            request.sampling.grammar = replace(grammar, after_token=_reasoning_end_token(service, prompt))
        self._choices = {request.rid: request.choice for request in self.requests}
        self._prompt_logprobs: list[TokenLogprob] = []
        self._generated = self._cached = self._transferred = 0

    def push(self, deltas: Iterable[Delta]) -> list[Object]:
        return [self._chunk(delta) for delta in deltas]

    def last_chunks(self) -> list[Object]:
        return []

    def _chunk(self, delta: Delta) -> Object:
        index = self._choices[delta.rid]
        self._generated += len(delta.token_ids)
        self._cached = delta.cached_tokens if index == 0 else self._cached
        self._transferred = max(self._transferred, delta.transferred_tokens)
        self._prompt_logprobs = self._prompt_logprobs or delta.prompt_logprobs
        # Usage goes in every chunk: the frontend reads no further than a stop that it finds itself.
        chunk: Object = {"token_ids": delta.token_ids, "index": index, "completion_usage": self._usage()}
        if self._top is not None:
            chunk["log_probs"] = [position.logprob for position in delta.logprobs]
            chunk["top_logprobs"] = [self._alternatives(position) for position in delta.logprobs]
        if delta.finish is not None:
            chunk["finish_reason"] = delta.finish.reason
            if self._prompt_logprobs:
                chunk["engine_data"] = {"prompt_logprobs": list(map(self._scores, self._prompt_logprobs))}
            if self._transferred:
                chunk.setdefault("engine_data", {})["transferred_tokens"] = self._transferred
        return chunk

    def _usage(self) -> Object:
        prompt = len(self.requests[0].prompt)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }

    def _alternatives(self, position: TokenLogprob) -> list[Object]:
        entries = []
        for rank, (token, logprob) in enumerate(position.top[: self._top], 1):
            raw = self._tokenizer.token_bytes(token)
            spelling = {"token": raw.decode(errors="replace"), "bytes": list(raw)}
            entries.append({"rank": rank, "token_id": token, "logprob": logprob, **spelling})
        return entries

    def _scores(self, position: TokenLogprob) -> Object | None:
        """The prompt's own token has a rank only if it is among the best."""
        if position.logprob is None:
            return None
        best = enumerate(position.top[: self._prompt_top], 1)
        ranked = {str(token): {"logprob": logprob, "rank": rank} for rank, (token, logprob) in best}
        return {str(position.token): {"logprob": position.logprob}} | ranked


def _read_prompt(fields: Fields) -> list[int]:
    ids: Any = fields.values.get("token_ids")
    if isinstance(ids, bytes):  # under DYN_TOKEN_IDS_AS_BYTES
        return [int.from_bytes(ids[start : start + 4], "little") for start in range(0, len(ids), 4)]
    return list(fields.require("token_ids", list[int]))


def _read_sampling(service: Service, fields: Fields, request_id: str) -> SamplingParams:
    options = fields.child("sampling_options")
    stops = fields.child("stop_conditions")
    options.refuse({"best_of": read_choices(options), "use_beam_search": False, "length_penalty": 1})
    stops.refuse({"max_thinking_tokens": None})
    values = options.values | stops.values | grammar_fields(options.child("guided_decoding"))
    values["stop_token_ids"] = [token for name in _STOP_TOKEN_LISTS for token in stops.get(name, list[int], [])]
    values["skip_special_tokens"] = fields.child("output_options").get("skip_special_tokens", bool)
    if values.get("min_tokens"):  # until then the frontend lets stop strings pass, and would show the one that we hit
        values["stop"] = None
    model = service.info.sampling_defaults if service.config.sampling_defaults == "model" else {}
    # A migrated request keeps its id, and noise depends on absolute positions, so its stream goes on exactly.
    defaults = {**model, "max_new_tokens": None, "sampling_seed": xxhash.xxh3_64_intdigest(request_id.encode())}
    return read_sampling(Fields(values), defaults, SPELLING)


def _reasoning_end_token(service: Service, prompt: list[int]) -> int | None:
    """A grammar waits for the end of the reasoning. Nothing marks a chat request, but its prompt ends like one."""
    if service.chat_format.reasoning_format is None:
        return None
    tail = service.tokenizer.decode(prompt[-_TAIL_TOKENS:], skip_special_tokens=False)
    endings = [service.chat_format.reasoning_format.open_tag]
    with contextlib.suppress(RequestError):
        endings.append(service.template.render([{"role": "user", "content": _MARK}]).rpartition(_MARK)[2].strip())
    is_chat = tail.rstrip().endswith(tuple(filter(None, endings)))
    return service.chat_format.reasoning_end_token(tail) if is_chat else None
