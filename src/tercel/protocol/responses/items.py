"""Writes a block of the reply as an output item, and as the events that build that item."""

from abc import ABC, abstractmethod

from tercel.protocol.fields import Object
from tercel.protocol.responses.reasoning import pack_reasoning
from tercel.protocol.responses.tools import CUSTOM_INPUT, Toolbox, ToolName
from tercel.protocol.turn.blocks import Block, decoded_arguments

_STATUSES = {"open": "in_progress", "whole": "completed", "cut off": "incomplete"}


class OutputItem(ABC):
    type: str
    id_prefix: str

    def __init__(self, block: Block) -> None:
        self.block = block
        self.id = f"{self.id_prefix}_{block.id}"

    def to_object(self) -> Object:
        """The item in its current state."""
        return {"type": self.type, "id": self.id, "status": _STATUSES[self.block.state], **self.fields()}

    @abstractmethod
    def fields(self) -> Object:
        """The fields that are particular to this type of item."""

    def opening_events(self) -> list[Object]:
        """The events that follow `response.output_item.added`."""
        return []

    @abstractmethod
    def delta_events(self, text: str) -> list[Object]:
        """The events for new text."""

    @abstractmethod
    def closing_events(self) -> list[Object]:
        """The events that precede `response.output_item.done`."""

    def event(self, step: str, **fields: object) -> Object:
        return {"type": f"response.{step}", "item_id": self.id, "output_index": self.block.index, **fields}


class _TextItem(OutputItem):
    """An item whose content is one part."""

    part_type: str

    def part(self) -> Object:
        return {"type": self.part_type, "text": self.block.text}

    def fields(self) -> Object:
        return {"content": [self.part()] if self.block.text else []}

    def opening_events(self) -> list[Object]:
        return [self.event("content_part.added", content_index=0, part=self.part())]

    def delta_events(self, text: str) -> list[Object]:
        return [self.text_event("delta", delta=text)]

    def closing_events(self) -> list[Object]:
        part_done = self.event("content_part.done", content_index=0, part=self.part())
        return [self.text_event("done", text=self.block.text), part_done]

    def text_event(self, step: str, **fields: object) -> Object:
        return self.event(f"{self.part_type}.{step}", content_index=0, **fields)


class _Message(_TextItem):
    type = "message"
    id_prefix = "msg"
    part_type = "output_text"

    def part(self) -> Object:
        return super().part() | {"annotations": [], "logprobs": []}

    def fields(self) -> Object:
        return super().fields() | {"role": "assistant"}

    def text_event(self, step: str, **fields: object) -> Object:
        return super().text_event(step, **fields, logprobs=[])


class _Reasoning(_TextItem):
    type = "reasoning"
    id_prefix = "rs"
    part_type = "reasoning_text"

    def fields(self) -> Object:
        packed = None if self.block.state == "open" else pack_reasoning(self.block.text)
        return super().fields() | {"summary": [], "encrypted_content": packed}


class _ToolCall(OutputItem):
    def __init__(self, block: Block, tool: ToolName) -> None:
        super().__init__(block)
        self.tool = tool

    def fields(self) -> Object:
        namespace = {"namespace": self.tool.namespace} if self.tool.namespace else {}
        return {"call_id": f"call_{self.block.id}", "name": self.tool.name, **namespace}


class _FunctionCall(_ToolCall):
    type = "function_call"
    id_prefix = "fc"

    def fields(self) -> Object:
        return super().fields() | {"arguments": self.block.text}

    def delta_events(self, text: str) -> list[Object]:
        return [self.event("function_call_arguments.delta", delta=text)]

    def closing_events(self) -> list[Object]:
        return [self.event("function_call_arguments.done", name=self.tool.name, arguments=self.block.text)]


class _CustomCall(_ToolCall):
    """A call of a custom tool. The model writes the input as a JSON string, which is decoded once it is complete."""

    type = "custom_tool_call"
    id_prefix = "ctc"

    def fields(self) -> Object:
        return super().fields() | {"input": "" if self.block.state == "open" else self._input()}

    def delta_events(self, text: str) -> list[Object]:
        return []

    def closing_events(self) -> list[Object]:
        text = self._input()
        return [
            self.event("custom_tool_call_input.delta", delta=text),
            self.event("custom_tool_call_input.done", input=text),
        ]

    def _input(self) -> str:
        """The decoded input, or the raw arguments if they lack one, so that the tool can answer with an error."""
        text = (decoded_arguments(self.block) or {}).get(CUSTOM_INPUT)
        return text if isinstance(text, str) else self.block.text


def output_item(block: Block, toolbox: Toolbox) -> OutputItem:
    if block.kind == "reasoning":
        return _Reasoning(block)
    if block.kind == "text":
        return _Message(block)
    call_type = _CustomCall if toolbox.is_custom(block.name) else _FunctionCall
    return call_type(block, toolbox.tool_name(block.name))
