"""What chat and completions share: most request fields, usage, and the shape of replies and chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

from tercel.core.output import Delta, Finish, SpeculationStats
from tercel.core.request import GrammarSpec, Request
from tercel.protocol.fields import Fields, Object
from tercel.protocol.replies import speculation_figures
from tercel.protocol.requests import UNSUPPORTED_FIELDS, read_cache_salt, read_choices
from tercel.protocol.sampling import schema_grammar
from tercel.server.service import Service
from tercel.text.messages import joined_text

MAX_TOP_LOGPROBS = 20
SPELLING = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}

_UNSUPPORTED = UNSUPPORTED_FIELDS | dict.fromkeys(("return_token_ids", "return_cached_tokens_details"), False)


def unsent_logprobs(entries: list[Object], sent: int) -> list[Object]:
    """The entries for a choice's next chunk. A chunk may cover several tokens, and each must go out exactly once."""
    return entries[sent:]


class Choice(ABC):
    """One sequence of a reply."""

    def __init__(self, index: int, request: Request) -> None:
        self.index = index
        self.request = request
        self.completion_tokens = self.reasoning_tokens = self.cached_tokens = 0
        self.finish: Finish | None = None
        self.speculation: SpeculationStats | None = None
        self.entries: list[Object] = []  # the logprobs, one per token
        self._sent = 0

    def count(self, delta: Delta) -> None:
        self.completion_tokens += len(delta.token_ids)
        self.cached_tokens = delta.cached_tokens
        self.finish = delta.finish
        self.speculation = delta.speculation

    @abstractmethod
    def add(self, delta: Delta) -> Object | None:
        """Take in a counted delta, and return the text fields of its chunk, or None if there is no new text."""

    @abstractmethod
    def whole(self) -> Object:
        """The text fields of the finished choice."""

    @abstractmethod
    def format_logprobs(self, entries: list[Object]) -> Object: ...

    def finish_reason(self) -> str | None:
        return self.finish.reason if self.finish else None

    def take_unsent(self) -> list[Object]:
        entries = unsent_logprobs(self.entries, self._sent)
        self._sent = len(self.entries)
        return entries

    def render(self, text_fields: Object, entries: list[Object]) -> Object:
        return {
            "index": self.index,
            **text_fields,
            "logprobs": None if self.request.logprobs is None else self.format_logprobs(entries),
            "finish_reason": self.finish_reason(),
            "matched_stop": self.finish.matched if self.finish else None,
        }


class OpenAICall(ABC):
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    no_text: ClassVar[Object]  # the text fields of a chunk that has none

    def __init__(self, service: Service, fields: Fields) -> None:
        fields.refuse(_UNSUPPORTED)
        fields.get("model", str)  # any name is served, as in SGLang
        self.service = service
        self.stream: bool = fields.get("stream", bool, False)
        self.wants_speculation: bool = fields.get("return_spec_tokens_details", bool, False)
        options = fields.child("stream_options")
        self._usage_always = options.get("continuous_usage_stats", bool, False)
        self._usage_at_end = options.get("include_usage", bool, False)
        self.choices_per_prompt = read_choices(fields)
        shared = {
            "cache_salt": read_cache_salt(fields),
            "dp_rank": fields.get("routed_dp_rank", int),
            "speculate": fields.get("speculate", bool, True),
            "prediction": service.reader.encode(_read_prediction(fields), "prediction", add_special_tokens=False),
        }
        prototypes = [(replace(request, **shared), self.choices_per_prompt) for request in self.read(fields)]
        rid = fields.get("rid", str | list[str])
        name = rid if rid and isinstance(rid, str) else self.id_prefix + uuid.uuid4().hex
        self.requests = service.reader.expand(fields, prototypes, name)
        self._choices = {request.rid: self.choice(index, request) for index, request in enumerate(self.requests)}
        self._head = {"id": name, "created": int(time.time()), "model": service.model_name}

    @abstractmethod
    def read(self, fields: Fields) -> list[Request]:
        """One request for each prompt, not yet named."""

    @abstractmethod
    def choice(self, index: int, request: Request) -> Choice: ...

    def push(self, deltas: Iterable[Delta]) -> list[Object]:
        chunks = []
        for delta in deltas:
            choice = self._choices[delta.rid]
            choice.count(delta)
            text_fields = choice.add(delta)
            if self.stream and ((entries := choice.take_unsent()) or text_fields or delta.finish):
                chunk = self._chunk([choice.render(text_fields or self.no_text, entries)])
                chunks.append(chunk | {"usage": self._usage()} if self._usage_always else chunk)
        return chunks

    def last_chunks(self) -> list[Object]:
        extras = ({"usage": self._usage()} if self._usage_at_end else {}) | self._extensions()
        return [self._chunk([]) | extras] if extras else []

    def result(self) -> Object:
        choices = [choice.render(choice.whole(), choice.entries) for choice in self._choices.values()]
        return {
            **self._head,
            "object": self.reply_object,
            "choices": choices,
            "usage": self._usage(),
        } | self._extensions()

    def _chunk(self, choices: list[Object]) -> Object:
        return {**self._head, "object": self.chunk_object, "choices": choices}

    def _usage(self) -> Object:
        """A prompt counts once. Its later choices hit the cache that its first one filled, which is no saving."""
        choices = self._choices.values()
        firsts = [choice for choice in choices if choice.request.choice == 0]
        prompt = sum(len(choice.request.prompt) for choice in firsts)
        completion = sum(choice.completion_tokens for choice in choices)
        reasoning = sum(choice.reasoning_tokens for choice in choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "reasoning_tokens": reasoning,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }

    def _extensions(self) -> Object:
        if not self.wants_speculation:
            return {}
        details = [speculation_figures(each.speculation, each.completion_tokens) for each in self._choices.values()]
        return {"sglext": {"spec_tokens_details": details[0] if len(details) == 1 else details}}


def read_response_format(fields: Fields) -> GrammarSpec | None:
    form = fields.child("response_format")
    kind = form.choose("type", ("text", "json_object", "json_schema")) if form.values else "text"
    if kind == "json_schema":
        holder = form.child("json_schema")
        return schema_grammar(holder.path("schema"), holder.require("schema", Object))
    return GrammarSpec("json_schema", '{"type": "object"}') if kind == "json_object" else None


def _read_prediction(fields: Fields) -> str:
    prediction = fields.child("prediction")
    prediction.choose("type", ("content",), "content")
    return joined_text(prediction.values.get("content") or "", prediction.path("content"))
