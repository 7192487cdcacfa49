"""Every reasoning format: its parser, its switches, and what it means for grammars and stop strings."""

import pytest

from tercel.core.errors import RequestError
from tercel.core.request import GrammarSpec, SamplingParams
from tercel.text.parsers import Parsed, ToolCall
from tests.text.chats import SHOWS_TOOLS, tool

ANALYSIS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
# The end of a prompt, and a reply with a place for the reasoning and one for the answer.
REPLIES = [
    ("qwen3", "assistant\n", "<think>\n{}\n</think>{}"),
    ("qwen3", "<think>\n", "{}\n</think>{}"),
    ("deepseek-v3", "<think>", "{}</think>{}"),
    ("glm45", "<|assistant|>", "<think>{}</think>{}"),
    ("mistral", "[/INST]", "[THINK]{}[/THINK]{}"),
    ("gemma4", "model\n", "<|channel>thought\n{}\n<channel|>{}"),
    ("gpt-oss", "<|start|>assistant", ANALYSIS + FINAL + "{}"),
]
every_reply = pytest.mark.parametrize(("name", "ending", "reply"), REPLIES)


def turn_of(vocabulary, name, ending, tool_call_parser=None, **fields):
    template = SHOWS_TOOLS + "{{ " + repr(ending) + " }}"
    return vocabulary.turn(vocabulary.renderer(template, tool_call_parser, name), **fields)


@every_reply
def test_reasoning_is_kept_apart_wherever_a_limit_cuts_it(any_vocabulary, name, ending, reply):
    turn = turn_of(any_vocabulary, name, ending)
    text = reply.format("Hm.", "Yes.")
    assert turn.read(text) == Parsed("Yes.", "Hm.")
    for cut in range(len(text)):
        part = turn.read(text[:cut], "length")
        assert "Hm.".startswith(part.reasoning.rstrip())
        assert "Yes.".startswith(part.content)


@every_reply
def test_stop_strings_apply_to_the_answer(any_vocabulary, name, ending, reply):
    turn = turn_of(any_vocabulary, name, ending, sampling=SamplingParams(stop=["France", "\n", "<"]))
    space = "" if name == "gpt-oss" else "\n\n"
    assert turn.read(reply.format("France?\nHm.", space + "Paris, France.")) == Parsed("Paris, ", "France?\nHm.")


@pytest.mark.parametrize(
    ("text", "content"), [("Paris, France.", "Paris, "), (" <thin France", " <thin "), ("<t", "<t")]
)
def test_stop_strings_apply_at_once_to_a_reply_without_reasoning(vocabulary, text, content):
    turn = turn_of(vocabulary, "qwen3", "assistant\n", sampling=SamplingParams(stop=["France"]))
    assert turn.read(text) == Parsed(content)


@every_reply
@pytest.mark.parametrize(
    "grammar",
    [GrammarSpec("json_schema", '{"enum": [12]}'), GrammarSpec("regex", "1[2}]"), GrammarSpec("ebnf", 'root ::= "12"')],
    ids=lambda grammar: grammar.kind,
)
def test_a_grammar_applies_to_the_answer(vocabulary, name, ending, reply, grammar):
    turn = turn_of(vocabulary, name, ending, sampling=SamplingParams(grammar=grammar))
    assert [turn.allows(reply.format("Hm.", answer)) for answer in ("12", "13", "")] == [True, False, False]
    assert turn.read(reply.format("Hm.", "12")) == Parsed("12", "Hm.")


def test_a_named_parser_does_not_make_a_grammar_wait_for_reasoning_that_never_comes(vocabulary):
    turn = turn_of(vocabulary, "qwen3", "assistant\n", answer_schema=GrammarSpec("json_schema", '{"enum": [12]}'))
    assert [turn.allows(text) for text in ("12", "Hello")] == [True, False]


def test_glms_line_break_before_its_reasoning_goes_into_a_constrained_prompt(vocabulary):
    turn = turn_of(vocabulary, "glm45", "<|assistant|>", "glm45", tools=[tool("clock", strict=True)])
    assert turn.prompt.endswith("<|assistant|>\n")
    assert turn.allows("<think>Hm.</think>\n<tool_call>clock\n</tool_call>")


def test_granites_answer_loses_its_tags(any_vocabulary):
    turn = turn_of(any_vocabulary, "granite", "<|end_of_role|>")
    assert turn.read("<think>Hm.</think><response>Yes.</response>") == Parsed("Yes.", "Hm.")


def test_harmonys_messages(any_vocabulary):
    turn = turn_of(any_vocabulary, "gpt-oss", "<|start|>assistant", "gpt-oss", tools=[tool("clock", strict=True)])
    thought = ANALYSIS.format("Hm.")
    preamble = ANALYSIS.format("Wait.").replace("analysis", "commentary")
    text = f"{thought}{preamble}<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{{}}"
    assert turn.allows(text)
    assert turn.read(text + "<|call|>") == Parsed("Wait.", "Hm.", [ToolCall(0, "clock", "{}")])
    assert turn.read(f"{thought}{thought}{preamble}{FINAL}Yes.") == Parsed("Wait.\n\nYes.", "Hm.\n\nHm.")
    built_in = "<|channel|>analysis to=python code<|message|>print(1)<|call|>"
    assert turn.read(built_in) == Parsed(tool_calls=[ToolCall(0, "python", '{"input": "print(1)"}')])
    assert turn_of(any_vocabulary, "gpt-oss", FINAL + "It is").read(" to be.") == Parsed(" to be.")


def test_a_bad_grammar_inside_harmonys_is_a_clear_error(vocabulary):
    with pytest.raises(RequestError, match="the ebnf is not valid"):
        turn_of(
            vocabulary,
            "gpt-oss",
            "<|start|>assistant",
            sampling=SamplingParams(grammar=GrammarSpec("ebnf", "root ::= (")),
        )


def test_a_valid_grammar_inside_harmonys_is_not_blamed_for_the_servers_failure(vocabulary, monkeypatch):
    def no_processes(*_, **__):
        raise OSError("too many processes")

    monkeypatch.setattr("tercel.sampling.gbnf.start_child", no_processes)
    sampling = SamplingParams(grammar=GrammarSpec("ebnf", f'root ::= "{"a" * 2000}"'))
    with pytest.raises(RequestError) as error:
        turn_of(vocabulary, "gpt-oss", "<|start|>assistant", sampling=sampling)
    assert str(error.value) == "cannot start the process that converts a long ebnf: too many processes"


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("qwen3", {}, "||"),
        ("qwen3", {"thinking": False}, "False|False|"),
        ("qwen3", {"reasoning_effort": "none"}, "False|False|none"),
        ("qwen3", {"reasoning_effort": "high"}, "True|True|high"),
        ("qwen3", {"thinking": False, "template_options": {"thinking": True}}, "|True|"),
        ("qwen3", {"reasoning_effort": "low", "template_options": {"reasoning_effort": 3}}, "True|True|3"),
        ("gpt-oss", {"thinking": False}, "False|False|low"),
        ("gpt-oss", {"reasoning_effort": "xhigh"}, "True|True|high"),
    ],
)
def test_thinking_reaches_the_template_under_its_names(vocabulary, name, fields, expected):
    renderer = vocabulary.renderer("{{ enable_thinking }}|{{ thinking }}|{{ reasoning_effort }}", None, name)
    assert vocabulary.turn(renderer, **fields).prompt == expected
