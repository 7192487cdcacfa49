"""Whatever a server or a tool returned can be sent back."""

import pytest

from tercel.core.errors import RequestError
from tercel.text.messages import plain_messages

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
NOTICE = "[A part of type 'image_url' was left out, because this model reads only text.]"


def text(words, kind="text"):
    return {"type": kind, "text": words}


def plain(**message):
    return plain_messages([message])[0]


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_parts_stay_apart(role):
    assert plain(role=role, content=[text("12"), text(""), text("34", "input_text")])["content"] == "12\n34"


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (None, ""),
        ([], ""),
        ([text(None)], ""),
        ([text("Here:"), IMAGE], f"Here:\n{NOTICE}"),
        ({"city": "Zürich"}, '{"city": "Zürich"}'),
        ([1, 2], "[1, 2]"),
        (0, "0"),
    ],
)
def test_any_tool_result_becomes_text(result, expected):
    assert plain(role="tool", content=result) == {"role": "tool", "content": expected}


def test_an_image_from_the_user_is_an_error():
    with pytest.raises(RequestError, match=r"messages\[0\].content\[1\].type must be text, not 'image_url'"):
        plain(role="user", content=[text("Look:"), IMAGE])


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "Yes", "reasoning_content": "Hm"},
        {"content": "Yes", "reasoning_content": "", "reasoning": "Hm"},
        {"content": "Yes", "reasoning": {"summary": []}, "thinking": "Hm"},
        {
            "content": None,
            "refusal": "Yes",
            "reasoning": "Hm",
            "audio": None,
            "function_call": None,
            "tool_calls": None,
        },
        {"content": [{"type": "thinking", "thinking": "Hm", "signature": "x"}, text("Yes")]},
        {"content": [{"type": "thinking", "thinking": [text("Hm")]}, {"type": "redacted_thinking"}, text("Yes")]},
        {"content": [text("Hm", "reasoning"), text("Yes", "output_text")]},
    ],
)
def test_a_reply_has_one_form_whichever_server_made_it(reply):
    result = plain(role="assistant", **reply)
    result.pop("refusal", None)
    assert result == {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}


def test_a_call_in_the_older_form_becomes_a_tool_call():
    function = {"name": "now", "arguments": "{}"}
    given = [{"role": "assistant", "function_call": function}, {"role": "function", "name": "now", "content": "noon"}]
    reply, result = plain_messages(given)
    (call,) = reply["tool_calls"]
    assert call["function"] == function
    assert result == {"role": "tool", "name": "now", "content": "noon", "tool_call_id": call["id"]}
    assert "function_call" in given[0]
