"""Every tool format, parsed at any cut and enforced by llguidance, whether or not its tags are tokens."""

import json
import random
from datetime import date
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field

from tercel.core.errors import RequestError
from tercel.core.request import GrammarSpec, SamplingParams
from tercel.text.parsers import Parsed, ReplyParser, ToolCall
from tercel.text.parsers.registry import REASONING_FORMATS, TOOL_FORMATS
from tercel.text.parsers.tools import MAX_TOOLS
from tests.text.chats import SHOWS_TOOLS, TAGS, deepseek, tool

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "array", "items": {"type": "integer"}}}
WEATHER = tool("weather", {"type": "object", "properties": PROPERTIES, "required": ["city"]})
CLOCK = tool("clock")
ARGUMENTS = '{"city": "7", "days": [1, 2]}'
CALLS = [ToolCall(0, "weather", ARGUMENTS), ToolCall(1, "clock", "{}")]
AS_OBJECTS = ['{"name": "weather", "arguments": ' + ARGUMENTS + "}", '{"name": "clock", "arguments": {}}']
AS_LIST = f"[{', '.join(AS_OBJECTS)}]"

# How each family's models write `CALLS`.
SPELLINGS = {
    "hermes": "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in AS_OBJECTS),
    "llama3": "; ".join(AS_OBJECTS).replace('"arguments"', '"parameters"'),
    "smollm2": f"<tool_call>{AS_LIST}</tool_call>",
    "granite": f"<|tool_call|>{AS_LIST}",
    "mistral, older": f"[TOOL_CALLS]{AS_LIST}",
    "mistral": f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]clock[ARGS]{{}}",
    "deepseekv3": deepseek(
        f"<|tool calls begin|><|tool call begin|>function<|tool sep|>weather\n```json\n{ARGUMENTS}\n```"
        "<|tool call end|>\n<|tool call begin|>function<|tool sep|>clock\n```json\n{}\n```"
        "<|tool call end|><|tool calls end|>"
    ),
    "deepseekv31": deepseek(
        f"<|tool calls begin|><|tool call begin|>weather<|tool sep|>{ARGUMENTS}<|tool call end|>"
        "<|tool call begin|>clock<|tool sep|>{}<|tool call end|><|tool calls end|>"
    ),
    "qwen3_coder": (
        "<tool_call>\n<function=weather>\n<parameter=city>\n7\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>"
    ),
    "glm45": (
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>7</arg_value>\n<arg_key>days</arg_key>\n"
        "<arg_value>[1, 2]</arg_value>\n</tool_call>\n<tool_call>clock\n</tool_call>"
    ),
    "glm47": (
        "<tool_call>weather<arg_key>city</arg_key><arg_value>7</arg_value><arg_key>days</arg_key>"
        "<arg_value>[1, 2]</arg_value></tool_call><tool_call>clock</tool_call>"
    ),
    "gemma4": '<|tool_call>call:weather{city:<|"|>7<|"|>,days:[1,2]}<tool_call|><|tool_call>call:clock{}<tool_call|>',
    "gpt-oss": f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",  # one at most
}
UNTYPED = ["qwen3_coder", "glm45", "glm47"]
every_format = pytest.mark.parametrize("name", SPELLINGS)


def renderer_for(vocabulary, name):
    if name == "mistral, older":
        return vocabulary.renderer("{# [TOOL_CALLS] #}" + SHOWS_TOOLS, "mistral")
    return vocabulary.renderer(SHOWS_TOOLS, name)


def calls_of(name):
    return CALLS[:1] if name == "gpt-oss" else CALLS


def as_answer(name, text):
    return f"<|channel|>final<|message|>{text}" if name == "gpt-oss" else text


def parse(parser, pieces, cut_off=False):
    whole = Parsed()
    for piece in pieces:
        whole.extend(parser.push(piece))
    whole.extend(parser.finish(cut_off))
    return whole


