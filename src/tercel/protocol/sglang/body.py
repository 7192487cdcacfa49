"""The request fields of /generate and `Engine.generate`."""

import uuid
from collections.abc import Mapping
from typing import Annotated, ClassVar

from msgspec import Meta, field

from tercel.core.errors import RequestError
from tercel.core.request import MAX_TOP_LOGPROBS, LogprobOptions
from tercel.protocol.extensions import UNSUPPORTED_FIELDS, joined_salt
from tercel.protocol.fields import Object, WireStruct, fits
from tercel.protocol.model import ServedModel
from tercel.protocol.request import GenerationRequest, Prompt, split_prompts
from tercel.protocol.sampling import SamplingFields

# The last two need no code: no spaces are added, and every step is streamed.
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

    def to_prompt(self, content: str | list[int]) -> Prompt:
        for key in self.sampling_params:
            if key not in SAMPLING_KEYS:
                hint = " (the seed is sampling_seed)" if key == "seed" else ""
                raise RequestError(f"sampling_params has an unknown key {str(key)[:80]!r}{hint}")
        sampling = SamplingFields.read(self.sampling_params, "sampling_params")
        logprobs = LogprobOptions(
            top=self.top_logprobs_num,
            token_ids=self.token_ids_logprob,
            prompt_start=None if self.logprob_start_len == -1 else self.logprob_start_len,
        )
        return Prompt(
            content,
            sampling.to_params({}, path="sampling_params"),
            choices=sampling.n,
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

    def to_request(self, model: ServedModel, values: Object) -> tuple[GenerationRequest, bool]:
        """The request, and whether its prompts came as a batch. `values` is what this struct was read from."""
        given = self.input_ids if self.text is None else self.text
        if given is None or (self.text is not None and self.input_ids is not None):
            raise RequestError(f"give exactly one of {self.text_field} and input_ids")
        contents, is_batch = split_prompts(given)
        model.check_count(len(contents))
        rows = _values_by_prompt(values, len(contents))
        prompts = [PromptFields.read(row).to_prompt(content) for row, content in zip(rows, contents, strict=True)]
        return GenerationRequest(prompts, self.rid or uuid.uuid4().hex), is_batch


class EngineArguments(GenerateBody):
    """The arguments of `Engine.generate`, which has another name for `text`."""

    text_field: ClassVar[str] = "prompt"

    text: str | list[str] | None = field(default=None, name="prompt")


def _values_by_prompt(values: Object, count: int) -> list[Object]:
    """Each prompt's own `PromptFields`, not yet checked."""
    rows: list[Object] = [{} for _ in range(count)]
    for name in PromptFields.__struct_fields__:
        value = values.get(name)
        is_shared = not isinstance(value, list) or (name == "token_ids_logprob" and fits(value, list[int]))
        column = [value] * count if is_shared else values[name]
        if len(column) != count:
            raise RequestError(f"{name} must be one value, or a list of one for each of the {count} prompts")
        for row, item in zip(rows, column, strict=True):
            row[name] = item
    return rows
