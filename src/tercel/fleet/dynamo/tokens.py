"""Token mode: the frontend tokenises, routes by the cache and detokenises, and the worker sees only ids."""

import contextlib
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, ClassVar

import xxhash
from msgspec import Meta, field

from tercel.core.errors import RequestError
from tercel.core.output import TokenLogprob
from tercel.core.reading import Reading
from tercel.core.request import MAX_TOP_LOGPROBS, GrammarSpec, LogprobOptions, SamplingParams
from tercel.fleet.dynamo.guided import GuidedDecoding
from tercel.fleet.dynamo.prefill import PrefillResult
from tercel.protocol.call import Call
from tercel.protocol.events import Event, Usage
from tercel.protocol.fields import Object, WireStruct, read_value, refuse
from tercel.protocol.model import ServedModel
from tercel.protocol.openai.body import OpenAISampling
from tercel.protocol.request import GenerationRequest, Prompt
from tercel.protocol.sampling import Choices

_ANY_RANK = 2**32 - 1  # how Dynamo's C and Go routers say that they chose none
_TAIL_TOKENS = 64  # more than any template puts after the last message
_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"

TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]


class Routing(WireStruct):
    unsupported: ClassVar[Mapping[str, object]] = {"lora_name": None}

    cache_salt: str = ""
    dp_rank: int = _ANY_RANK

    def chosen_rank(self) -> int | None:
        if self.dp_rank == _ANY_RANK:
            return None
        read_value("routing.dp_rank", self.dp_rank, Annotated[int, Meta(ge=0, le=1023)])
        return self.dp_rank


class OutputOptions(WireStruct):
    logprobs: TopLogprobs | None = None
    prompt_logprobs: TopLogprobs | None = None
    skip_special_tokens: bool | None = None

    def logprob_options(self) -> LogprobOptions | None:
        if self.logprobs is None and self.prompt_logprobs is None:
            return None
        top = max(self.logprobs or 0, self.prompt_logprobs or 0)
        return LogprobOptions(top, prompt_start=None if self.prompt_logprobs is None else 0)


class SamplingOptions(WireStruct):
    """The part of `sampling_options` that `OpenAISampling` lacks, or whose errors need the field's full path."""

    unsupported: ClassVar[Mapping[str, object]] = {"use_beam_search": False, "length_penalty": 1}

    n: Choices = 1
    guided_decoding: GuidedDecoding = field(default_factory=GuidedDecoding)


class StopConditions(WireStruct):
    """The part of `stop_conditions` that `OpenAISampling` lacks."""

    unsupported: ClassVar[Mapping[str, object]] = {"max_thinking_tokens": None}

    stop_token_ids: list[int] = field(default_factory=list)
    stop_token_ids_hidden: list[int] = field(default_factory=list)
    stop_token_ids_visible: list[int] = field(default_factory=list)


class TokenIds(WireStruct):
    token_ids: list[int]


class TokenBody(WireStruct):
    """Dynamo's preprocessed request, apart from its `TokenIds`."""

    unsupported: ClassVar[Mapping[str, object]] = dict.fromkeys(("prompt_embeds", "multi_modal_data", "bootstrap_info"))

    routing: Routing = field(default_factory=Routing)
    output_options: OutputOptions = field(default_factory=OutputOptions)
    sampling_options: Object = field(default_factory=dict)
    stop_conditions: Object = field(default_factory=dict)
    prefill_result: PrefillResult = field(default_factory=PrefillResult)

    def to_prompt(self, model: ServedModel, tokens: list[int], request_id: str) -> Prompt:
        options = SamplingOptions.read(self.sampling_options, "sampling_options")
        refuse(self.sampling_options, {"best_of": options.n}, "sampling_options")
        with Reading(self.routing.cache_salt).as_current():
            sampling = self._sampling(model, options, request_id)
        if sampling.grammar:
            sampling = replace(sampling, grammar=_after_reasoning(model, sampling.grammar, tokens))
        return Prompt(
            tokens,
            sampling,
            choices=options.n,
            logprobs=self.output_options.logprob_options(),
            cache_salt=self.routing.cache_salt,  # unchanged, because the router hashes with it
            dp_rank=self.routing.chosen_rank(),
            hand_off=self.prefill_result.hand_off(),
        )

    def _sampling(self, model: ServedModel, options: SamplingOptions, request_id: str) -> SamplingParams:
        """Dynamo spreads OpenAI's sampling fields over three objects, so they are joined and then read."""
        stops = StopConditions.read(self.stop_conditions, "stop_conditions")
        values = self.sampling_options | self.stop_conditions | options.guided_decoding.grammar_fields()
        values["stop_token_ids"] = stops.stop_token_ids + stops.stop_token_ids_hidden + stops.stop_token_ids_visible
        values["skip_special_tokens"] = self.output_options.skip_special_tokens
        # The frontend ignores stop strings before `min_tokens`, and would show the client one that we had stopped at.
        if values.get("min_tokens"):
            values["stop"] = None
        # A migrated request keeps its id, and so its seed. Noise depends on absolute positions, so it resumes exactly.
        seed = xxhash.xxh3_64_intdigest(request_id.encode())
        defaults = {**model.sampling_defaults, "max_new_tokens": None, "sampling_seed": seed}
        return OpenAISampling.read(values).to_params(defaults)


