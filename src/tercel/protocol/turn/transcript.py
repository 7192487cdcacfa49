"""Gathers a history that comes block by block into the messages that chat templates take."""

from dataclasses import dataclass, field
from typing import Literal

from tercel.protocol.fields import Object

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(slots=True)
class _Message:
    role: Role
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Object] = field(default_factory=list)
    answered_call: Object = field(default_factory=dict)  # for a tool's result: the id and name of its call

    def to_object(self) -> Object:
        message = {"role": self.role, "content": "\n".join(filter(None, self.texts)), **self.answered_call}
        if any(self.reasoning):
            message["reasoning_content"] = "\n".join(filter(None, self.reasoning))
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class Transcript:
    """Neighbouring blocks of one role become one message, because many templates demand that roles alternate."""

    def __init__(self) -> None:
        self._messages: list[_Message] = []
        self._call_names: dict[str, str] = {}  # by the call's id

    def add_text(self, role: Role, text: str) -> None:
        if text or role != "system":  # an empty system message would displace the template's own
            self._message_of(role).texts.append(text)

    def add_reasoning(self, text: str) -> None:
        self._message_of("assistant").reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Object) -> None:
        self._call_names[call_id] = name
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._message_of("assistant").calls.append(call)

    def add_result(self, call_id: str, text: str) -> None:
        answered_call = {"tool_call_id": call_id}
        if call_id in self._call_names:
            answered_call["name"] = self._call_names[call_id]
        self._messages.append(_Message("tool", [text], answered_call=answered_call))

    def messages(self) -> list[Object]:
        return [message.to_object() for message in self._messages]

    def _message_of(self, role: Role) -> _Message:
        if not self._messages or self._messages[-1].role != role:
            self._messages.append(_Message(role))
        return self._messages[-1]


def function_tool(name: str, description: str, parameters: Object, strict: bool = False) -> Object:
    """A tool in the shape that chat templates take. Some templates fail without a description or properties."""
    parameters = parameters or {"type": "object", "properties": {}}
    function: Object = {"name": name, "description": description, "parameters": parameters}
    if strict:
        function["strict"] = True
    return {"type": "function", "function": function}
