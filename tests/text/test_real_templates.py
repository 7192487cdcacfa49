"""Round trips with the chat templates that models are published with."""

import json
import re
from itertools import pairwise
from pathlib import Path

import pytest

from tercel.core.errors import RequestError
from tercel.core.request import GrammarSpec
from tests.text.chats import QUESTION, call, deepseek, tool

# Other people's files are not in the repository.
REAL = Path(__file__).parents[3] / "shared" / "data" / "model-files" / "templates"
pytestmark = pytest.mark.skipif(not REAL.is_dir(), reason=f"{REAL} is missing")

PARSERS = {
    "Bielik-11B-v3.0-Instruct": ("hermes", "qwen3"),
    "GLM-4.7-Flash": ("glm47", "glm45"),
    "LFM2.5-Instruct": (None, "qwen3"),
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", None),
    "Qwen-Qwen3-0.6B": ("hermes", "qwen3"),
    "Qwen3-Coder": ("qwen3_coder", None),
    "Qwen3.5-4B": ("qwen3_coder", "qwen3"),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("deepseekv3", "qwen3"),
    "deepseek-ai-DeepSeek-V3.1": ("deepseekv31", "deepseek-v3"),
    "google-gemma-4-31B-it": ("gemma4", "gemma4"),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite", "granite"),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3", None),
    "microsoft-Phi-3.5-mini-instruct": (None, None),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", "mistral"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", None),
    "openai-gpt-oss-120b": ("gpt-oss", "gpt-oss"),
    "trl-deepseekv3": ("deepseekv3", "qwen3"),
    "trl-glm4moe": ("glm45", "glm45"),
    "trl-qwen3_instruct_2507": ("hermes", None),
}
WITH_TOOLS = [name for name, (parser, _) in PARSERS.items() if parser]
TURN_ENDS = ["<|im_end|>", "<|eot_id|>", "<eos>", "<|end_of_text|>", deepseek("<|end of sentence|>")]
PROPERTIES = {
    "city": {"type": "string", "description": "Its name."},
    "days": {"type": "array", "items": {"type": "integer"}},
    "hourly": {"type": "boolean"},
    "level": {"type": "integer", "enum": [1, 2], "default": 1},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "place": {"type": "object", "properties": {"zip": {"type": "string"}}},
}
TOOLS = [tool("weather", {"type": "object", "properties": PROPERTIES, "required": ["city"]}), tool("clock")]
ARGUMENTS = {"city": '東京 "<b>"\n 7', "days": [1, 2], "hourly": True, "level": 2, "place": {"zip": "007"}}


def renderer_for(vocabulary, name, *parsers):
    return vocabulary.renderer(str(REAL / f"{name}.jinja"), *parsers)


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def test_every_template_is_detected(vocabulary):
    forms = {path.stem: vocabulary.renderer(str(path)).format for path in REAL.glob("*.jinja")}
    assert {name: (form.tool_call_parser, form.reasoning_parser) for name, form in forms.items()} == PARSERS


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_call_as_the_template_writes_it_is_read_back_and_allowed(any_vocabulary, name):
    renderer = renderer_for(any_vocabulary, name)
    turn = any_vocabulary.turn(renderer, tools=TOOLS, thinking=True)
    assert "weather" in turn.prompt
    called = {
        "role": "assistant",
        "reasoning_content": "Hm.",
        "tool_calls": [call("1", "weather", json.dumps(ARGUMENTS))],
    }
    later = any_vocabulary.turn(renderer, [QUESTION, called, result("1", "sunny")], tools=TOOLS, thinking=True).prompt

    text = later.removeprefix(turn.prompt)
    if not later.startswith(turn.prompt):  # the template leaves earlier reasoning out
        text = "Hm.</think>" + later[later.rindex(renderer.format.tool_format.open_tag) :]
    for end in filter(None, [*TURN_ENDS, renderer.format.tool_format.end_token]):
        text = text.partition(end)[0]
    reply = turn.read(text)
    assert [(part.name, json.loads(part.arguments)) for part in reply.tool_calls] == [("weather", ARGUMENTS)]
    assert (reply.content, reply.reasoning) == ("", "Hm." if "Hm." in text else "")

    if any_vocabulary.tokenizer.token_id("</think>") is not None:  # or else a grammar cannot wait for it
        forced = any_vocabulary.turn(renderer, tools=TOOLS, tool_choice="required", thinking=True)
        # A grammar has no whitespace before a forced call, and no id in it.
        before, tag, after = text.partition(renderer.format.tool_format.open_tag or text)
        assert forced.allows(re.sub(r', "id": "\w+"', "", before.strip("\n") + tag + after))


