"""What the engine is asked for when a body has another server's fields, or values that others take."""

import json
from dataclasses import replace

import msgspec
import pytest

from tercel.core.config import EngineConfig
from tercel.core.errors import ContextLengthExceeded, RequestError
from tercel.core.info import EngineInfo
from tercel.core.output import Delta, Finish
from tercel.protocol.batch import Defaults, read_with_settings
from tercel.protocol.chat_config import ChatConfig
from tercel.protocol.model import ServedModel
from tercel.protocol.openai.chat import ChatBody, ChatCall
from tercel.protocol.openai.completions import CompletionCall
from tercel.protocol.openai.thinking import ThinkingFields
from tercel.protocol.sglang.generate import GenerateCall
from tercel.protocol.sglang.tokenize import tokenize
from tercel.text.prompt_file import PromptRecord
from tercel.text.tokenizer import Tokenizer
from tests.release.model import END_TOKEN, VOCAB_SIZE, write_model

MESSAGES = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
UNIQUE = {"type": "array", "uniqueItems": True}
GBNF = 'root ::= "a"'
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("now", "later")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One token for each byte, and a template with <think>."""
    folder = write_model(tmp_path_factory.mktemp("fields") / "model")
    info = EngineInfo(EngineConfig("m"), str(folder), "", "", VOCAB_SIZE, [END_TOKEN], {}, 4096, 8192, "", "")
    config = ChatConfig(tool_call_parser="hermes", reasoning_parser="qwen3")
    return ServedModel.from_config(info, Tokenizer(folder), config)


def chat(model, /, **fields):
    return ChatCall.read(model, {"messages": MESSAGES} | fields)


def completion(model, **fields):
    return CompletionCall.read(model, {"prompt": "Hi"} | fields)


def generate(model, **fields):
    return GenerateCall.read(model, {"text": "Hi"} | fields)


def asked(call):
    return [(request.prompt, request.sampling) for request in call.requests]


def read_chat(model, **fields):
    values = {"messages": MESSAGES} | fields
    return ChatBody.read(values).to_chat(model, ThinkingFields.read(values).resolve())


@pytest.mark.parametrize("route", [chat, completion])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"guided_json": SCHEMA}, {"json_schema": SCHEMA}),
        ({"guided_json": json.dumps(SCHEMA), "json_schema": SCHEMA}, {"json_schema": SCHEMA}),
        ({"guided_regex": "a+"}, {"regex": "a+"}),
        ({"guided_choice": ["a.", "b"]}, {"regex": r"(a\x2e|b)"}),
        ({"guided_grammar": GBNF}, {"ebnf": GBNF}),
        ({"grammar": GBNF}, {"ebnf": GBNF}),
        ({"structured_outputs": {"json": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"regex": "a+"}}, {"regex": "a+"}),
        ({"structured_outputs": {"choice": ["a", "b"]}}, {"regex": "(a|b)"}),
        ({"structured_outputs": {"grammar": GBNF}}, {"ebnf": GBNF}),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
        ({"response_format": {"type": "json_schema"}}, {"json_schema": {"type": "object"}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
            {"json_schema": {"type": "object"}},
        ),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"json_schema": UNIQUE}, {"json_schema": {"type": "array"}}),
        ({"include_stop_str_in_output": True}, {"no_stop_trim": True}),
        ({"n_predict": 3, "n_cmpl": 2}, {"max_tokens": 3, "n": 2}),
        ({"n_predict": 3, "max_tokens": 5}, {"max_tokens": 5}),
        ({"repeat_penalty": 1.5, "repeat_last_n": -1}, {"repetition_penalty": 1.5}),
        ({"seed": -1}, {}),
        ({"top_p": 0}, {"top_k": 1}),
        ({"top_k": 0}, {"top_k": -1}),
        ({"max_tokens": -1}, {"max_tokens": None}),
        ({"stop": ["", "a"]}, {"stop": "a"}),
        ({"stop": [""]}, {}),
        ({"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "top_n_sigma": -1, "min_keep": 1, "lora": []}, {}),
        ({"repeat_penalty": 1, "repeat_last_n": 64, "dry_base": 1.75, "cache_prompt": False, "n_probs": 3}, {}),
        ({"samplers": "edkypmxt", "dynatemp_range": 0, "xtc_probability": 0, "dry_penalty_last_n": -1}, {}),
        ({"samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]}, {}),
        ({"adaptive_target": -0.01, "top_n_sigma": 0, "min_keep": 0, "grammar": "", "guided_json": {}}, {}),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, {"repetition_penalty": 1.1}),
        ({"repeat_penalty": 1.1, "repeat_last_n": 0}, {}),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.1, "repeat_last_n": 0}, {"repetition_penalty": 1.1}),
        ({"repeat_penalty": 1.1, "repeat_last_n": 1024, "n_predict": 9}, {"repetition_penalty": 1.1, "max_tokens": 9}),
        ({"use_beam_search": False, "length_penalty": 2, "bad_words": [], "thinking_token_budget": -1}, {}),
    ],
    ids=json.dumps,
)
def test_fields_and_values_mean_what_their_senders_mean(model, route, theirs, ours):
    assert asked(route(model, **theirs)) == asked(route(model, **ours))


def test_the_native_route_takes_those_values_too(model):
    theirs = {"top_k": 0, "max_new_tokens": -1, "stop": [""]}
    assert asked(generate(model, sampling_params=theirs)) == asked(
        generate(model, sampling_params={"max_new_tokens": None})
    )


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        *(
            (route, {name: value})
            for route in (chat, completion)
            for name, value in [
                ("bad_words", ["a"]),
                ("allowed_token_ids", [1]),
                ("truncate_prompt_tokens", -1),
                ("use_beam_search", True),
                ("thinking_token_budget", 0),
                ("best_of", 2),
                ("mirostat", 2),
                ("typical_p", 0.5),
                ("top_n_sigma", 1),
                ("adaptive_target", 0.5),
                ("reasoning_budget_tokens", 0),
                ("samplers", ["temperature"]),
                ("samplers", "tkpm"),
            ]
        ),
        (chat, {"repeat_last_n": 8, "repeat_penalty": 1.1}),
        (chat, {"structured_outputs": {"structural_tag": "{}"}}),
        (chat, {"guided_json": "{"}),
        (chat, {"guided_regex": 5}),
        (chat, {"chat_template": "{{ 1 }}"}),
        (chat, {"add_special_tokens": True}),
        (chat, {"thinking": {"type": "sometimes"}}),
        (generate, {"max_thinking_tokens": 0}),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused_by_name(model, route, fields):
    with pytest.raises(RequestError, match=f"^{next(iter(fields))}"):
        route(model, **fields)


def test_two_different_grammars_are_refused(model):
    with pytest.raises(RequestError, match="at most one"):
        chat(model, guided_regex="a", response_format={"type": "json_object"})


def test_a_strict_answer_schema_is_not_relaxed(model):
    response_format = {"type": "json_schema", "json_schema": {"schema": UNIQUE, "strict": True}}
    with pytest.raises(RequestError, match=r"^response_format\.json_schema\.schema has uniqueItems"):
        chat(model, response_format=response_format)


def test_require_reasoning_makes_a_grammar_wait(model):
    def grammar(**fields):
        return generate(model, sampling_params={"regex": "a"}, **fields).requests[0].sampling.grammar

    assert grammar().after_token is None
    assert grammar(require_reasoning=True).after_token == model.tokenizer.token_id("</think>")
    plain = replace(model, chat=replace(model.chat, reasoning_parser=None, template_override="{{ messages }}"))
    with pytest.raises(RequestError, match="require_reasoning needs a model that reasons"):
        generate(plain, require_reasoning=True)


def test_documents_reach_the_template(model):
    reader = replace(model, chat=replace(model.chat, template_override="{{ documents[0].text }}"))
    assert model.tokenizer.decode(chat(reader, documents=[{"text": "Tea"}]).requests[0].prompt) == "Tea"


@pytest.mark.parametrize(
    ("fields", "thinking", "effort"),
    [
        ({}, None, None),
        ({"reasoning_effort": "none"}, None, "none"),
        ({"thinking": {"type": "disabled"}}, False, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}, "enable_thinking": False}, True, None),
        ({"enable_thinking": False}, False, None),
        ({"reasoning": {"enabled": False}}, False, None),
        ({"reasoning": {"effort": "high"}}, None, "high"),
        ({"reasoning": "high", "reasoning_effort": "low"}, None, "low"),
    ],
)
def test_the_ways_to_ask_for_thinking(model, fields, thinking, effort):
    read = read_chat(model, **fields)
    assert (read.thinking, read.reasoning_effort) == (thinking, effort)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "reasoning", "content"),
    [
        ({}, "Hm", "Yes"),
        ({"include_reasoning": False}, None, "Yes"),
        ({"reasoning": {"exclude": True}}, None, "Yes"),
        ({"reasoning_format": "none"}, None, "<think>Hm</think>Yes"),
    ],
)
def test_reasoning_may_be_left_out_or_left_in_the_text(model, stream, fields, reasoning, content):
    call = chat(model, stream=stream, **fields)
    chunks = call.push([Delta(call.requests[0].rid, [1], ["<think>Hm</think>Yes"], [False], finish=Finish("stop"))])
    message = chunks[0]["choices"][0]["delta"] if stream else call.result()["choices"][0]["message"]
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, content)


def allowing(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


@pytest.mark.parametrize(
    ("given", "choice", "allowed"),
    [
        (allowing("required", TOOLS[1]), "required", ["later"]),
        (allowing("auto"), "none", None),
        ("any", "required", None),
        ({"type": "auto"}, "auto", None),
        ({"type": "function", "name": "now"}, TOOLS[0], None),
    ],
)
def test_the_forms_of_tool_choice(model, given, choice, allowed):
    read = read_chat(model, tools=TOOLS, tool_choice=given)
    assert (read.tools, read.tool_choice, read.allowed_tools) == (TOOLS, choice, allowed)


@pytest.mark.parametrize(("tools", "cause"), [([], "allows no tool"), ([TOOLS[1]], "names 'later'")])
def test_allowed_tools_must_be_among_the_tools(model, tools, cause):
    with pytest.raises(RequestError, match=cause):
        read_chat(model, tools=TOOLS[:1], tool_choice=allowing("required", *tools))


@pytest.mark.parametrize(
    "fields", [{}, {"tools": TOOLS}, {"add_generation_prompt": False}, {"chat_template_kwargs": {"think": True}}]
)
def test_tokenize_gives_the_prompt_of_the_chat_route(model, fields):
    prompt = chat(model, **fields).requests[0].prompt
    assert tokenize(model, {"messages": MESSAGES} | fields) == {
        "tokens": prompt,
        "count": len(prompt),
        "max_model_len": 4096,
    }


def test_tokenize_counts_a_chat_that_does_not_fit(model):
    assert tokenize(model, {"messages": [{"role": "user", "content": "a" * 5000}]})["count"] == 5005


@pytest.mark.parametrize(
    ("route", "fields", "prompt_tokens", "output_tokens"),
    [
        (completion, {"prompt": "a" * 4096}, 4096, 16),
        (completion, {"prompt": "a" * 200_000}, 200_000, 0),
        (completion, {"max_tokens": 32_000}, 2, 32_000),
        (chat, {"messages": MESSAGES * 5000}, 5000, 0),
        (generate, {"text": ["a", "a" * 4000]}, 4000, 128),
    ],
)
def test_what_does_not_fit_is_told_with_its_counts(model, route, fields, prompt_tokens, output_tokens):
    with pytest.raises(ContextLengthExceeded) as refusal:
        route(model, **fields)
    error = refusal.value
    assert (error.prompt_tokens, error.output_tokens, error.limit) == (prompt_tokens, output_tokens, 4096)
    relayed = ContextLengthExceeded.from_message(str(error))
    assert str(error) == f"{relayed} {error.note}".strip()


def test_a_workers_other_refusals_are_told_apart():
    error = ContextLengthExceeded.from_message(
        "Input length (30 tokens) exceeds the maximum allowed length (20 tokens)."
    )
    assert (error.prompt_tokens, error.limit) == (30, 20)
    assert ContextLengthExceeded.from_message("the prediction exceeds the context length of 20 tokens") is None


ODD_VALUES = [
    None,
    True,
    -1,
    2**70,
    0.5,
    "",
    "\ud800",
    [],
    [None],
    ["\ud800"],
    [{}],
    {},
    {"type": []},
    {"type": "text"},
]


def test_an_odd_value_in_any_field_is_taken_or_refused(model):
    bodies = [{name: value} for name in ChatBody.known_keys() for value in ODD_VALUES]
    for value in ODD_VALUES:
        bodies += [
            {"tool_choice": {"type": kind, "name": value, "allowed_tools": value}} for kind in ("tool", "allowed_tools")
        ]
        bodies += [{"response_format": {"type": "json_schema", key: value}} for key in ("schema", "json_schema")]
        bodies += [
            {"json_schema": {"uniqueItems": True, key: value}}
            for key in ("$ref", "$defs", "propertyNames", "oneOf", "pattern", "format")
        ]
        for role in ("assistant", "tool"):
            keys = ("content", "refusal", "reasoning", "function_call", "tool_calls")
            bodies += [{"messages": [*MESSAGES, {"role": role, key: value}]} for key in keys]
    refused = 0
    for fields in bodies:
        try:
            msgspec.msgpack.encode(chat(model, **fields).requests)  # it must reach the engine's process
        except RequestError:
            refused += 1
    assert 0 < refused < len(bodies)


@pytest.mark.parametrize(("fields", "penalty"), [({}, 1.25), ({"repeat_penalty": 1.5}, 1.5)])
def test_a_batch_records_alias_wins_over_the_models_default(model, fields, penalty):
    with_default = replace(model, sampling_defaults={"repetition_penalty": 1.25})
    call = read_with_settings(with_default, PromptRecord(prompt="Hi", fields=fields), Defaults({}, 8))
    assert call.requests[0].sampling.repetition_penalty == penalty
