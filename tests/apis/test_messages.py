"""/v1/messages, read by Anthropic's SDK."""

import anthropic
import pytest

from tercel.core.output import Finish
from tercel.engine.tracker import EngineUnavailable
from tests.support.scripted import named_events, written_call

MESSAGES = "/v1/messages"
QUESTION = [{"role": "user", "content": "What is in a.txt?"}]
READ = {"name": "read", "input_schema": {"type": "object", "properties": {"path": {"type": "string"}}}}
ASK = {"model": "any", "max_tokens": 1000, "messages": QUESTION}
AGENT = ASK | {"tools": [READ], "thinking": {"type": "adaptive"}}
TURN = "<think>Look first.</think>Reading." + written_call("read", path="a.txt") + written_call("read", path="b.txt")
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def sdk(front, api_key="sesame"):
    options = {"max_retries": 0, "timeout": 60, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=front.url, api_key=api_key, **options).messages


def streamed(front, **body):
    with sdk(front).stream(**body) as stream:
        return stream.get_final_message()


def blocks(message):
    return [block.model_dump(exclude={"id", "signature"}, exclude_none=True) for block in message.content]


def text(words):
    return {"type": "text", "text": words}


def test_a_turn_is_the_same_streamed_and_whole(front, engine):
    engine.cached_tokens = 16
    engine.say(TURN)
    engine.say(TURN)
    for message in (sdk(front).create(**AGENT), streamed(front, **AGENT)):
        assert blocks(message) == [
            {"type": "thinking", "thinking": "Look first."},
            text("Reading."),
            {"type": "tool_use", "name": "read", "input": {"path": "a.txt"}},
            {"type": "tool_use", "name": "read", "input": {"path": "b.txt"}},
        ]
        assert message.content[0].signature
        assert message.content[2].id != message.content[3].id
        assert message.stop_reason == "tool_use"
        usage = message.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens) == (len(engine.requests[0].prompt) - 16, 16)
        assert usage.output_tokens == len(engine.tokenizer.encode(TURN))


def test_events_come_in_order_and_are_named_after_their_type(server, engine):
    engine.say("<think>So</think>Yes")
    events = named_events(server.http.post(f"{MESSAGES}?beta=true", json=AGENT | {"stream": True}))
    start, stop = "content_block_start", "content_block_stop"
    assert [event.get("delta", {}).get("type", event["type"]) for event in events] == [
        *("message_start", start, "thinking_delta", "signature_delta", stop),
        *(start, "text_delta", stop, "message_delta", "message_stop"),
    ]


def test_blocks_do_not_depend_on_how_many_drafts_were_accepted(server, engine):
    replies = []
    for engine.tokens_per_step in (1, 7, 1000):
        engine.say("Before" + written_call("read", path="a") + "after")
        replies.append(blocks(streamed(server, **AGENT)))
    assert [block["type"] for block in replies[0]] == ["text", "tool_use", "text"]
    assert replies[0] == replies[1] == replies[2]