def decoded(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


@every_format
def test_calls_are_written_allowed_and_read_as_the_family_spells_them(any_vocabulary, name):
    renderer = renderer_for(any_vocabulary, name)
    turn = any_vocabulary.turn(renderer, tools=[WEATHER, CLOCK], tool_choice="required")
    expected = Parsed(tool_calls=calls_of(name))
    assert renderer.format.tool_format.write(decoded(expected)) == SPELLINGS[name]
    assert turn.allows(SPELLINGS[name])
    assert turn.read(SPELLINGS[name]) == expected
    assert not turn.allows(SPELLINGS[name].replace("2]", "2.5]"))
    assert not turn.allows(as_answer(name, "Sunny."))


@every_format
def test_a_reply_that_a_limit_cuts_leaks_no_tag_and_completes_no_arguments(vocabulary, name):
    new_parser = vocabulary.turn(renderer_for(vocabulary, name), tools=[WEATHER, CLOCK]).rendered.new_parser
    text = SPELLINGS[name]
    for cut in range(len('{"name": "weather"') if name == "llama3" else 0, len(text)):
        assert parse(new_parser(), [text[:cut], text[cut:]]) == Parsed(tool_calls=calls_of(name))
        reply = parse(new_parser(), [text[:cut]], cut_off=True)
        assert reply.content == ""
        for part, whole in zip(reply.tool_calls, CALLS, strict=False):
            assert part.name == whole.name
            assert whole.arguments.startswith(part.arguments.removesuffix("\\n"))


@every_format
def test_arguments_stream_before_their_call_ends(vocabulary, name):
    parser = vocabulary.turn(renderer_for(vocabulary, name), tools=[WEATHER]).rendered.new_parser()
    start = SPELLINGS[name].partition("7")[0]
    assert parser.push(start + "Ro").tool_calls == [ToolCall(0, "weather", '{"city": "Ro')]


@every_format
def test_a_call_of_a_tool_that_was_not_offered_is_a_call(vocabulary, name):
    reply = vocabulary.turn(renderer_for(vocabulary, name), tools=[tool("other")]).read(SPELLINGS[name])
    assert (reply.content, [call.name for call in reply.tool_calls]) == ("", [call.name for call in calls_of(name)])


@every_format
def test_text_that_mentions_a_tag_stays_text(vocabulary, name):
    renderer = renderer_for(vocabulary, name)
    text = f"Use the {renderer.format.tool_format.open_tag} tag, as in a < b."
    assert vocabulary.turn(renderer, tools=[CLOCK]).read(text) == Parsed(text)


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("qwen3_coder", "Now.\n<function=clock>\n</function>\n</tool_call>", "Now."),
        ("qwen3_coder", "<tool_call><function=clock></tool_call>\nDone.", "Done."),
        ("granite", '<tool_call>[{"arguments": {}, "name": "clock"}]', ""),
        ("mistral", '[TOOL_CALLS] [{"name": "clock", "arguments": {}, "id": "abcdefghi"}]', ""),
        ("mistral", "Now.[TOOL_CALLS]clock[CALL_ID]abcdefghi[ARGS]{}", "Now."),
        ("mistral", "[TOOL_CALLS]clock{}", ""),
        ("glm47", "Now.\n<tool_call>clock\n</tool_call><|observation|>Invented.", "Now."),
        ("gemma4", "<|tool_call>call:clock<tool_call|><|tool_response>Invented.", ""),
        ("gpt-oss", " to=functions.clock<|channel|>commentary json<|message|>{}<|call|>Invented.", ""),
        ("llama3", '<|python_tag|>{"name": "clock", "parameters": {}}<|eom_id|>Invented.', ""),
    ],
)
def test_other_spellings_and_end_tokens(vocabulary, name, text, content):
    reply = vocabulary.turn(renderer_for(vocabulary, name), tools=[CLOCK]).read(text)
    assert reply == Parsed(content, "", [ToolCall(0, "clock", "{}")])


def test_gemmas_values_may_also_be_json_or_bare(vocabulary):
    text = '<|tool_call>call:clock{"a": "x,}", <|"|>b:<|"|>: [None, 1e3, {c: New York},], d:<|"|> "\\ <|"|>,}'
    arguments = {"a": "x,}", "b:": [None, 1000, {"c": "New York"}], "d": ' "\\ '}
    turn = vocabulary.turn(renderer_for(vocabulary, "gemma4"), tools=[CLOCK])
    assert decoded(turn.read(text)) == [("clock", arguments)]


