"""Reads Responses' `instructions` and `input`."""

import reprlib
from typing import Literal

from msgspec import field

from tercel.core.errors import RequestError
from tercel.protocol.fields import Object, WireStruct
from tercel.protocol.responses.reasoning import unpack_reasoning
from tercel.protocol.responses.tools import CUSTOM_INPUT, Toolbox, ToolName
from tercel.protocol.turn.transcript import Transcript
from tercel.text.messages import tool_result_text


class Item(WireStruct):
    type: str = "message"


class Message(WireStruct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Object]


class Text(WireStruct):
    text: str = ""


class Reasoning(WireStruct):
    encrypted_content: str = ""
    content: list[Text] = field(default_factory=list)
    summary: list[Text] = field(default_factory=list)

    @property
    def text(self) -> str:
        return unpack_reasoning(self.encrypted_content) or "\n".join(part.text for part in self.content or self.summary)


class ToolCall(ToolName, kw_only=True):
    call_id: str
    arguments: str | Object = ""  # of a function
    input: str = ""  # of a custom tool


class ToolOutput(WireStruct):
    call_id: str
    output: object = None


class AddedTools(WireStruct):
    tools: list[Object] = field(default_factory=list)


def read_history(instructions: str, items: str | list[Object], toolbox: Toolbox) -> list[Object]:
    """The conversation as the messages of a `Chat`. Tools that its items bring are added to `toolbox`."""
    transcript = Transcript()
    transcript.add_text("system", instructions)
    if isinstance(items, str):
        transcript.add_text("user", items)
    else:
        for index, item in enumerate(items):
            _add_item(transcript, toolbox, item, f"input[{index}]")
    return transcript.messages()


def _add_item(transcript: Transcript, toolbox: Toolbox, item: Object, path: str) -> None:
    """Add one item. Those about tools that this model is not offered, such as `web_search_call`, are skipped."""
    match Item.read(item, path).type:
        case "message":
            _add_message(transcript, Message.read(item, path), path)
        case "reasoning":
            transcript.add_reasoning(Reasoning.read(item, path).text)
        case "function_call":
            call = ToolCall.read(item, path)
            transcript.add_call(call.call_id, call.function, call.arguments)
        case "custom_tool_call":
            call = ToolCall.read(item, path)
            transcript.add_call(call.call_id, call.function, {CUSTOM_INPUT: call.input})
        case "function_call_output" | "custom_tool_call_output":
            result = ToolOutput.read(item, path)
            transcript.add_result(result.call_id, tool_result_text(result.output))
        case "additional_tools":
            toolbox.add(AddedTools.read(item, path).tools, f"{path}.tools")
        case "text" | "input_text" | "output_text" | "input_image" | "input_file" | "input_audio" as kind:
            raise RequestError(f"{path} has the type {kind}, which belongs in the content of a message")
        case "item_reference" | "compaction" as kind:
            raise RequestError(f"{path} has the type {kind}, but this server keeps no state; send the items themselves")


def _add_message(transcript: Transcript, message: Message, path: str) -> None:
    parts = [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content
    for index, part in enumerate(parts):
        text = _part_text(part, f"{path}.content[{index}]")
        transcript.add_text("system" if message.role == "developer" else message.role, text)


def _part_text(part: Object, name: str) -> str:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": "input_text" | "output_text" | "text"}:
            raise RequestError(f"{name}.text must be a string")
    raise RequestError(f"{name}.type must be input_text or output_text, not {reprlib.repr(part.get('type'))}")