def test_an_agents_prompts_are_prefixes_of_one_another(front, engine):
    """The shapes are Claude Code's: a changing billing line, fields for Anthropic alone, late system messages."""

    def send(messages, nonce):
        system = [text(f"x-anthropic-billing-header: cc_version=2; cch={nonce};"), text("Be brief.")]
        system[1]["cache_control"] = {"type": "ephemeral"}
        tools = [READ | {"defer_loading": True}, {"type": "web_search_20250305", "name": "web_search"}]
        extras = {"metadata": {"user_id": nonce}, "context_management": {"edits": []}, "max_tokens": 32000}
        body = AGENT | extras | {"system": system, "tools": tools, "messages": messages}
        reply = front.http.post(MESSAGES, json=body, headers={"anthropic-beta": "anything"})
        assert reply.status_code == 200, reply.text
        return reply.json()["content"]

    engine.say(TURN)
    content = send(QUESTION, "one")
    results = [
        {"type": "tool_result", "tool_use_id": content[2]["id"], "content": [text("A chart:"), IMAGE]},
        {"type": "tool_result", "tool_use_id": content[3]["id"], "content": "No such file", "is_error": True},
    ]
    history = [*QUESTION, {"role": "assistant", "content": content}, {"role": "user", "content": [*results, IMAGE]}]
    history.append({"role": "system", "content": "The date has changed."})
    answer = [{"type": "redacted_thinking", "data": "AAAA"}, *send(history, "two")]
    history += [{"role": "assistant", "content": answer}, {"role": "system", "content": [text("Plan mode is on.")]}]
    send([*history, {"role": "user", "content": "Thanks."}], "three")

    first, second, third = engine.prompts
    assert second.startswith(first + TURN)
    assert third.startswith(second + "Hello.")
    for words in ("Be brief.", "A chart:", "left out", "Error: No such file", "date has changed", "Plan mode"):
        assert words in third
    for words in ("billing", "AAAA", "web_search"):
        assert words not in third


def test_blocks_that_hold_only_text_reach_the_model(server, engine):
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "The lease."}}
    found = {"type": "search_result", "source": "wiki", "title": "Tea", "content": [text("Tea is a drink.")]}
    sdk(server).create(**ASK | {"messages": [{"role": "user", "content": [document, found]}, *QUESTION]})
    assert "[user]The lease.\ntitle: Tea\nsource: wiki\nTea is a drink.\nWhat is in a.txt?[end]" in engine.prompts[0]


@pytest.mark.parametrize(
    ("finish", "expected"),
    [
        (Finish("stop", 2), ("end_turn", None)),
        (Finish("stop", "END"), ("stop_sequence", "END")),
        (Finish("length"), ("max_tokens", None)),
    ],
)
def test_stop_reasons(server, engine, finish, expected):
    engine.say("One", finish)
    message = streamed(server, **ASK, stop_sequences=["END"])
    assert (message.stop_reason, message.stop_sequence) == expected
    assert engine.requests[0].sampling.stop == ["END"]


@pytest.mark.parametrize(
    ("arguments", "finish", "stop_reason"),
    [('{"path": "a.t', Finish("length"), "max_tokens"), ("{path: a}}</tool_call>", Finish("stop", 2), "tool_use")],
)
def test_a_broken_call_can_be_read_and_sent_back(server, engine, arguments, finish, stop_reason):
    engine.say('<tool_call>{"name": "read", "arguments": ' + arguments, finish)
    message = streamed(server, **AGENT)
    (call,) = message.content
    assert (list(call.input), message.stop_reason) == (["INVALID_JSON"], stop_reason)
    result = {"type": "tool_result", "tool_use_id": call.id, "is_error": True}
    history = [*QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert blocks(sdk(server).create(**AGENT | {"messages": history})) == [text("Hello.")]


def test_a_tool_may_ask_for_its_input_as_it_comes(server, engine):
    engine.say(written_call("read", path="a long name.txt"))
    with sdk(server).stream(**AGENT | {"tools": [READ | {"eager_input_streaming": True}]}) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "input_json"]
    assert len(snapshots) > 3
    assert snapshots[-1] == {"path": "a long name.txt"}


@pytest.mark.parametrize(
    ("fields", "grammar_kind"),
    [
        ({}, None),
        ({"tool_choice": {"type": "any"}}, "lark"),
        ({"tool_choice": {"type": "tool", "name": "read"}}, "lark"),
        ({"tools": [READ | {"strict": True}]}, "lark"),
        ({"tools": [], "output_config": {"format": {"type": "json_schema", "schema": {}}}}, "json_schema"),
        ({"tools": [], "output_format": {"type": "json_schema", "schema": {}}}, "json_schema"),
    ],
)
def test_a_reply_is_constrained_only_when_asked(server, engine, fields, grammar_kind):
    assert server.http.post(MESSAGES, json=AGENT | fields).status_code == 200
    grammar = engine.requests[0].sampling.grammar
    assert (grammar and grammar.kind) == grammar_kind