@pytest.mark.parametrize("name", UNTYPED)
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '\n  "indented" \\n\n', '\n  "indented" \\n\n'),
        ({"type": "string"}, "", ""),
        ({"$ref": "#/$defs/zip"}, "12345", "12345"),
        ({"type": "string", "pattern": ".+"}, '"exact words"', '"exact words"'),
        ({"enum": ["a"]}, '"a"', "a"),
        ({"type": "object"}, "{'a': [True, None]}", {"a": [True, None]}),
        ({"type": "array"}, "{1, 2}", "{1, 2}"),
        ({"type": ["array", "string"]}, "['a']", "['a']"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "false", False),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "3", "3"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "3", 3),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"allOf": [{"type": "object"}]}, '{"a": [1]}', {"a": [1]}),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({"type": 3, "enum": "broken"}, "x", "x"),
        (True, "[1]", [1]),
    ],
)
def test_an_untyped_value_takes_its_type_from_the_schema(vocabulary, name, schema, text, value):
    definitions = {"zip": {"type": "string", "pattern": "^[0-9]{5}$"}, "loop": {"$ref": "#/$defs/loop"}}
    renderer = renderer_for(vocabulary, name)
    turn = vocabulary.turn(renderer, tools=[tool("f", {"properties": {"a": schema}, "$defs": definitions})])
    [(_, arguments)] = decoded(turn.read(renderer.format.tool_format.write([("f", {"a": text})])))
    assert (arguments, type(arguments["a"])) == ({"a": value}, type(value))


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("Rome\n<parameter=days>\n[1]\n", {"city": "Rome", "days": [1]}),
        ("Rome\n", {"city": "Rome"}),
        ("a <parameter=days>\n</parameter>\n", {"city": "a <parameter=days>"}),
        ("a\n<parameter=city>\n</function>\nb\n</parameter>\n", {"city": "a\n<parameter=city>\n</function>\nb"}),
    ],
)
def test_a_value_that_qwen_leaves_open_ends_at_the_next_key_or_with_its_call(vocabulary, written, arguments):
    text = f"<tool_call>\n<function=weather>\n<parameter=city>\n{written}</function>\n</tool_call>"
    new_parser = vocabulary.turn(renderer_for(vocabulary, "qwen3_coder"), tools=[WEATHER]).rendered.new_parser
    assert decoded(parse(new_parser(), [text])) == decoded(parse(new_parser(), text)) == [("weather", arguments)]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Step(Closed):
    Name: Literal["up", "down, or 1", 3]
    then: "Step | None" = None


class Plan(Closed):
    title: Annotated[str, Field(min_length=2, max_length=4)]
    body: str
    note: str | None = None
    code: Annotated[str, Field(pattern="^[0-9]{2}$")] = "00"
    day: date | None = None
    count: Annotated[int, Field(ge=3, le=20)]
    urgent: bool = False
    steps: Annotated[list[Step], Field(min_length=1, max_length=2)]
    pair: tuple[Literal[1], bool] = (1, True)
    flags: dict[str, bool] = Field(default_factory=dict)


@every_format
@pytest.mark.parametrize("tags", ["special", "spelled"])
def test_random_logits_under_the_grammar_give_valid_calls(vocabularies, tags, name):
    vocabulary = vocabularies[tags]
    # Random letters would never spell the tag that ends a string.
    schema = json.dumps(Plan.model_json_schema())
    schema = schema.replace('"type": "string"', '"type": "string", "maxLength": 3') if tags == "spelled" else schema
    if tags == "spelled" and name in (*UNTYPED, "gemma4", "gpt-oss"):
        schema = json.dumps(Step.model_json_schema())
    model = Plan if "Plan" in schema else Step
    turn = vocabulary.turn(
        renderer_for(vocabulary, name), tools=[tool("plan", json.loads(schema)), CLOCK], tool_choice=tool("plan")
    )
    generator = np.random.default_rng(0)
    for _ in range(4):
        reply = turn.read(turn.random_reply(generator, favoured='"}],'))
        [call] = reply.tool_calls
        assert call.name == "plan"
        model.model_validate_json(call.arguments)