class TokenCall(Call):
    """One request, which has a sequence for each of its `n` choices."""

    def __init__(self, model: ServedModel, values: Object, request_id: str) -> None:
        body = TokenBody.read(values)
        prompt = body.to_prompt(model, _read_tokens(values), request_id)
        # The `rid` is not Dynamo's id: a retry under that id may arrive before the first attempt has ended here.
        super().__init__(model.prepare(GenerationRequest([prompt], rid=uuid.uuid4().hex)))
        self._tokenizer = model.tokenizer
        self._top = body.output_options.logprobs
        self._prompt_top = body.output_options.prompt_logprobs
        self._prompt_logprobs: list[TokenLogprob] = []
        self._transferred = 0

    def write(self, events: list[Event]) -> list[Object]:
        return [self._chunk(event) for event in events]

    def _chunk(self, event: Event) -> Object:
        delta = event.delta
        self._transferred = max(self._transferred, delta.transferred_tokens)
        self._prompt_logprobs = self._prompt_logprobs or delta.prompt_logprobs
        # Usage goes in every chunk: the frontend reads no further than a stop that it finds itself.
        chunk: Object = {"token_ids": delta.token_ids, "index": event.index, "completion_usage": _usage(event.usage)}
        if self._top is not None:
            chunk["log_probs"] = [position.logprob for position in event.logprobs]
            chunk["top_logprobs"] = [self._alternatives(position) for position in event.logprobs]
        if event.finish is not None:
            chunk["finish_reason"] = event.finish.reason
            if self._prompt_logprobs:
                chunk["engine_data"] = {"prompt_logprobs": list(map(self._scores, self._prompt_logprobs))}
            if self._transferred:
                chunk.setdefault("engine_data", {})["transferred_tokens"] = self._transferred
        return chunk

    def _alternatives(self, position: TokenLogprob) -> list[Object]:
        entries = []
        for place, (token, logprob) in enumerate(position.top[: self._top], 1):
            raw = self._tokenizer.token_bytes(token)
            spelling = {"token": raw.decode(errors="replace"), "bytes": list(raw)}
            entries.append({"rank": place, "token_id": token, "logprob": logprob, **spelling})
        return entries

    def _scores(self, position: TokenLogprob) -> Object | None:
        """One prompt position's logprobs, by token. Its own token has a "rank" only if it is among the best."""
        if position.logprob is None:
            return None
        best = enumerate(position.top[: self._prompt_top], 1)
        placed = {str(token): {"logprob": logprob, "rank": place} for place, (token, logprob) in best}
        return {str(position.token): {"logprob": position.logprob}} | placed


def _usage(usage: Usage) -> Object:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _read_tokens(values: Object) -> list[int]:
    ids = values.get("token_ids")
    if isinstance(ids, bytes):  # under DYN_TOKEN_IDS_AS_BYTES
        return [int.from_bytes(ids[start : start + 4], "little") for start in range(0, len(ids), 4)]
    return TokenIds.read(values).token_ids


def _after_reasoning(model: ServedModel, grammar: GrammarSpec, prompt: list[int]) -> GrammarSpec:
    """Make the grammar wait for the end of the reasoning, if the reply may start with some.

    Only a chat's reply may. Dynamo does not mark chat requests, so a prompt counts as a chat's if it ends in the
    template's generation header, or in the tag that opens reasoning.
    """
    chat_format = model.chat.format
    if chat_format.reasoning_format is None:
        return grammar
    tail = model.tokenizer.decode(prompt[-_TAIL_TOKENS:], skip_special_tokens=False)
    endings = [chat_format.reasoning_format.open_tag]
    with contextlib.suppress(RequestError):
        sample = model.chat.template.render([{"role": "user", "content": _MARK}])
        endings.append(sample.rpartition(_MARK)[2].strip())
    is_chat = tail.rstrip().endswith(tuple(filter(None, endings)))
    return chat_format.after_reasoning(grammar, tail) if is_chat else grammar
