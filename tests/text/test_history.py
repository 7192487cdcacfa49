"""Conversations that a template would refuse or spoil. Each template here has one of the limits that real ones have."""

import pytest

from tercel.text.parsers.broken_json import arguments_object
from tests.text.chats import call, tool

CALLS = "{% for c in m.tool_calls %}({{ c.function.arguments.values() | join }}){% endfor %}"
ALTERNATES = (
    "{% if m.role != 'tool' and not m.tool_calls and m.role != 'system' %}"
    "{{ raise_exception('alternate') if (m.role == 'user') != (ns.turns % 2 == 0) or not m.content }}"
    "{% set ns.turns = ns.turns + 1 %}{% endif %}"
)
LATER_SYSTEM = "{{ raise_exception('system') if m.role == 'system' and not loop.first }}"
READS_PARTS = "{{ m.content if m.content is string else m.content[0].thinking ~ m.content[-1].text }}"
ROLES = {"S": "system", "D": "developer", "U": "user", "A": "assistant", "T": "tool"}


def template(check="", body="{{ m.content }}" + CALLS):
    start = "{% set ns = namespace(turns=0) %}{{ tools or '' }}"
    return start + "{% for m in messages %}" + check + "{{ m.role[0] }}:" + body + "|{% endfor %}"


def messages(*items):
    """Text stands for a message, whose role it starts with. "T1" answers the call with the id 1."""
    return [
        item if isinstance(item, dict) else {"role": ROLES[item[0]], "content": item, "tool_call_id": item[1:]}
        for item in items
    ]


def calling(*ids, **fields):
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [call(i, "f", f'{{"key": "{i}"}}') for i in ids],
        **fields,
    }


@pytest.mark.parametrize(
    ("source", "chat", "expected"),
    [
        (template(), ["S", "D", "U", "U", "A", "S"], "s:S|s:D|u:U|u:U|a:A|s:S|"),
        (template(LATER_SYSTEM), ["S", "D", "U", "S1", "A", "S2", "U", "A", "S3"], "s:S+D|u:U+S1|a:A|u:S2+U|a:A|u:S3|"),
        (template(LATER_SYSTEM), ["U", calling("1"), "T1", "S"], "u:U|a:(1)|t:T1+S|"),
        (template(body="{{ m.content if m.role != 'system' }}"), ["S", "U", "A", "U"], "u:S+U|a:A|u:U|"),
        (
            template(ALTERNATES),
            ["S", "A", "U", "U", "A", calling("1"), "T1", "U"],
            "s:S|u: |a:A|u:U+U|a:A(1)|t:T1|a: |u:U|",
        ),
        (template(ALTERNATES), ["U", {"role": "assistant", "content": ""}, "U"], "u:U|a: |u:U|"),
        (template(), ["U", calling("1", "2"), "T2", "T1"], "u:U|a:(1)(2)|t:T1|t:T2|"),
        (
            template("{{ raise_exception('one') if m.tool_calls | length > 1 }}"),
            ["U", calling("1", "2", content="A"), "T2", "T1"],
            "u:U|a:A(1)|t:T1|a:(2)|t:T2|",
        ),
        (
            template(
                "{{ raise_exception('both') if m.content and m.thinking }}", "{{ m.thinking }}{{ m.content }}" + CALLS
            ),
            ["U", calling("1", content="A", reasoning_content="R"), "T1"],
            "u:U|a:R+A(1)|t:T1|",
        ),
        (
            template("{{ raise_exception('lone') if m.role == 'tool' and not loop.previtem.tool_calls }}"),
            ["U", "A", "T1", calling("2"), "T2"],
            "u:U|a:A|u:The function returned: T1\nNow answer in plain words.|a:(2)|t:T2|",
        ),
        (template(body="{{ m.reasoning }}{{ m.content }}"), ["U", {"role": "assistant", "thinking": "R"}], "u:U|a:R|"),
        (
            template(body=READS_PARTS),
            ["U", {"role": "assistant", "content": "A", "reasoning_content": "R"}, "U"],
            "u:U|a:RA|u:U|",
        ),
    ],
)
def test_a_conversation_is_fitted_to_its_template(vocabulary, source, chat, expected):
    assert vocabulary.turn(vocabulary.renderer(source), messages(*chat)).prompt == expected.replace("+", "\n\n")


