"""POST /v1/responses."""

import time
import uuid
from typing import Self

from tercel.core.errors import RequestError
from tercel.protocol.call import Failure
from tercel.protocol.fields import Object
from tercel.protocol.model import ServedModel
from tercel.protocol.responses.body import ResponsesBody
from tercel.protocol.responses.framing import RESPONSES_FRAMING, response_error
from tercel.protocol.responses.items import OutputItem, output_item
from tercel.protocol.responses.tools import Toolbox
from tercel.protocol.turn.blocks import Block, BlockCall
from tercel.protocol.turn.body import check_history_length

_ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")
_MAX_ECHOED_DEPTH = 256  # a value that could only just be decoded would overflow the stack of the reply's encoder


class ResponsesCall(BlockCall):
    framing = RESPONSES_FRAMING

    def __init__(self, model: ServedModel, values: Object) -> None:
        body = ResponsesBody.read(values)
        reply_id = f"resp_{uuid.uuid4().hex}"
        self._toolbox = Toolbox()
        super().__init__(body.prepare(model, body.to_chat(self._toolbox), reply_id), body.stream)
        self._items: list[OutputItem] = []
        self._event_count = 0
        self._head = {
            "id": reply_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "store": False,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            **{name: values.get(name) for name in _ECHOED},
        }
        _check_depth(self._head)

    @classmethod
    def read(cls, model: ServedModel, values: Object) -> Self:
        check_history_length(model, values.get("input"))
        return cls(model, values)

    def opening_chunks(self) -> list[Object]:
        return self._numbered({"type": "response.created", "response": self._response("in_progress")}, self._progress())

    def keep_alive_chunks(self) -> list[Object]:
        """Send a real event, because an empty one does not reset Codex's idle timer."""
        return self.begin() or self._numbered(self._progress())

    def block_opened(self, block: Block) -> list[Object]:
        item = output_item(block, self._toolbox)
        self._items.append(item)
        return self._numbered(_item_event("added", item), *item.opening_events())

    def block_grew(self, block: Block, text: str) -> list[Object]:
        return self._numbered(*self._items[block.index].delta_events(text))

    def block_closed(self, block: Block) -> list[Object]:
        item = self._items[block.index]
        return self._numbered(*item.closing_events(), _item_event("done", item))

    def last_chunks(self) -> list[Object]:
        response = self.result()
        return self._numbered({"type": f"response.{response['status']}", "response": response})

    def failure_chunks(self, failure: Failure) -> list[Object]:
        response = self._response("failed") | {"error": response_error(failure)}
        return self._numbered(self.framing.error_chunk(failure), {"type": "response.failed", "response": response})

    def result(self) -> Object:
        usage = {"usage": self._usage()}
        if self.is_cut_off:
            return self._response("incomplete") | usage | {"incomplete_details": {"reason": "max_output_tokens"}}
        return self._response("completed") | usage

    def _progress(self) -> Object:
        return {"type": "response.in_progress", "response": self._response("in_progress")}

    def _response(self, status: str) -> Object:
        output = [item.to_object() for item in self._items]
        unknown = dict.fromkeys(("usage", "error", "incomplete_details"))
        return {**self._head, "status": status, "output": output, **unknown}

    def _usage(self) -> Object:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _numbered(self, *events: Object) -> list[Object]:
        numbered = [event | {"sequence_number": number} for number, event in enumerate(events, self._event_count)]
        self._event_count += len(events)
        return numbered


def _check_depth(echoed: Object) -> None:
    level: list[object] = [echoed]
    for _ in range(_MAX_ECHOED_DEPTH):
        lists = (list(node.values()) if isinstance(node, dict) else node for node in level)
        level = [child for node in lists if isinstance(node, list) for child in node]
    if level:
        raise RequestError("the body is nested too deeply")


def _item_event(step: str, item: OutputItem) -> Object:
    return {"type": f"response.output_item.{step}", "output_index": item.block.index, "item": item.to_object()}
