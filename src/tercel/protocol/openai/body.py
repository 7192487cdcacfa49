"""The request fields that chat and completions share."""

import uuid
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from msgspec import UNSET, Meta, UnsetType, field

from tercel.core.request import GrammarSpec, LogprobOptions, SamplingParams
from tercel.protocol.extensions import UNSUPPORTED_FIELDS, joined_salt
from tercel.protocol.fields import Object, WireStruct
from tercel.protocol.request import Chat, GenerationRequest, Prompt
from tercel.protocol.sampling import SamplingFields, schema_grammar
from tercel.text.messages import joined_text

TopLogprobs = Annotated[int, Meta(ge=0, le=20)]


class OpenAISampling(SamplingFields, kw_only=True):
    max_new_tokens: int | UnsetType | None = field(default=UNSET, name="max_tokens")
    min_new_tokens: int | None = field(default=None, name="min_tokens")
    sampling_seed: int | None = field(default=None, name="seed")


class StreamOptions(WireStruct):
    continuous_usage_stats: bool = False
    include_usage: bool = False


class Prediction(WireStruct):
    type: Literal["content"] = "content"
    content: object = None  # a string, or text parts


class ResponseFormat(WireStruct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: object = field(default_factory=dict)  # a `NamedSchema`, read only if `type` asks for it


class NamedSchema(WireStruct):
    schema: Object


class OpenAIBody(OpenAISampling, kw_only=True):
    unsupported: ClassVar[Mapping[str, object]] = {
        **UNSUPPORTED_FIELDS,
        "return_token_ids": False,
        "return_cached_tokens_details": False,
        **SamplingFields.unsupported,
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

    def reply_id(self, prefix: str) -> str:
        """The caller's name for the reply, or else a new one."""
        return self.rid if self.rid and isinstance(self.rid, str) else prefix + uuid.uuid4().hex

    def answer_schema(self) -> GrammarSpec | None:
        """The grammar that `response_format` asks for."""
        if not self.response_format:
            return None
        wanted = ResponseFormat.read(self.response_format, "response_format")
        if wanted.type == "json_schema":
            path = "response_format.json_schema"
            return schema_grammar(f"{path}.schema", NamedSchema.read(wanted.json_schema, path).schema)
        return GrammarSpec("json_schema", '{"type": "object"}') if wanted.type == "json_object" else None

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
