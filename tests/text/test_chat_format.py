import json

import pytest

from tercel.core.errors import LoadError, RequestError
from tercel.core.request import GrammarSpec
from tercel.text.chat_template import ChatTemplate
from tercel.text.parsers import ChatFormat, ToolUse
from tests.text.chats import deepseek

PARAMETERS = {
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "$defs": {"city": {"enum": ["Paris", "Rome"]}},
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
QWEN3_LIKE = r"{{ tools }} <tool_call>\n{\"name\": ... </think> {{ enable_thinking }}"


@pytest.mark.parametrize(
    ("source", "parsers"),
    [
        (QWEN3_LIKE, ("hermes", "qwen3")),
        ("<|start_header_id|>ipython<|end_header_id|>", ("llama3", None)),
        ("<tool_call><function=", (None, None)),
        ("<|start_header_id|>ipython <tool_call><function=", (None, None)),
        ("<tool_call><function=f><parameter=a> </think>", ("qwen3_coder", "qwen3")),
        ("[gMASK] <tool_call><arg_key></arg_key>\n<arg_value> </think>", ("glm45", "glm45")),
        ("<tool_call><arg_key></arg_key><arg_value>", ("glm47", None)),
        ("<|tool_call>call: <channel|>", ("gemma4", "gemma4")),
        ("<|channel|>final<|message|>", ("gpt-oss", "gpt-oss")),
        ("[TOOL_CALLS] [/THINK]", ("mistral", "mistral")),
        (f"{deepseek('<|tool calls begin|>')} ```json </think>", ("deepseekv3", "qwen3")),
        (f"{deepseek('<|tool calls begin|><|Assistant|>')} thinking </think>", ("deepseekv31", "deepseek-v3")),
        ("<|tool_call|> </think></response>", ("granite", "granite")),
        ("named SmolLM", ("smollm2", None)),
        ("named SmolLM <tool_call><function=", (None, None)),
        (None, (None, None)),
    ],
)
def test_detection(byte_level, source, parsers):
    form = ChatFormat.detect(source, byte_level)
    assert (form.tool_call_parser, form.reasoning_parser) == parsers


def test_every_name_selects_its_format(byte_level):
    names = {"hermes": "hermes", "qwen": "hermes", "qwen25": "hermes", "glm": "glm45"}
    own = ["llama3", "smollm2", "qwen3_coder", "gemma4", "gpt-oss", "mistral", "glm45", "glm47", "granite"]
    names |= {name: name for name in [*own, "deepseekv3", "deepseekv31"]}
    assert {name: ChatFormat.detect(None, byte_level, name).tool_call_parser for name in names} == names
    for name, expected in (("qwen3", ""), ("qwen3-thinking", "Hm."), ("deepseek-r1", "Hm.")):
        form = ChatFormat.detect(None, byte_level, reasoning_parser=name)
        assert form.reasoning_parser == name
        assert (
            form.parser(ToolUse.read(None), form.reasoning_start("assistant\n")).push("Hm.</think>Yes.").reasoning
            == expected
        )


def test_smollm2_sees_tools_calls_and_results(smol_folder, byte_level):
    template = ChatTemplate(smol_folder)
    form = ChatFormat.detect(template.source, byte_level)
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Rome"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rome?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "sunny"},
    ]
    text = template.render(form.prepare_messages(messages, [WEATHER]), tools=[WEATHER])
    assert text.startswith("<|im_start|>system\nBe brief.\n\n")
    assert f"<tools>{json.dumps([WEATHER])}</tools>" in text
    assert 'assistant\n<tool_call>[{"name": "weather", "arguments": {"city": "Rome"}}]</tool_call><|im_end|>' in text
    assert "user\nThe function returned: sunny\nNow answer in plain words.<|im_end|>" in text


SHOWS_CALLS = "{% for call in m.tool_calls %}[{{ call.function.arguments.values() | join }}]{% endfor %}"
WRITTEN_CALL = '{"name": "weather", "arguments": {"city": "Rome"}}'


@pytest.mark.parametrize(
    ("body", "parser", "expected"),
    [
        ("{{ m.content }}" + SHOWS_CALLS, "hermes", "Rome?|[Rome]|sunny|"),
        ("{{ m.content }}{# no tool_calls #}", "hermes", f"Rome?|<tool_call>\n{WRITTEN_CALL}\n</tool_call>|sunny|"),
        ("{{ m.content }}", None, f"Rome?|[{WRITTEN_CALL}]|sunny|"),
        (
            "{{ m.content if m.role != 'tool' }}" + SHOWS_CALLS,
            "hermes",
            "Rome?|[Rome]|The function returned: sunny\nNow answer in plain words.|",
        ),
    ],
    ids=["shows all", "omits calls", "omits calls of an unknown format", "omits results"],
)
def test_a_tool_loop_is_written_out_only_where_the_template_omits_it(byte_level, tmp_path, body, parser, expected):
    source = "{{ tools or '' }}{% for m in messages %}" + body + "|{% endfor %}"
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Rome"}'}}
    messages = [
        {"role": "user", "content": "Rome?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "sunny"},
    ]
    prepared = ChatFormat.detect(source, byte_level, parser).prepare_messages(messages, None)
    assert ChatTemplate(tmp_path, source).render(prepared) == expected


def test_the_grammar_waits_only_if_reasoning_is_coming(tagged):
    form = ChatFormat.detect(QWEN3_LIKE, tagged)
    end = tagged.token_id("</think>")
    endings = {"": end, "<think>\n": end, "<think>\n\n</think>\n\n": None, "The answer is": None}
    grammar = GrammarSpec("regex", "a")
    assert {ending: form.after_reasoning(grammar, "assistant\n" + ending).after_token for ending in endings} == endings
    assert ChatFormat.detect(None, tagged).after_reasoning(grammar, "assistant\n") == grammar


@pytest.mark.parametrize(
    ("tools", "choice", "cause"),
    [
        ([CLOCK], WEATHER, "not among the tools"),
        ([CLOCK, CLOCK], None, "its own name"),
        ([], "required", "no tools"),
        ([CLOCK], "any", "must be auto"),
        ([{"type": "web_search"}], None, "must look like"),
        ([CLOCK], None, "--tool-call-parser"),
    ],
)
def test_bad_tools_name_the_cause(byte_level, tools, choice, cause):
    with pytest.raises(RequestError, match=cause):
        ChatFormat.detect(None, byte_level).shown_tools(ToolUse.read(tools, choice))


def test_an_unknown_parser_is_refused_by_name(byte_level):
    with pytest.raises(LoadError, match="--tool-call-parser pythonic is not supported"):
        ChatFormat.detect(None, byte_level, "pythonic")
