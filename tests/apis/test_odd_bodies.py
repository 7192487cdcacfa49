"""An agent's body with one value replaced, in every place: no 500, and none of the body's text in the log."""

import pytest

from tercel.core.errors import RequestError
from tercel.protocol.anthropic.messages import MessagesCall
from tercel.protocol.responses.call import ResponsesCall
from tercel.server.logs import without_client_text
from tests.support.server import wait_for

SECRET = "zebra"
ODD_VALUES = (None, -1, f'{SECRET}\'s "{SECRET}"', [SECRET], [{}], {"type": SECRET}, {"type": [SECRET]})
SCHEMA = {"type": "object", "properties": {SECRET: {"type": "string"}}}
TEXT = {"type": "text", "text": SECRET}
CALL = {"type": "tool_use", "id": SECRET, "name": SECRET, "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": SECRET, "is_error": True, "content": [TEXT]}
MESSAGES = {
    "system": [TEXT],
    "max_tokens": 5,
    "stop_sequences": [SECRET],
    "thinking": {"type": "enabled"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "tools": [{"type": "custom", "name": SECRET, "description": SECRET, "input_schema": SCHEMA, "strict": True}],
    "tool_choice": {"type": "tool", "name": SECRET},
    "messages": [
        {"role": "user", "content": [{"type": "document", "title": SECRET, "source": {"content": [TEXT]}}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": SECRET}, TEXT, CALL]},
        {"role": "user", "content": [RESULT, TEXT]},
    ],
}
FUNCTION = {"type": "function", "name": SECRET, "parameters": SCHEMA, "strict": True}
CUSTOM = {"type": "custom", "name": SECRET, "format": {"syntax": SECRET, "definition": SECRET}}
RESPONSES = {
    "instructions": SECRET,
    "max_output_tokens": 5,
    "include": [SECRET],
    "reasoning": {"effort": "low"},
    "text": {"format": {"type": "json_schema", "strict": True, "schema": SCHEMA}},
    "tools": [FUNCTION, {"type": "namespace", "name": SECRET, "tools": [CUSTOM]}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": SECRET}]},
    "input": [
        {"type": "message", "role": "user", "content": [TEXT]},
        {"type": "reasoning", "encrypted_content": SECRET, "content": [TEXT]},
        {"type": "function_call", "call_id": SECRET, "name": SECRET, "arguments": "{}"},
        {"type": "function_call_output", "call_id": SECRET, "output": [TEXT]},
        {"type": "custom_tool_call", "call_id": SECRET, "namespace": SECRET, "name": SECRET, "input": SECRET},
    ],
}


def with_one_odd_value(node):
    if isinstance(node, dict):
        for key, value in node.items():
            yield from (node | {key: odd} for odd in (*ODD_VALUES, *with_one_odd_value(value)))
    elif isinstance(node, list):
        for index, value in enumerate(node):
            yield from ([*node[:index], odd, *node[index + 1 :]] for odd in (*ODD_VALUES, *with_one_odd_value(value)))


@pytest.mark.parametrize(("call_type", "body"), [(MessagesCall, MESSAGES), (ResponsesCall, RESPONSES)])
def test_an_odd_value_is_read_or_refused_and_never_logged(server, caplog, call_type, body):
    model = server.app.service.model
    call_type.read(model, body)
    messages = []
    for odd_body in with_one_odd_value(body):
        try:
            call_type.read(model, odd_body)
        except RequestError as error:
            messages.append(str(error))
    assert any(SECRET in message for message in messages)
    assert [reason for reason in map(without_client_text, messages) if SECRET in reason] == []
    assert SECRET not in caplog.text


@pytest.mark.parametrize(("path", "body"), [("/v1/messages", MESSAGES), ("/v1/responses", RESPONSES)])
def test_the_log_has_a_refusals_reason_but_no_text_and_no_key(front, caplog, path, body):
    caplog.set_level("DEBUG", "tercel")
    for key, status in ((SECRET, 401), ("sesame", 400)):
        reply = front.http.post(path, json=body | {"top_k": SECRET}, headers={"x-api-key": key})
        assert reply.status_code == status
    wait_for(lambda: f"400 for POST {path} from 127.0.0.1: top_k must be an integer" in caplog.text, "the entry")
    assert SECRET not in caplog.text
    assert "sesame" not in caplog.text
