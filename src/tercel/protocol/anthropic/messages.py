"""POST /v1/messages and /v1/messages/count_tokens."""

import uuid
from typing import Self

import msgspec

from tercel.protocol.anthropic.body import MessagesBody
from tercel.protocol.anthropic.framing import ANTHROPIC_FRAMING
from tercel.protocol.fields import Object
from tercel.protocol.model import ServedModel
from tercel.protocol.turn.blocks import Block, BlockCall, decoded_arguments
from tercel.protocol.turn.body import check_history_length

_SIGNATURE = "unsigned"  # never checked, but clients drop earlier thinking whose signature is empty


def count_tokens(model: ServedModel, values: Object) -> Object:
    """The length of the prompt that a body would have, even if that does not fit the context."""
    check_history_length(model, values.get("messages"))
    return {"input_tokens": len(model.chat_tokens(MessagesBody.read(values).to_chat()))}


class MessagesCall(BlockCall):
    """A call to /v1/messages.

    A tool call's arguments are sent once they are complete, because the SDKs raise on malformed JSON. They are
    streamed only if the tool sets `eager_input_streaming`.
    """

    framing = ANTHROPIC_FRAMING

    def __init__(self, model: ServedModel, body: MessagesBody) -> None:
        reply_id = f"msg_{uuid.uuid4().hex}"
        super().__init__(body.prepare(model, body.to_chat(), reply_id), body.stream)
        self._head = {"id": reply_id, "type": "message", "role": "assistant", "model": model.name}
        self._eager_tools = {tool.name for tool in body.tools if tool.eager_input_streaming}

    @classmethod
    def read(cls, model: ServedModel, values: Object) -> Self:
        check_history_length(model, values.get("messages"))
        return cls(model, MessagesBody.read(values))

    def opening_chunks(self) -> list[Object]:
        unknown = dict.fromkeys(("stop_reason", "stop_sequence"))
        return [{"type": "message_start", "message": {**self._head, "content": [], **unknown, "usage": self._usage()}}]

    def keep_alive_chunks(self) -> list[Object]:
        return [*self.begin(), {"type": "ping"}]

    def block_opened(self, block: Block) -> list[Object]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content_block(block)}]

    def block_grew(self, block: Block, text: str) -> list[Object]:
        if block.kind == "reasoning":
            return [_delta(block, "thinking_delta", thinking=text)]
        if block.kind == "text":
            return [_delta(block, "text_delta", text=text)]
        return [_delta(block, "input_json_delta", partial_json=text)] if block.name in self._eager_tools else []

    def block_closed(self, block: Block) -> list[Object]:
        chunks = []
        if block.kind == "reasoning":
            chunks.append(_delta(block, "signature_delta", signature=_SIGNATURE))
        elif block.kind == "call" and block.name not in self._eager_tools:
            chunks.append(_delta(block, "input_json_delta", partial_json=msgspec.json.encode(_input(block)).decode()))
        return [*chunks, {"type": "content_block_stop", "index": block.index}]

    def last_chunks(self) -> list[Object]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]

    def result(self) -> Object:
        return {**self._head, "content": list(map(_content_block, self.blocks)), **self._stop(), "usage": self._usage()}

    def _stop(self) -> Object:
        output = self.generation.outputs[0]
        if self.is_cut_off:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if output.reply.tool_calls:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if output.finish and isinstance(output.finish.matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": output.finish.matched}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _usage(self) -> Object:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _content_block(block: Block) -> Object:
    is_open = block.state == "open"
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": "" if is_open else _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": _input(block)}


def _input(call: Block) -> Object:
    """A tool call's `input`, which must be an object. Other text is wrapped in one, for the tool to report an error."""
    if not call.text:
        return {}
    arguments = decoded_arguments(call)
    return {"INVALID_JSON": call.text} if arguments is None else arguments


def _delta(block: Block, kind: str, **fields: str) -> Object:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **fields}}
