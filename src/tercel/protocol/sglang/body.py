"""The request fields of /generate and `Engine.generate`."""

import dataclasses
import uuid
from collections.abc import Mapping
from typing import Annotated, ClassVar, Self

from msgspec import Meta, field
from msgspec.structs import replace

from tercel.core.errors import RequestError
from tercel.core.request import MAX_TOP_LOGPROBS, LogprobOptions, SamplingParams
from tercel.protocol.extensions import UNSUPPORTED_FIELDS, joined_salt
from tercel.protocol.fields import Object, WireStruct, fits
from tercel.protocol.model import ServedModel
from tercel.protocol.request import GenerationRequest, Prompt, split_prompts
from tercel.protocol.sampling import SamplingFields

# The two extra keys are accepted and ignored: no spaces are added, and every step is streamed.
SAMPLING_KEYS = SamplingFields.known_keys() | {"spaces_between_special_tokens", "stream_interval"}


class PromptFields(WireStruct):
    """The fields that take one value for all prompts, or a list with one value for each."""

    sampling_params: Object = field(default_factory=dict)  # `SamplingFields`, and no other keys
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = -1
    top_logprobs_num: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    token_ids_logprob: list[int] = field(default_factory=list)
    cache_salt: str = ""
    extra_key: str = ""
    speculate: bool = True
    routed_dp_rank: int | None = None
    prediction: str = ""

    def with_values(self, values: Object) -> Self:
        """A copy with these fields replaced. Only the new values are validated."""
        checked = self.read(values)
        return replace(self, **{name: getattr(checked, name) for name in values})

    def read_sampling(self) -> tuple[SamplingParams, int]:
        """The checked `sampling_params`, and the number of choices that they ask for."""
        for key in self.sampling_params:
            if key not in SAMPLING_KEYS:
                hint = " (the seed is sampling_seed)" if key == "seed" else ""
                raise RequestError(f"sampling_params has an unknown key {str(key)[:80]!r}{hint}")
        sampling = SamplingFields.read(self.sampling_params, "sampling_params")
        return sampling.to_params({}, path="sampling_params"), sampling.n

    def to_prompt(self, content: str | list[int], sampling: SamplingParams, choices: int) -> Prompt:
        logprobs = LogprobOptions(
            top=self.top_logprobs_num,
            token_ids=self.token_ids_logprob,
            prompt_start=None if self.logprob_start_len == -1 else self.logprob_start_len,
        )
        return Prompt(
            content,
            sampling,
            choices=choices,
            logprobs=logprobs if self.return_logprob else None,
            cache_salt=joined_salt(self.cache_salt, self.extra_key),
            dp_rank=self.routed_dp_rank,
            speculate=self.speculate,
            prediction=self.prediction,
        )


class GenerateBody(WireStruct):
    """The fields of the whole call. The body also has `PromptFields`."""

    unsupported: ClassVar[Mapping[str, object]] = UNSUPPORTED_FIELDS
    text_field: ClassVar[str] = "text"

    text: str | list[str] | None = None
    input_ids: list[int] | list[list[int]] | None = None
    rid: str | list[str] = ""
    stream: bool = False
    return_text_in_logprobs: bool = False
    require_reasoning: bool = False  # a grammar then waits for the end of the reasoning

    def to_request(self, model: ServedModel, values: Object) -> tuple[GenerationRequest, bool]:
        """The request, and whether its prompts came as a batch. `values` is what this struct was read from."""
        given = self.input_ids if self.text is None else self.text
        if given is None or (self.text is not None and self.input_ids is not None):
            raise RequestError(f"give exactly one of {self.text_field} and input_ids")
        contents, is_batch = split_prompts(given)
        model.check_count(len(contents))
        prompts = _read_prompts(contents, values)
        if self.require_reasoning:
            for prompt in prompts:
                prompt.sampling = _after_reasoning(model, prompt.sampling)
        return GenerationRequest(prompts, self.rid or uuid.uuid4().hex), is_batch


class EngineArguments(GenerateBody):
    """The arguments of `Engine.generate`, which has another name for `text`."""

    text_field: ClassVar[str] = "prompt"

    text: str | list[str] | None = field(default=None, name="prompt")


def _read_prompts(contents: list[str | list[int]], values: Object) -> list[Prompt]:
    """Give each prompt its fields. A value that all share is read once, so the work grows only with the body's size."""
    columns = _per_prompt_lists(values, len(contents))
    shared = PromptFields.read({name: value for name, value in values.items() if name not in columns})
    shared_sampling = shared.read_sampling()
    prompts = []
    for index, content in enumerate(contents):
        own_values = {name: column[index] for name, column in columns.items()}
        fields = shared.with_values(own_values) if own_values else shared
        sampling, choices = fields.read_sampling() if "sampling_params" in columns else shared_sampling
        prompts.append(fields.to_prompt(content, sampling, choices))
    return prompts


def _after_reasoning(model: ServedModel, sampling: SamplingParams) -> SamplingParams:
    reasoning_format = model.chat.format.reasoning_format
    if reasoning_format is None:
        raise RequestError("require_reasoning needs a model that reasons; name its format with --reasoning-parser")
    if sampling.grammar is None:
        return sampling
    grammar = reasoning_format.after_reasoning(model.tokenizer, sampling.grammar, "already")
    if grammar == sampling.grammar:
        raise RequestError("require_reasoning is not supported with a grammar, since no one token ends the reasoning")
    return dataclasses.replace(sampling, grammar=grammar)


def _per_prompt_lists(values: Object, count: int) -> dict[str, list[object]]:
    """The `PromptFields` that were given as a list with one value for each prompt. The values are not yet checked."""
    columns = {}
    for name in PromptFields.__struct_fields__:
        value = values.get(name)
        if not isinstance(value, list) or (name == "token_ids_logprob" and fits(value, list[int])):
            continue
        if len(value) != count:
            raise RequestError(f"{name} must be one value, or a list of one for each of the {count} prompts")
        columns[name] = value
    return columns
