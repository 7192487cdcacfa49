"""The request fields that chat and completions share."""

import uuid
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from msgspec import UNSET, Meta, UnsetType, field

from tercel.core.request import GrammarSpec, LogprobOptions, SamplingParams
from tercel.protocol.extensions import UNSUPPORTED_FIELDS, joined_salt
from tercel.protocol.fields import Object, WireStruct, read_object, refuse
from tercel.protocol.openai.dialects import ALIASES, LLAMA_CPP_FIELDS, VLLM_FIELDS, DialectSampling, in_own_names
from tercel.protocol.request import Chat, GenerationRequest, Prompt
from tercel.protocol.sampling import ANY_OBJECT, SamplingFields, schema_grammar
from tercel.text.messages import joined_text

TopLogprobs = Annotated[int, Meta(ge=0, le=20)]


class OpenAISampling(DialectSampling, kw_only=True):
    max_new_tokens: int | UnsetType | None = field(default=UNSET, name="max_tokens")
    min_new_tokens: int | None = field(default=None, name="min_tokens")
    sampling_seed: int | None = field(default=None, name="seed")


class StreamOptions(WireStruct):
    continuous_usage_stats: bool = False
    include_usage: bool = False


class Prediction(WireStruct):
    type: Literal["content"] = "content"
    content: object = None  # a string, or text parts


class NamedSchema(WireStruct):
    schema: Object | None = None
    strict: object = False


class ResponseFormat(WireStruct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: object = field(default_factory=dict)  # a `NamedSchema`, read only if `type` asks for it
    schema: object = None  # llama.cpp's place for the schema

    def grammar(self) -> GrammarSpec | None:
        if self.type == "text":
            return None
        if self.type == "json_schema":
            path = "response_format.json_schema"
            given = read_object(path, self.json_schema)
            named = NamedSchema.read(given, path)
            if named.schema is not None:
                return schema_grammar(f"{path}.schema", named.schema, strict=named.strict is True)
            if given.keys() & {"type", "properties"}:  # the schema itself, without OpenAI's wrapper
                return schema_grammar(path, given, strict=named.strict is True)
        if self.schema:
            return schema_grammar("response_format.schema", read_object("response_format.schema", self.schema))
        return ANY_OBJECT


class OpenAIBody(OpenAISampling, kw_only=True):
    unsupported: ClassVar[Mapping[str, object]] = {
        **UNSUPPORTED_FIELDS,
        "return_token_ids": False,
        "return_cached_tokens_details": False,
        **SamplingFields.unsupported,
        **VLLM_FIELDS,
        **LLAMA_CPP_FIELDS,
    }

    model: str = ""  # any name is served, as in SGLang
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    response_format: Object = field(default_factory=dict)  # a `ResponseFormat`, or empty
    prediction: Prediction = field(default_factory=Prediction)
    # SGLang's and Tercel's extensions:
    rid: str | list[str] = ""
    cache_salt: str = ""
    extra_key: str = ""
    routed_dp_rank: int | None = None
    speculate: bool = True
    return_spec_tokens_details: bool = False

    @classmethod
    def read(cls, given: object, path: str = "") -> Self:
        values = in_own_names(read_object(path or "the body", given))
        body = super().read(values, path)
        refuse(values, {"best_of": (1, body.n)}, path)
        return body

    @classmethod
    def known_keys(cls) -> set[str]:
        return super().known_keys() | {*ALIASES, "best_of", "repeat_last_n", "samplers"}

    def reply_id(self, prefix: str) -> str:
        """The caller's name for the reply, or else a new one."""
        return self.rid if self.rid and isinstance(self.rid, str) else prefix + uuid.uuid4().hex

    def answer_schema(self) -> GrammarSpec | None:
        """The grammar that `response_format` asks for."""
        return ResponseFormat.read(self.response_format, "response_format").grammar() if self.response_format else None

    def to_request(
        self,
        reply_id: str,
        contents: list[str | list[int]] | list[Chat],
        sampling: SamplingParams,
        logprobs: LogprobOptions | None,
    ) -> GenerationRequest:
        cache_salt = joined_salt(self.cache_salt, self.extra_key)
        prediction = joined_text(self.prediction.content or "", "prediction.content", separator="")
        prompts = [
            Prompt(
                content,
                sampling,
                choices=self.n,
                logprobs=logprobs,
                cache_salt=cache_salt,
                dp_rank=self.routed_dp_rank,
                speculate=self.speculate,
                prediction=prediction,
            )
            for content in contents
        ]
        return GenerationRequest(prompts, self.rid or reply_id)
