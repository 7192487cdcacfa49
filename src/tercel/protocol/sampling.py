"""Reading sampling parameters and grammars, which every API spells almost alike."""

import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any, Literal

from tercel.core.errors import RequestError
from tercel.core.request import GrammarSpec, SamplingParams
from tercel.protocol.fields import Fields, Object, checked

MAX_SCHEMA_DEPTH = 64

_PLAIN_KINDS: dict[str, Any] = {
    "max_new_tokens": int,
    "min_new_tokens": int,
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "frequency_penalty": float,
    "presence_penalty": float,
    "repetition_penalty": float,
    "sampling_seed": int,
    "stop_token_ids": list[int],
    "ignore_eos": bool,
    "no_stop_trim": bool,
    "skip_special_tokens": bool,
}
_TEXT_GRAMMARS: tuple[Literal["regex", "ebnf"], ...] = ("regex", "ebnf")
_UNSUPPORTED = {
    "stop_regex": None,
    "structural_tag": None,
    "beam_width": 1,
    "custom_params": None,
    "watermark": False,
}
SAMPLING_KEYS = {*_PLAIN_KINDS, *_TEXT_GRAMMARS, *_UNSUPPORTED, "stop", "logit_bias", "json_schema", "n"}
SAMPLING_KEYS |= {"spaces_between_special_tokens", "stream_interval"}  # no spaces are added, and every step is streamed


def read_sampling(
    fields: Fields, defaults: Mapping[str, Any], spelling: Mapping[str, str], grammar: GrammarSpec | None = None
) -> SamplingParams:
    """`spelling` gives this API's names where they are not those of `SamplingParams`. `grammar` was read elsewhere."""
    fields.refuse(_UNSUPPORTED)
    values = dict(defaults)
    if "top_k" in values:  # a model's defaults cross the process boundary as floats
        values["top_k"] = int(values["top_k"])
    for name, kind in _PLAIN_KINDS.items():
        if (value := fields.get(spelling.get(name, name), kind)) is not None:
            values[name] = value
    if fields.values.get(spelling.get("max_new_tokens", "max_new_tokens"), 0) is None:
        values["max_new_tokens"] = None  # the one null that differs from a missing field: to the end of the context
    stop = fields.get("stop", str | list[str]) or []
    values["stop"] = [stop] if isinstance(stop, str) else stop
    values["logit_bias"] = _read_logit_bias(fields)
    values["grammar"] = only_grammar(grammar, *_read_grammars(fields))
    try:
        return SamplingParams(**values)
    except RequestError as error:
        raise RequestError(re.sub(r"\w+", lambda word: spelling.get(word[0], word[0]), str(error))) from None


def only_grammar(*grammars: GrammarSpec | None) -> GrammarSpec | None:
    given = [grammar for grammar in grammars if grammar is not None]
    if len(given) > 1:
        raise RequestError("give at most one of json_schema, regex, ebnf, and response_format or enforced tools")
    return given[0] if given else None


def schema_grammar(name: str, schema: str | Object) -> GrammarSpec:
    """A JSON schema, as text or as an object, held to the limits on size and depth."""
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        source = json.dumps(parsed, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"{name} is not valid JSON: {error}") from None
    grammar = GrammarSpec("json_schema", source)
    level = [parsed]
    for _ in range(MAX_SCHEMA_DEPTH):
        level = [child for node in level for child in _nested(node)]
    if level:
        raise RequestError(f"{name} is nested more than {MAX_SCHEMA_DEPTH} levels deep")
    return grammar


def _nested(node: Any) -> list[Any]:
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [child for child in children if isinstance(child, dict | list)]


def _read_grammars(fields: Fields) -> list[GrammarSpec]:
    grammars = [GrammarSpec(kind, source) for kind in _TEXT_GRAMMARS if (source := fields.get(kind, str))]
    if (schema := fields.get("json_schema", str | Object, "")) != "":
        grammars.append(schema_grammar(fields.path("json_schema"), schema))
    return grammars


def _read_logit_bias(fields: Fields) -> dict[int, float]:
    name = fields.path("logit_bias")
    biases = {}
    for token, bias in fields.get("logit_bias", dict, {}).items():
        if not re.fullmatch(r"[0-9]{1,10}", str(token)):
            raise RequestError(f"the keys of {name} must be token ids, not {reprlib.repr(token)}")
        biases[int(token)] = float(checked(f"{name}[{token}]", bias, float))
    return biases