def test_parallel_calls_can_be_turned_off(server, engine):
    engine.say(TURN)
    message = sdk(server).create(**AGENT, tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use"]


def test_the_model_thinks_only_when_asked(server, engine):
    for fields in ({}, {"thinking": {"type": "disabled"}}, {"thinking": {"type": "enabled", "budget_tokens": 1024}}):
        sdk(server).create(**ASK, **fields)
    assert [prompt.endswith("</think>") for prompt in engine.prompts] == [True, True, False]


def test_a_last_assistant_message_is_continued(server, engine):
    sdk(server).create(**ASK | {"messages": [*QUESTION, {"role": "assistant", "content": "It holds"}]})
    assert engine.prompts[0].endswith("[assistant]It holds")


def test_sampling_fields_and_the_salt_reach_the_engine(front, engine):
    front.http.post(MESSAGES, json=ASK | {"temperature": 0.5, "top_p": 0.25, "top_k": 7, "seed": 3, "cache_salt": "me"})
    (request,) = engine.requests
    sampling = request.sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k, sampling.sampling_seed) == (0.5, 0.25, 7, 3)
    assert (sampling.max_new_tokens, request.cache_salt) == (1000, "me")


def test_an_overlong_prompt_is_counted_and_refused_in_anthropics_words(front, engine):
    body = {"model": "any", "tools": [READ], "system": "Be brief.", "messages": QUESTION}
    sdk(front).create(**body, max_tokens=10)
    assert sdk(front).count_tokens(**body).input_tokens == len(engine.requests[0].prompt)

    body["system"] = "word " * 3000
    count = sdk(front).count_tokens(**body).input_tokens
    with pytest.raises(anthropic.BadRequestError) as refusal:
        streamed(front, **body, max_tokens=10)
    assert refusal.value.body["error"]["message"].startswith(f"prompt is too long: {count} tokens > 2047 maximum")
    hopeless = front.http.post(MESSAGES, json=ASK | {"system": "word " * 30_000})
    assert hopeless.json()["error"]["message"].startswith("prompt is too long")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": None}, "messages is required"),
        ({"messages": []}, "no messages"),
        ({"messages": [{}] * 3000}, "prompt is too long"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type must be text"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "content[0].tool_use_id is required"),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name is required"),
        ({"tools": [{"type": "function", "function": {"name": "read"}}]}, "tools[0] has OpenAI's shape"),
        ({"tools": [READ], "tool_choice": {"type": "tool", "name": "write"}}, "'write'"),
        ({"stop_sequences": [1]}, "stop_sequences"),
        ({"n": 2}, "n is not supported"),
    ],
)
def test_a_bad_body_is_refused_by_name(server, fields, words):
    reply = server.http.post(MESSAGES, json=ASK | fields)
    error = anthropic.types.ErrorResponse.model_validate(reply.json()).error
    assert (reply.status_code, error.type) == (400, "invalid_request_error")
    assert words in error.message


@pytest.mark.parametrize(("origin", "is_allowed"), [("http://localhost:3000", True), ("http://localhost:3001", False)])
def test_only_an_allowed_origins_page_may_read_a_stream(front, origin, is_allowed):
    reply = front.http.post(MESSAGES, json=ASK | {"stream": True}, headers={"Origin": origin})
    assert reply.headers.get("access-control-allow-origin") == (origin if is_allowed else None)


def test_a_wrong_key_is_an_authentication_error(front):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        sdk(front, "wrong").count_tokens(model="any", messages=QUESTION)


@pytest.mark.parametrize(("ending", "words"), [(EngineUnavailable("it died"), "it died"), (Finish("abort"), "aborted")])
def test_a_reply_that_breaks_off_raises_in_the_sdk(front, engine, ending, words):
    engine.say("One two three", ending)
    with pytest.raises(anthropic.APIStatusError, match=words):
        streamed(front, **ASK)
