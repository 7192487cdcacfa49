"""The Lark grammar that makes a model write valid tool calls."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tercel.core.errors import RequestError
from tercel.sampling.grammar import prepare_schema
from tercel.text.parsers.tool_formats import ToolFormat
from tercel.text.tokenizer import Tokenizer

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def calls_grammar(
    form: ToolFormat,
    tokenizer: Tokenizer,
    functions: Sequence[Mapping[str, Any]],
    required: bool,
    parallel: bool,
    answer_schema: Any = None,
) -> str:
    """Unless a call is `required`, only `strict` tools are held to their parameters, and the reply may also be JSON
    that fits `answer_schema`. Without that schema it may be text, or text and then calls.
    """

    def literal(text: str) -> str:
        # llguidance matches an added token by its id alone, never by its text.
        token = tokenizer.token_id(text) if text in (form.open_tag, form.close_tag) else None
        return json.dumps(text, ensure_ascii=False) if token is None else f"<[{token}]>"

    opening = literal(form.open_tag)
    newline = literal("\n")
    if required:
        rules = [f"start: {opening} calls"]
    elif answer_schema is not None:
        rules = [f"start: {opening} calls | answer", f"answer: %json {prepare_schema(answer_schema)}"]
    elif not form.open_tag:
        rules = [r"start: calls | /[^{\[\s](?s:.*)/"]
    elif tokenizer.token_id(form.open_tag) is None:
        rules = ["start: TEXT | opened calls", f"opened[lazy]: TEXT {opening}", "TEXT: /(?s:.*)/"]
    else:
        rules = [f"start: TEXT ({opening} calls)?", "TEXT: /(?s:.*)/"]

    more_in_block = f"({literal(form.separator)} call)*" if parallel and form.separator else ""
    more_blocks = f"({newline} {opening} block)*" if parallel and not form.separator else ""
    rules.append(f"calls: block {more_blocks}")
    rules.append(f"block: {literal(form.lead)} call {more_in_block} {literal(form.trail)} {literal(form.close_tag)}")
    rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(functions))))
    for index, function in enumerate(functions):
        # Cut as JSON's own lexemes are. The lexer is greedy, and a longer one would shut out an answer that is JSON.
        name = json.dumps(function["name"], ensure_ascii=False)
        key = json.dumps(form.arguments_key)
        head = " ".join(map(literal, ("{", '"name"', ": ", name, ", ", key, ": ")))
        schema = _parameters(function) if required or function.get("strict") else {"type": "object"}
        rules.append(f'call_{index}: {head} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: %json {prepare_schema(schema)}")
    return "\n".join(rules)


def _parameters(function: Mapping[str, Any]) -> dict[str, Any]:
    schema = function.get("parameters") or _NO_ARGUMENTS
    if not isinstance(schema, dict):
        raise RequestError(f"the parameters of the tool {function['name']!r} must be a JSON schema object")
    # JSON Schema allows unlisted properties by default, but a function takes only the arguments that it lists.
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return {"type": "object", **closed, **schema}
