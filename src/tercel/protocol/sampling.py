"""Sampling parameters and grammars, which are almost the same in every wire format."""

import json
import re
import reprlib
from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar

from msgspec import UNSET, Meta, UnsetType, field

from tercel.core.errors import RequestError
from tercel.core.request import MAX_GRAMMAR_CHARACTERS, MAX_LISTED_TOKENS, GrammarSpec, SamplingParams
from tercel.protocol.fields import Object, WireStruct, field_path, read_value
from tercel.protocol.request import MAX_CHOICES
from tercel.text.schemas import enforceable

ANY_OBJECT = GrammarSpec("json_schema", '{"type": "object"}')
_NO_LIMIT = (-1, -2)  # llama.cpp's values of `max_tokens` for "as many as fit"
_MAX_SCHEMA_TEXT = 8 * MAX_GRAMMAR_CHARACTERS["json_schema"]  # checked before parsing, so it allows for indentation

Choices = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]

# The parameters that go from `SamplingFields` to `SamplingParams` as they are.
_PLAIN = [
    entry.name
    for entry in fields(SamplingParams)
    if entry.name not in ("max_new_tokens", "stop", "stop_after", "logit_bias", "grammar")
]


class SamplingFields(WireStruct, kw_only=True):
    """The parameters under SGLang's names. A format with other names overrides those fields with `field(name=...)`."""

    unsupported: ClassVar[Mapping[str, object]] = {
        "stop_regex": None,
        "structural_tag": None,
        "beam_width": 1,
        "custom_params": None,
        "watermark": False,
    }

    max_new_tokens: int | UnsetType | None = UNSET  # null: to the end of the context
    min_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    sampling_seed: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    stop: str | list[str] = ""
    logit_bias: Object = field(default_factory=dict)
    regex: str = ""
    ebnf: str = ""
    json_schema: str | Object = ""
    n: Choices = 1

    def to_params(
        self, defaults: Mapping[str, float | None], grammar: GrammarSpec | None = None, path: str = ""
    ) -> SamplingParams:
        """The checked parameters. `grammar` is one that another field asked for, and `path` is this object's name."""
        values: dict[str, Any] = dict(defaults)
        if "top_k" in values:  # a model's defaults cross the process boundary as floats
            values["top_k"] = int(values["top_k"])
        for name in _PLAIN:
            if getattr(self, name) is not None:
                values[name] = getattr(self, name)
        if self.max_new_tokens is not UNSET:
            values["max_new_tokens"] = None if self.max_new_tokens in _NO_LIMIT else self.max_new_tokens
        if self.top_k == 0:  # "no limit" in vLLM and llama.cpp
            values["top_k"] = -1
        if self.top_p == 0:  # the smallest nucleus is the best token alone
            values |= {"top_p": 1.0, "top_k": 1}
        values["stop"] = [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]
        values["logit_bias"] = _read_logit_bias(field_path(path, "logit_bias"), self.logit_bias)
        values["grammar"] = only_grammar(grammar, *self.grammars(path))
        try:
            return SamplingParams(**values)
        except RequestError as error:
            raise RequestError(self._in_own_words(str(error))) from None

    def grammars(self, path: str) -> list[GrammarSpec]:
        """Each grammar that a field asks for."""
        grammars = []
        if self.regex:
            grammars.append(GrammarSpec("regex", self.regex))
        if self.ebnf:
            grammars.append(GrammarSpec("ebnf", self.ebnf))
        if self.json_schema != "":
            grammars.append(schema_grammar(field_path(path, "json_schema"), self.json_schema))
        return grammars

    def _in_own_words(self, message: str) -> str:
        """Replace the field names of `SamplingParams` in an error message with this wire format's names."""
        spelling = dict(zip(self.__struct_fields__, self.__struct_encode_fields__, strict=True))
        return re.sub(r"\w+\b(?! string)", lambda word: spelling.get(word[0], word[0]), message)


def only_grammar(*grammars: GrammarSpec | None) -> GrammarSpec | None:
    """The one grammar that is given, if any is. A client written for several servers may repeat it in other fields."""
    given = [grammar for grammar in grammars if grammar is not None]
    if any(grammar != given[0] for grammar in given):
        raise RequestError(
            "give at most one of json_schema, regex, ebnf, grammar, structured_outputs, a guided_ field,"
            " and response_format or enforced tools"
        )
    return given[0] if given else None


def schema_grammar(name: str, schema: str | Object, strict: bool = False) -> GrammarSpec:
    """The grammar for a JSON schema, given as text or as an object. `enforceable` says what `strict` does."""
    if isinstance(schema, str) and len(schema) > _MAX_SCHEMA_TEXT:
        raise RequestError(f"{name} has {len(schema)} characters; the limit is {MAX_GRAMMAR_CHARACTERS['json_schema']}")
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not valid JSON: {error}") from None
    if not (parsed is True or isinstance(parsed, dict)):
        raise RequestError(f"{name} must be a JSON schema object, not {reprlib.repr(parsed)}")
    return GrammarSpec("json_schema", json.dumps(enforceable({} if parsed is True else parsed, strict, name)))


def _read_logit_bias(name: str, given: Object) -> dict[int, float]:
    if len(given) > MAX_LISTED_TOKENS:
        raise RequestError(f"{name} may list at most {MAX_LISTED_TOKENS} tokens")
    biases = {}
    for token, bias in given.items():
        if not re.fullmatch(r"[0-9]{1,10}", str(token)):
            raise RequestError(f"the keys of {name} must be token ids, not {reprlib.repr(token)}")
        read_value(f"{name}[{token}]", bias, float)
        biases[int(token)] = float(bias)
    return biases