def test_a_system_message_that_only_a_last_question_would_carry_stays_in_a_tool_loop(vocabulary):
    system = "{{ messages[0].content ~ '\n\n' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
    source = "{% for m in messages if m.role != 'system' %}" + system + "{{ m.content }}" + CALLS + "|{% endfor %}"
    renderer = vocabulary.renderer("{{ tools or '' }}" + source)
    prompts = [vocabulary.turn(renderer, messages("S", "U", *loop)).prompt for loop in ([], [calling("1"), "T1"])]
    assert prompts == ["S\n\nU|", "S\n\nU|(1)|T1|"]


def test_foreign_ids_become_nine_letters_or_digits_and_stay_paired(vocabulary):
    ids = "{% for id in m.tool_calls | map(attribute='id') | list + [m.tool_call_id] if id %}"
    ids += "{{ raise_exception('id') if id | length != 9 }} {{ id }} {% endfor %}"
    renderer = vocabulary.renderer(template(body="{{ m.content }}" + CALLS + ids))
    chat = messages("U", calling("toolu_01", "abcDEF123"), "Ttoolu_01", "TabcDEF123")
    shown = [word for word in vocabulary.turn(renderer, chat).prompt.split() if word.isalnum()]
    assert shown == [shown[0], "abcDEF123"] * 2
    assert len(shown[0]) == 9


def test_text_that_would_follow_its_results_becomes_reasoning_only_in_the_open_turn(vocabulary):
    body = "{{ m.thinking }}" + CALLS + "{{ m.content if not m.tool_calls }}"
    body += "{{ loop.previtem.content if m.role == 'tool' }}"
    chat = messages("U", calling("1", content="A"), "T1", "U", calling("2", content="B"), "T2")
    assert vocabulary.turn(vocabulary.renderer(template(body=body)), chat).prompt == "u:U|a:(1)|t:T1A|u:U|a:B(2)|t:T2|"


@pytest.mark.parametrize(("shows_tools", "kept"), [("", ""), ("{{ tools or '' }}", "Ann Hm ")])
def test_a_written_call_keeps_its_other_keys_only_if_the_template_shows_tools(vocabulary, shows_tools, kept):
    source = shows_tools + "{% for m in messages %}{{ m.name }}{{ m.reasoning_content }}{{ m.content }}{% endfor %}"
    chat = messages("U", calling("1", name="Ann ", reasoning_content="Hm "))
    assert vocabulary.turn(vocabulary.renderer(source, "hermes"), chat).prompt.startswith(f"U{kept}<tool_call>")


def test_an_earlier_calls_endless_name_is_cut(vocabulary):
    renderer = vocabulary.renderer(template(body="{{ m.content }}{{ m.tool_calls or '' }}"))
    chat = messages("U", {"role": "assistant", "tool_calls": [call("1", "x" * 10_000, "{}")]})
    assert vocabulary.turn(renderer, chat).prompt.count("x") == 256


def test_tools_are_described_for_a_template_that_reads_them_only_from_messages(vocabulary):
    renderer = vocabulary.renderer("{% for m in messages %}{{ m.tools }}{{ m.content }}{% endfor %}", "hermes")
    assert '"name": "clock"' in vocabulary.turn(renderer, tools=[tool("clock")]).prompt


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"text": "Tea was', {"text": "Tea was"}),
        ('{"a": [1, {"b": "}\\"', {"a": [1, {"b": '}"'}]}),
        ('{"a": "x\\u00', {"a": "x"}),
        ('{"a": "x\\ud83d', {"a": "x?"}),
        ('{"a": 1, "b": tr', {"a": 1}),
        ('{"a": 1, "b"', {"a": 1}),
        ('{"te', {}),
        ('{"a": "two\nlines"}', {"a": "two\nlines"}),
        ('"{\\"a\\": 1}"', {"a": 1}),
        ("", {}),
        ("null", {}),
        (None, {}),
        ({"a": 1}, {"a": 1}),
        ("[1]", {"arguments": [1]}),
        ("ls -l", {"arguments": "ls -l"}),
        pytest.param("[" * 100_000, {"arguments": "[" * 100_000}, id="deep"),
    ],
)
def test_any_arguments_become_an_object(arguments, expected):
    assert arguments_object(arguments) == expected
