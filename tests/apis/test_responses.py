"""/v1/responses, read by OpenAI's SDK."""

import json
import threading

import openai
import pytest

from tercel.core.output import Finish
from tercel.engine.tracker import EngineUnavailable
from tests.support.scripted import named_events, written_call

RESPONSES = "/v1/responses"
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"type": "function", "name": "read", "parameters": PARAMETERS, "strict": False}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
DOCS = {"type": "namespace", "name": "mcp__docs__", "description": "The manuals.", "tools": [READ]}
ASK = {"model": "any", "input": "What is in a.txt?"}
AGENT = ASK | {"tools": [READ, PATCH, DOCS, {"type": "web_search"}, {"type": "image_generation"}]}
CALLS = [
    written_call("read", path="a"),
    written_call("patch", input='+"é"\n'),
    written_call("mcp__docs__read", path="b"),
]
TURN = "<think>Look first.</think>Reading." + "".join(CALLS)
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def sdk(front):
    options = {"max_retries": 0, "timeout": 60, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{front.url}/v1", api_key="sesame", **options).responses


def streamed(front, **body):
    with sdk(front).stream(**body) as stream:
        return stream.get_final_response()


def message(role, words):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": words}]}


def test_a_turn_is_the_same_streamed_and_whole(front, engine):
    engine.cached_tokens = 16
    engine.say(TURN)
    engine.say(TURN)
    for response in (sdk(front).create(**AGENT), streamed(front, **AGENT)):
        reasoning, _, read, patch, grouped = response.output
        assert (response.status, reasoning.content[0].text, response.output_text) == (
            "completed",
            "Look first.",
            "Reading.",
        )
        assert (read.type, read.namespace, read.name, read.arguments) == (
            "function_call",
            None,
            "read",
            '{"path": "a"}',
        )
        assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", '+"é"\n')
        assert (grouped.namespace, grouped.name) == ("mcp__docs__", "read")
        assert len({read.call_id, patch.call_id, grouped.call_id}) == 3
        usage = response.usage
        assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (len(engine.requests[0].prompt), 16)
        assert usage.total_tokens - usage.input_tokens == usage.output_tokens == len(engine.tokenizer.encode(TURN))
        assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens


def test_events_are_numbered_and_their_deltas_add_up_to_the_items(server, engine):
    engine.say(TURN)
    events = named_events(server.http.post(RESPONSES, json=AGENT | {"stream": True}))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for item in output:
        deltas = [event["delta"] for event in events if event.get("item_id") == item["id"] and "delta" in event]
        assert "".join(deltas) == (item.get("arguments") or item.get("input") or item["content"][0]["text"])
    steps = [event["type"].removeprefix("response.") for event in events if event.get("output_index", 1) == 1]
    assert list(dict.fromkeys(steps)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]


@pytest.mark.parametrize("lost", ["content", "encrypted_content"])
def test_an_agents_prompts_are_prefixes_of_one_another(front, engine, lost):
    """The shapes are Codex's: the whole history each time, and developer messages anywhere in it."""

    def send(items):
        extras = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "new": {}}
        reply = front.http.post(RESPONSES, json=AGENT | extras | {"instructions": "Be brief.", "input": items})
        assert reply.status_code == 200, reply.text
        return reply.json()["output"]

    engine.say(TURN)
    history = [message("developer", "Stay in this folder."), message("user", "It is Monday."), message("user", "Go.")]
    output = send(history)
    del output[0][lost]
    history += [
        *output,
        {"type": "function_call_output", "call_id": output[2]["call_id"], "output": [IMAGE]},
        {"type": "custom_tool_call_output", "call_id": output[3]["call_id"], "output": "Patched."},
        {"type": "function_call_output", "call_id": output[4]["call_id"], "output": None},
        message("developer", "The date has changed."),
    ]
    history += [*send(history), {"type": "web_search_call", "id": "ws_1"}]
    send([*history, message("developer", "Plan mode is on."), message("user", "Thanks.")])

    first, second, third = engine.prompts
    assert second.startswith(first + TURN)
    assert third.startswith(second + "Hello.")
    for words in (
        "Be brief.",
        "this folder",
        "The manuals.",
        "start: /.+/",
        "left out",
        "Patched.",
        "date",
        "Plan mode",
    ):
        assert words in third
    for words in ("AAAA", "web_search"):
        assert words not in third


