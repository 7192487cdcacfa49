import pytest

from tercel.text.parsers import Parsed, ReplyParser, ToolCall
from tercel.text.parsers.registry import REASONING_PARSERS, TOOL_CALL_PARSERS

HERMES = TOOL_CALL_PARSERS["hermes"]
LLAMA3 = TOOL_CALL_PARSERS["llama3"]
SMOLLM2 = TOOL_CALL_PARSERS["smollm2"]
FUNCTIONS = {name: {"name": name} for name in ("weather", "clock")}
PARIS = r'{"city": "Paris \"}</tool_call>\\", "days": [1, {}]}'
ROME = '{"city": "Rome"}'
BOTH = [ToolCall(0, "weather", PARIS), ToolCall(1, "weather", ROME)]
CLOCK = [ToolCall(0, "clock", "{}")]


def call(arguments, key="arguments"):
    return f'{{"name": "weather", "{key}": {arguments}}}'


def parse(pieces, form, thinking="if tagged", parallel=True):
    parser = ReplyParser(REASONING_PARSERS["qwen3"], thinking, form, FUNCTIONS, parallel)
    whole = Parsed()
    for piece in pieces:
        whole.extend(parser.push(piece))
    whole.extend(parser.finish())
    return whole


REPLIES = [
    (
        HERMES,
        f"<think>\nTwo <tool_call>s.\n</think>\n\nSure.\n<tool_call>\n{call(PARIS)}\n</tool_call>\n"
        f"<tool_call>\n{call(ROME)}\n</tool_call>\n",
        Parsed("Sure.", "Two <tool_call>s.", BOTH),
    ),
    (
        HERMES,
        f'<tool_call>{{"arguments": {ROME}, "id": 1, "name": "weather"}}',
        Parsed("", "", [ToolCall(0, "weather", ROME)]),
    ),
    (HERMES, '<tool_call>{"name": "clock"}</tool_call> Done.', Parsed("Done.", "", CLOCK)),
    (HERMES, '<tool_call>{"name": "clock", "arguments": "{}"}</tool_call>', Parsed("", "", CLOCK)),
    (HERMES, '<tool_call>{"name": "clock", "arguments": null}</tool_call>', Parsed("", "", CLOCK)),
    (HERMES, '<tool_call>{"name": "weather", "arguments": {"ci', Parsed("", "", [ToolCall(0, "weather", '{"ci')])),
    (SMOLLM2, f"<tool_call>[\n{call(PARIS)},\n{call(ROME)}\n]</tool_call>", Parsed("", "", BOTH)),
    (SMOLLM2, "No tool fits. <tool_call>[]</tool_call>", Parsed("No tool fits.")),
    (LLAMA3, f"<|python_tag|>{call(PARIS, 'parameters')}; {call(ROME, 'parameters')}", Parsed("", "", BOTH)),
    (LLAMA3, '\n{"type": "function", "name": "clock", "parameters": {}}', Parsed("", "", CLOCK)),
    (HERMES, '<tool_call>{"name": "other"}</tool_call>', Parsed("", "", [ToolCall(0, "other", "{}")])),
    (LLAMA3, '{"name": "other", "parameters": {}}', Parsed("", "", [ToolCall(0, "other", "{}")])),
    (HERMES, '<think>Ask.\n<tool_call>{"name": "clock"}</tool_call>', Parsed("", "Ask.", CLOCK)),
    (None, "<think>\nCut short </thi", Parsed("", "Cut short </thi")),
]


@pytest.mark.parametrize(("form", "text", "expected"), REPLIES)
def test_replies_cut_anywhere(form, text, expected):
    assert parse(text, form) == expected
    for cut in range(len(text)):
        assert parse([text[:cut], text[cut:]], form) == expected


@pytest.mark.parametrize("form", [None, HERMES, LLAMA3, SMOLLM2])
@pytest.mark.parametrize(
    "text",
    [
        " \nPlain <b>text</b> with a <think> inside, and <tool_",
        '{"name": "Alice", "age": 3} is JSON.\n',
        'See <tool_call>{"age": 3}</tool_call>',
        "Use the <tool_call> tag.",
        "[] and [1]",
    ],
)
def test_other_text_is_kept_exactly(form, text):
    assert parse(text, form) == Parsed(text)


def test_arguments_stream_before_the_call_ends():
    parser = ReplyParser(None, "never", HERMES, FUNCTIONS)
    assert parser.push('<tool_call>\n{"name": "weather", "arguments": {"ci').tool_calls == [
        ToolCall(0, "weather", '{"ci')
    ]
    assert parser.push('ty": "Ro').tool_calls == [ToolCall(0, None, 'ty": "Ro')]


def test_reasoning_that_the_prompt_opened():
    assert parse(["Hm.\n</think>\n\nYes."], None, "already") == Parsed("Yes.", "Hm.")


def test_without_parallel_calls_only_the_first_is_kept():
    text = f"<tool_call>[{call(PARIS)}, {call(ROME)}]</tool_call>"
    assert parse([text], SMOLLM2, parallel=False) == Parsed(tool_calls=BOTH[:1])