@pytest.mark.parametrize("name", [*UNTYPED, "gemma4"])
def test_raw_values_are_held_to_their_schema(any_vocabulary, name):
    renderer = renderer_for(any_vocabulary, name)
    schema = Plan.model_json_schema()
    schema["properties"] = dict(sorted(schema["properties"].items()))
    turn = any_vocabulary.turn(renderer, tools=[tool("plan", schema)], tool_choice="required")
    plan = {"body": 'if a < b:\n    print("é")\n', "count": 3, "steps": [{"Name": 3}], "title": "abcd"}
    changes = [
        ({}, True),
        ({"note": None, "urgent": True, "flags": {"x": False}}, True),
        ({"steps": [{"Name": "up", "then": {"Name": "down, or 1", "then": None}}]}, True),
        ({"title": "a"}, False),
        ({"title": "abcde"}, False),
        ({"count": 2}, False),
        ({"steps": []}, False),
        ({"steps": [{"Name": 3}] * 3}, False),
        ({"steps": [{"Name": 3, "then": {}}]}, False),
        ({"flags": {"x": 1}}, False),
        ({"other": 1}, False),
    ]
    for change, is_valid in changes:
        arguments = dict(sorted((plan | change).items()))
        text = renderer.format.tool_format.write([("plan", arguments)])
        assert turn.allows(text) == is_valid, change
        assert decoded(turn.read(text)) == [("plan", arguments)]
    assert not turn.allows(renderer.format.tool_format.write([("plan", {"body": ""})]))


@pytest.mark.parametrize("name", UNTYPED)
def test_a_strict_tool_is_refused_if_tags_cannot_enforce_it(vocabulary, name):
    renderer = renderer_for(vocabulary, name)
    parameters = {"type": "object", "minProperties": 1}
    with pytest.raises(RequestError, match="the tool 'f' has minProperties"):
        vocabulary.turn(renderer, tools=[tool("f", parameters, strict=True)])
    turn = vocabulary.turn(renderer, tools=[tool("f", parameters)], tool_choice="required")
    assert turn.allows(renderer.format.tool_format.write([("f", {"a": 1})]))


@every_format
def test_each_choice_allows_its_own_replies_to_one_prompt(any_vocabulary, name):
    renderer = renderer_for(any_vocabulary, name)
    write = renderer.format.tool_format.write
    loose = tool("loose", {"properties": {"days": {"type": "array", "uniqueItems": True}}})
    tools = [tool("weather", WEATHER["function"]["parameters"], strict=True), loose]
    replies = {
        "text": as_answer(name, "It is sunny."),
        "json": as_answer(name, '{"name":"Ann"}'),
        "weather": write([("weather", {"city": "Rome"})]),
        "wrong": write([("weather", {"town": "Rome"})]),
        "loose": write([("loose", {"days": [1]})]),
        "two": write([("weather", {"city": "Rome"})] * 2),
    }
    free_text = {"text"} if name == "llama3" else {"text", "json"}
    two = set() if name == "gpt-oss" else {"two"}
    answer = GrammarSpec("json_schema", '{"type": "object", "additionalProperties": {"type": "string"}}')
    cases = [
        ({}, {"weather", "loose", *two, *free_text}),
        ({"parallel_tool_calls": False}, {"weather", "loose", *free_text}),
        ({"tool_choice": "required"}, {"weather", "loose", *two}),
        ({"tool_choice": tool("weather")}, {"weather"}),
        ({"allowed_tools": ["loose"]}, {"loose", *free_text}),
        ({"allowed_tools": ["loose"], "tool_choice": "required"}, {"loose"}),
        ({"answer_schema": answer}, {"weather", "loose", "json", *two}),
    ]
    turns = [any_vocabulary.turn(renderer, tools=tools, **fields) for fields, _ in cases]
    assert len({turn.prompt for turn in turns}) == 1
    for turn, (fields, expected) in zip(turns, cases, strict=True):
        assert {kind for kind, text in replies.items() if turn.allows(text)} == expected, fields
    assert turns[-1].read(replies["json"]) == Parsed('{"name":"Ann"}')


@pytest.mark.parametrize(
    ("name", "usual", "other"), [("granite", "<|tool_call|>", "<tool_call>"), ("qwen3_coder", "<tool_call>\n", "")]
)
def test_a_familys_other_opening_is_enforced_too(any_vocabulary, name, usual, other):
    renderer = renderer_for(any_vocabulary, name)
    tools = [tool("weather", WEATHER["function"]["parameters"], strict=True), CLOCK]
    text = SPELLINGS[name].replace(usual, other, 1)
    turn = any_vocabulary.turn(renderer, tools=tools)
    assert [turn.allows(f"Wait.\n{reply}") for reply in (text, text.replace("city", "town"))] == [True, False]