@pytest.mark.parametrize("packed", ["gAAAAAB-from-another-server", "tercel-1:!", "tercel-1:/w==", "tercel-1:é"])
def test_reasoning_that_cannot_be_unpacked_falls_back_on_its_summary(server, engine, packed):
    reasoning = {"type": "reasoning", "encrypted_content": packed, "summary": [{"text": "In short."}]}
    sdk(server).create(model="any", input=[message("user", "Hi"), reasoning, message("user", "Go on")])
    assert "<think>In short.</think>" in engine.prompts[0]


def test_tools_that_come_as_an_item_can_be_called(server, engine):
    engine.say(CALLS[0])
    items = [{"type": "additional_tools", "role": "developer", "tools": [READ]}, message("user", "Go.")]
    assert sdk(server).create(model="any", input=items).output[0].name == "read"


def test_a_call_that_is_cut_off_is_incomplete_and_can_be_sent_back(front, engine):
    engine.say('<tool_call>{"name": "read", "arguments": {"path": "a.t', Finish("length"))
    *_, last = sdk(front).create(**AGENT, max_output_tokens=20, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    (call,) = last.response.output
    assert (call.status, engine.requests[0].sampling.max_new_tokens) == ("incomplete", 20)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Bad JSON"}
    assert sdk(front).create(**AGENT | {"input": [message("user", "Go."), call, result]}).output_text == "Hello."


@pytest.mark.parametrize(
    ("tool_choice", "callable_names"),
    [
        ("auto", None),
        ("required", ["read", "patch", "mcp__docs__read"]),
        ({"type": "function", "name": "read"}, ["read"]),
        ({"type": "custom", "name": "patch"}, ["patch"]),
        ({"type": "allowed_tools", "mode": "required", "tools": [PATCH, {"type": "web_search"}]}, ["patch"]),
    ],
)
def test_tool_choice_decides_the_grammar(server, engine, tool_choice, callable_names):
    sdk(server).create(**AGENT, tool_choice=tool_choice)
    grammar = engine.requests[0].sampling.grammar
    names = ("read", "patch", "mcp__docs__read")
    assert (grammar and [name for name in names if f'"{name}' in grammar.source]) == callable_names


def test_formats_and_effort_reach_the_engine(server, engine):
    sdk(server).create(**ASK, text={"format": {"type": "json_schema", "name": "file", "schema": PARAMETERS}})
    sdk(server).create(**ASK, text={"format": {"type": "json_object"}}, reasoning={"effort": "none"})
    assert ["path" in request.sampling.grammar.source for request in engine.requests] == [True, False]
    assert [prompt.endswith("</think>") for prompt in engine.prompts] == [False, True]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1", "input": None}, "previous_response_id is not supported"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"background": True}, "background is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"input": None}, "input is required"),
        ({"input": [{}] * 3000}, "longer than the model's context length"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0] has the type item_reference"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0].type must be"),
        ({"input": [{"type": "function_call", "name": "read"}]}, "input[0].call_id is required"),
        ({"tools": [{"type": "function", "function": {"name": "read"}}]}, "tools[0].name is required"),
        ({"instructions": "Hi", "input": [{"type": "input_text", "text": "Go."}]}, "input[0] has the type input_text"),
        ({"tools": [DOCS | {"name": "n" * 257}]}, "tools[0].name may have at most 256"),
        ({"metadata": json.loads("[" * 300 + "]" * 300)}, "nested too deeply"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type must be"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema is required"),
        (
            {"text": {"format": {"type": "json_schema", "strict": True, "schema": {"not": {}}}}},
            "text.format.schema has",
        ),
    ],
)
def test_a_bad_body_is_refused_by_name(server, fields, words):
    reply = server.http.post(RESPONSES, json=ASK | fields)
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]


def test_an_overlong_prompt_has_openais_code(front):
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk(front).create(model="any", input="word " * 3000)
    assert refusal.value.code == "context_length_exceeded"


def test_a_stream_that_breaks_off_raises_in_the_sdk_and_has_a_closing_event(front, engine):
    begun = threading.Event()
    for _ in range(2):
        engine.say("One two three", begun, EngineUnavailable("it died"))
    with front.http.stream("POST", RESPONSES, json=ASK | {"stream": True}) as reply:
        begun.set()
        *_, last = named_events(reply)
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")
    with pytest.raises(openai.APIError, match="it died"):
        streamed(front, **ASK)
