"""A reply as a list of blocks: reasoning, text and tool calls, in the order in which the model wrote them."""

import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import msgspec

from tercel.core.errors import RequestError
from tercel.core.output import Delta
from tercel.protocol.call import HttpCall
from tercel.protocol.events import Event, Generation
from tercel.protocol.fields import Object

BlockKind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    index: int
    kind: BlockKind
    name: str = ""  # of the function that is called
    text: str = ""  # the text so far; for a tool call, its arguments
    state: Literal["open", "whole", "cut off"] = "open"
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


class BlockCall(HttpCall):
    """A call with one sequence, whose reply has one open block at a time. Subclasses write the chunks for blocks."""

    def __init__(self, generation: Generation, stream: bool) -> None:
        super().__init__(generation, stream)
        self.blocks: list[Block] = []
        self._begun = False

    @abstractmethod
    def opening_chunks(self) -> list[Object]:
        """The chunks that begin the stream."""

    @abstractmethod
    def block_opened(self, block: Block) -> list[Object]:
        """The chunks for a new block, which is empty."""

    @abstractmethod
    def block_grew(self, block: Block, text: str) -> list[Object]:
        """The chunks for text that was just added to a block."""

    @abstractmethod
    def block_closed(self, block: Block) -> list[Object]:
        """The chunks for a block that gets no more text."""

    @property
    def is_cut_off(self) -> bool:
        finish = self.generation.outputs[0].finish
        return finish is not None and finish.reason == "length"

    def begin(self) -> list[Object]:
        """The opening chunks, unless they have been sent."""
        if self._begun:
            return []
        self._begun = True
        return self.opening_chunks()

    def push(self, deltas: Iterable[Delta]) -> list[Object]:
        """Push the deltas one token at a time.

        An event does not record the order of its text and tool calls. With several tokens in an event, the blocks
        would depend on how many drafts each step accepted.
        """
        return super().push(token for delta in deltas for token in _single_tokens(delta))

    def write(self, events: list[Event]) -> list[Object]:
        chunks = self.begin()
        for event in events:
            chunks += self._write_event(event)
        return chunks if self.stream else []

    def _write_event(self, event: Event) -> Iterator[Object]:
        if event.finish and event.finish.reason == "abort":  # neither API has a stop reason for this
            raise RequestError("the request was aborted")
        for call in event.tool_calls:
            if call.name is None:
                yield from self._grow(call.arguments)
        yield from self._add("reasoning", event.reasoning)
        yield from self._add("text", event.text)
        for call in event.tool_calls:
            if call.name is not None:
                yield from self._open("call", call.name)
                yield from self._grow(call.arguments)
        if event.finish:
            yield from self._close(is_cut_off=event.finish.reason == "length")

    def _add(self, kind: BlockKind, text: str) -> Iterator[Object]:
        if text and not (self.blocks and self.blocks[-1].kind == kind):
            yield from self._open(kind)
        yield from self._grow(text)

    def _open(self, kind: BlockKind, name: str = "") -> Iterator[Object]:
        yield from self._close()
        self.blocks.append(Block(len(self.blocks), kind, name))
        yield from self.block_opened(self.blocks[-1])

    def _grow(self, text: str) -> Iterator[Object]:
        if text:
            self.blocks[-1].text += text
            yield from self.block_grew(self.blocks[-1], text)

    def _close(self, is_cut_off: bool = False) -> Iterator[Object]:
        if self.blocks:
            self.blocks[-1].state = "cut off" if is_cut_off else "whole"
            yield from self.block_closed(self.blocks[-1])


def named_event(chunk: Object) -> bytes:
    """A chunk as a server-sent event that is named after its type."""
    return b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), msgspec.json.encode(chunk))


def decoded_arguments(call: Block) -> Object | None:
    """A call's arguments, or None if the model did not write a whole JSON object."""
    try:
        return msgspec.json.decode(call.text, type=Object)
    except (msgspec.DecodeError, RecursionError):
        return None


def _single_tokens(delta: Delta) -> Iterator[Delta]:
    for token, piece in zip(delta.token_ids[:-1], delta.pieces, strict=False):
        yield replace(delta, token_ids=[token], pieces=[piece], finish=None)
    yield replace(delta, token_ids=delta.token_ids[-1:], pieces=delta.pieces[-1:])