@every_format
def test_without_calls_any_answer_is_allowed_and_tools_are_shown_only_if_calls_can_be_barred(any_vocabulary, name):
    renderer = renderer_for(any_vocabulary, name)
    tools = [WEATHER, CLOCK]
    turn = any_vocabulary.turn(renderer, tools=tools, tool_choice="none")
    for answer in ("<html></html>", "<tools/>", '{"name": "Ann"}', "[1, 2]", " and so on"):
        assert turn.allows(as_answer(name, answer))
    has_tokens = any_vocabulary.tokenizer.token_id("<tool_call>") is not None
    can_bar = name == "gpt-oss" or (has_tokens and name not in ("llama3", "granite", "qwen3_coder"))
    assert turn.allows(SPELLINGS[name]) != can_bar
    assert turn.prompt == any_vocabulary.turn(renderer, tools=tools if can_bar else []).prompt


@pytest.mark.parametrize("name", ["hermes", "glm47", "gemma4", "gpt-oss"])
def test_the_most_tools_can_be_enforced(vocabulary, name):
    renderer = renderer_for(vocabulary, name)
    tools = [tool(f"mcp__server__tool_{index}", WEATHER["function"]["parameters"]) for index in range(MAX_TOOLS)]
    turn = vocabulary.turn(renderer, tools=tools, tool_choice="required")
    assert turn.allows(renderer.format.tool_format.write([("mcp__server__tool_1000", {"city": "Rome"})]))


def test_references_cannot_multiply_the_work_of_a_grammar(vocabulary):
    wide = {"type": "object", "properties": {"a": {"const": "x" * 50_000}}}
    properties = {f"p{index}": {"$ref": "#/$defs/wide"} for index in range(500)}
    tools = [tool("f", {"properties": properties, "$defs": {"wide": wide}})]
    with pytest.raises(RequestError, match="too large to be enforced"):
        vocabulary.turn(renderer_for(vocabulary, "glm47"), tools=tools, tool_choice="required")


def test_a_grammar_allows_the_token_that_ends_a_call(vocabulary):
    for name in ("glm47", "gemma4", "gpt-oss"):
        renderer = renderer_for(vocabulary, name)
        turn = vocabulary.turn(renderer, tools=[WEATHER, CLOCK], tool_choice="required")
        assert turn.allows(SPELLINGS[name] + renderer.format.tool_format.end_token)
        assert not vocabulary.turn(renderer, sampling=SamplingParams(ignore_eos=True)).rendered.sampling.stop_token_ids


def test_special_tokens_that_are_not_tags_stay_out_of_the_reply(vocabulary):
    renderer = renderer_for(vocabulary, "granite")
    assert vocabulary.turn(renderer, tools=[CLOCK]).read("a<bos>b").content == "ab"
    shown = SamplingParams(skip_special_tokens=False)
    assert vocabulary.turn(renderer, sampling=shown, tools=[CLOCK]).read("a<bos>b").content == "a<bos>b"


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: type(form).__name__)
def test_damaged_replies_cut_in_any_way_give_one_result(form):
    generator = random.Random(0)
    functions = {entry["function"]["name"]: entry["function"] for entry in (WEATHER, CLOCK)}
    for _ in range(150):
        text = form.write(decoded(Parsed(tool_calls=CALLS)))
        for _ in range(generator.randrange(5)):
            at = generator.randrange(len(text) + 1)
            extra = generator.choice(generator.choice([TAGS, form.tags, '{}[]",:;\\< \nx']))
            text = text[:at] + extra + text[at + generator.choice([0, 1, 9, 200]) :]
        reasoning = generator.choice(REASONING_FORMATS)
        start = generator.choice(["never", "if tagged", "if tagged", "already"])
        cut_off = generator.random() < 0.5
        cuts = sorted(generator.choices(range(len(text) + 1), k=5))
        pieces = [text[begin:end] for begin, end in zip([0, *cuts], [*cuts, None], strict=True)]
        replies = [
            parse(ReplyParser(reasoning, start, form, functions), cut, cut_off) for cut in ([text], text, pieces)
        ]
        assert replies[0] == replies[1] == replies[2], text
