import json

import numpy as np
import pytest

from tercel.core.errors import LoadError, RequestError
from tercel.core.request import GrammarSpec
from tercel.sampling.grammar import GrammarCompiler
from tercel.text.chat_template import ChatTemplate
from tercel.text.parsers import ChatFormat, Parsed, ToolCall
from tercel.text.parsers.registry import TOOL_FORMATS

PARAMETERS = {
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "$defs": {"city": {"enum": ["Paris", "Rome"]}},
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
UNENFORCEABLE = {"properties": {"days": {"type": "array", "uniqueItems": True}}}
LOOSE = {"type": "function", "function": {"name": "loose", "parameters": UNENFORCEABLE}}
VALID = [("clock", {}), ("weather", {"city": "Paris"}), ("weather", {"city": "Rome"})]
QWEN3_LIKE = r"{{ tools }} <tool_call>\n{\"name\": ... </think> {{ enable_thinking }}"
VOCAB_SIZE = 49_216
EOS = 2


@pytest.fixture(scope="module", params=["byte_level", "tagged"])
def tokenizer_and_compiler(request):
    tokenizer = request.getfixturevalue(request.param)
    return tokenizer, GrammarCompiler(tokenizer.to_json(), VOCAB_SIZE, [EOS])


@pytest.mark.parametrize(
    ("source", "parsers"),
    [
        (QWEN3_LIKE, ("hermes", "qwen3")),
        ("<|start_header_id|>ipython<|end_header_id|>", ("llama3", None)),
        ("<tool_call><function=", (None, None)),
        ("<|start_header_id|>ipython <tool_call><function=", (None, None)),
        ("named SmolLM", ("smollm2", None)),
        ("named SmolLM <tool_call><function=", (None, None)),
        (None, (None, None)),
    ],
)
def test_detection(byte_level, source, parsers):
    form = ChatFormat.detect(source, byte_level)
    assert (form.tool_call_parser, form.reasoning_parser) == parsers


def test_every_name_selects_its_format(byte_level):
    names = {"hermes": "hermes", "qwen": "hermes", "qwen25": "hermes", "llama3": "llama3", "smollm2": "smollm2"}
    assert {name: ChatFormat.detect(None, byte_level, name).tool_call_parser for name in names} == names
    for name, expected in (("qwen3", ""), ("qwen3-thinking", "Hm."), ("deepseek-r1", "Hm.")):
        form = ChatFormat.detect(None, byte_level, reasoning_parser=name)
        assert form.reasoning_parser == name
        assert form.parser("assistant\n").push("Hm.</think>Yes.").reasoning == expected


@pytest.mark.parametrize("parser", [tool_format.name for tool_format in TOOL_FORMATS])
def test_what_a_format_writes_is_allowed_and_read_back_at_any_cut(tokenizer_and_compiler, parser):
    tokenizer, compiler = tokenizer_and_compiler
    form = ChatFormat.detect(None, tokenizer, parser)
    text = form.tool_format.write(VALID)
    assert accepts(compiler, tokenizer, form.tool_grammar([CLOCK, WEATHER], "required"), text)
    calls = [ToolCall(index, name, json.dumps(arguments)) for index, (name, arguments) in enumerate(VALID)]
    for cut in range(len(text)):
        reader = form.parser("", [CLOCK, WEATHER])
        reply = reader.push(text[:cut])
        reply.extend(reader.push(text[cut:]))
        reply.extend(reader.finish())
        assert reply == Parsed(tool_calls=calls)


@pytest.mark.parametrize("parser", ["qwen25", "llama3", "smollm2"])
@pytest.mark.parametrize(
    ("choice", "parallel", "most"), [("required", True, 2), ("required", False, 1), (WEATHER, True, 1)]
)
def test_random_logits_under_the_grammar_give_valid_calls(tokenizer_and_compiler, parser, choice, parallel, most):
    tokenizer, compiler = tokenizer_and_compiler
    form = ChatFormat.detect(None, tokenizer, parser)
    random = np.random.default_rng(0)
    counts = set()
    for _ in range(8):
        grammar = compiler.compile(form.tool_grammar([CLOCK, WEATHER], choice, parallel))
        ids = []
        while EOS not in ids:
            logits = random.random(VOCAB_SIZE, dtype=np.float32)
            grammar.mask(logits)
            ids.append(int(logits.argmax()))
            grammar.accept(ids[-1])
        reply = form.parser("", [CLOCK, WEATHER], choice).push(tokenizer.decode(ids))
        assert reply.content == ""
        for call in reply.tool_calls:
            assert (call.name, json.loads(call.arguments)) in (VALID if choice == "required" else VALID[1:])
        counts.add(min(len(reply.tool_calls), 2))
    assert min(counts) > 0
    assert max(counts) == most


@pytest.mark.parametrize("parser", ["hermes", "llama3", "smollm2"])
def test_strict_tools_allow_text_or_valid_calls(tokenizer_and_compiler, parser):
    tokenizer, compiler = tokenizer_and_compiler
    form = ChatFormat.detect(None, tokenizer, parser)
    assert form.tool_grammar([WEATHER], "auto") is None
    strict = {"type": "function", "function": {**WEATHER["function"], "strict": True}}
    spec = form.tool_grammar([strict, LOOSE], "auto")
    write = form.tool_format.write
    texts = {
        "It is sunny.": True,
        write([("weather", {"city": "Rome"})]): True,
        write([("weather", {"city": "Oslo"})]): False,
        write([("loose", {"days": [1, 2]})]): True,
    }
    assert {text: accepts(compiler, tokenizer, spec, text) for text in texts} == texts


@pytest.mark.parametrize("parser", ["hermes", "llama3", "smollm2"])
def test_a_response_format_leaves_room_for_calls(tokenizer_and_compiler, parser):
    tokenizer, compiler = tokenizer_and_compiler
    form = ChatFormat.detect(None, tokenizer, parser)
    schema = GrammarSpec("json_schema", '{"type": "object", "additionalProperties": {"type": "string"}}')
    call = form.tool_format.write([("weather", {"city": "Rome"})])
    answers = ['{"a": "b"}', '{"name":"Ann", "b": ""}']
    for choice, expected in (("auto", [call, *answers]), ("required", [call])):
        spec = form.tool_grammar([WEATHER], choice, answer=schema)
        texts = [call, *answers, '{"a": 1}', "It is sunny."]
        assert [text for text in texts if accepts(compiler, tokenizer, spec, text)] == expected
    assert form.tool_grammar([WEATHER], "none", answer=schema) is None
    for answer in answers:
        reader = form.parser("", [WEATHER])
        assert reader.push(answer).content + reader.finish().content == answer


def accepts(compiler, tokenizer, spec, text):
    grammar = compiler.compile(spec)
    try:
        for token in [*tokenizer.encode(text), EOS]:
            grammar.accept(token)
    except RequestError:
        return False
    return True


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

    for_own_template = ChatFormat.detect(QWEN3_LIKE, byte_level).prepare_messages(messages, [WEATHER])
    assert for_own_template[2]["tool_calls"][0]["function"]["arguments"] == {"city": "Rome"}
    assert for_own_template[::3] == messages[::3]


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


@pytest.mark.parametrize(("shows_tools", "kept"), [("", {}), ("{{ tools }}", {"name": "a", "reasoning_content": "hm"})])
def test_a_written_call_keeps_its_other_keys_only_if_the_template_shows_tools(byte_level, shows_tools, kept):
    source = shows_tools + "{% for m in messages %}{{ m.content }}{% endfor %}"
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Rome"}'}}
    message = {"role": "assistant", "name": "a", "reasoning_content": "hm", "tool_calls": [call]}
    prepared = ChatFormat.detect(source, byte_level, "hermes").prepare_messages([message], None)
    assert prepared == [{"role": "assistant", "content": f"<tool_call>\n{WRITTEN_CALL}\n</tool_call>", **kept}]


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
        ChatFormat.detect(None, byte_level).offered_tools(tools, choice)


def test_an_unknown_parser_is_refused_by_name(byte_level):
    with pytest.raises(LoadError, match="--tool-call-parser pythonic is not supported"):
        ChatFormat.detect(None, byte_level, "pythonic")