@pytest.mark.parametrize("name", PARSERS)
def test_whatever_a_server_returned_can_be_sent_back(vocabulary, name):
    calls = [call("toolu_01A", "weather", '{"city": "Tea was'), call("", "not_offered", "[1]"), call(None, "clock", "")]
    chat = [
        {"role": "system", "content": "FIRST_RULE"},
        {"role": "developer", "content": "SECOND_RULE"},
        {"role": "user", "content": "ONE"},
        {"role": "user", "content": "TWO"},
        {"role": "assistant", "content": "", "reasoning_content": "Cut off"},
        {"role": "system", "content": "REMINDER"},
        {"role": "user", "content": "THREE"},
        {
            "role": "assistant",
            "content": "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>RAW",
        },
        result("lost", "LONE"),
        {"role": "user", "content": "FOUR"},
        {"role": "assistant", "content": "Let me look.", "reasoning_content": "Hm.", "tool_calls": calls},
        result("toolu_01A", "NOT_JSON"),
        result("", None),
        result(None, "NOON"),
        {"role": "system", "content": "LATE"},
        {"role": "user", "content": "FIVE"},
        {"role": "assistant", "content": None, "tool_calls": [call("call_2", "weather", {"city": "Rome"})]},
        result("call_2", "SUNNY"),
    ]
    prompt = vocabulary.turn(renderer_for(vocabulary, name), chat, tools=TOOLS if name in WITH_TOOLS else []).prompt
    in_order = ["ONE", "TWO", "REMINDER", "THREE", "RAW", "LONE", "FOUR", "Tea was", "NOT_JSON", "NOON", "LATE", "FIVE"]
    places = [prompt.index(text) for text in [*in_order, "Rome", "SUNNY"]]
    assert places == sorted(places)
    assert all(text in prompt for text in ("FIRST_RULE", "SECOND_RULE", "not_offered"))


# After a system message, Bielik's template looks at the wrong neighbour to end a run of results.
@pytest.mark.parametrize("name", [name for name in WITH_TOOLS if not name.startswith("Bielik")])
def test_the_prompts_of_a_tool_loop_are_prefixes_of_one_another(vocabulary, name):
    renderer = renderer_for(vocabulary, name)
    chat = [{"role": "system", "content": "Be brief."}, QUESTION]
    prompts = []
    last_choice = "auto" if renderer.format.tool_format.other_opening else "none"  # which would hide those tools
    for step, choice in enumerate(["auto", "required", tool("clock"), last_choice]):
        prompts.append(vocabulary.turn(renderer, chat, tools=TOOLS, tool_choice=choice, thinking=True).prompt)
        calls = [call(f"call_{step}_{index}", "clock", "{}") for index in range(2)]
        chat.append({"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls})
        chat += [*(result(entry["id"], "noon") for entry in calls), {"role": "system", "content": "Hurry."}]
    for earlier, later in pairwise(prompts):
        assert later.startswith(earlier.removesuffix("<think>\n"))  # R1's template drops all earlier reasoning


def test_gemma_keeps_the_text_beside_an_earlier_turns_calls(vocabulary):
    called = {"role": "assistant", "content": "I will ask.", "tool_calls": [call("1", "clock", "{}")]}
    chat = [QUESTION, called, result("1", "noon"), {"role": "assistant", "content": "Noon."}, QUESTION]
    assert "I will ask." in vocabulary.turn(renderer_for(vocabulary, "google-gemma-4-31B-it"), chat).prompt


def test_a_template_without_a_known_format_says_what_to_do(vocabulary):
    phi = "microsoft-Phi-3.5-mini-instruct"
    with pytest.raises(RequestError, match=r"no place for tools.*--tool-call-parser hermes"):
        vocabulary.turn(renderer_for(vocabulary, phi), tools=TOOLS)
    assert '"name": "weather"' in vocabulary.turn(renderer_for(vocabulary, phi, "hermes"), tools=TOOLS).prompt
    with pytest.raises(RequestError, match="no format for tool calls that Tercel knows"):
        vocabulary.turn(renderer_for(vocabulary, "LFM2.5-Instruct"), tools=TOOLS)


@pytest.mark.parametrize(
    "name",
    [
        "Qwen-Qwen3-0.6B",
        "Qwen3.5-4B",
        "GLM-4.7-Flash",
        "trl-glm4moe",
        "deepseek-ai-DeepSeek-V3.1",
        "google-gemma-4-31B-it",
    ],
)
def test_thinking_is_switched_on_and_off(vocabulary, name):
    renderer = renderer_for(vocabulary, name)
    switches = [{"thinking": True}, {"reasoning_effort": "high"}, {"thinking": False}, {"reasoning_effort": "none"}]
    starts = [renderer.format.reasoning_start(vocabulary.turn(renderer, **fields).prompt) for fields in switches]
    assert [start != "never" for start in starts] == [True, True, False, False]


def test_a_schema_is_enforced_for_a_model_that_never_reasons_although_a_parser_is_named(vocabulary):
    renderer = renderer_for(vocabulary, "trl-qwen3_instruct_2507", None, "qwen3")
    turn = vocabulary.turn(renderer, answer_schema=GrammarSpec("json_schema", '{"enum": [12]}'))
    assert [turn.allows(text) for text in ("12", "Hello")] == [True, False]
