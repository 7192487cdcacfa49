"""What a client gets back, independent of the wire format: the engine's deltas, parsed and counted."""

from dataclasses import dataclass
from typing import NamedTuple

from tercel.core.output import Delta, Finish, SpeculationStats, TokenLogprob
from tercel.core.request import Request
from tercel.text.parsers import Parsed, ReplyParser, ToolCall


class Usage(NamedTuple):
    """A call's tokens so far. A prompt and its cache hit count once, for its first choice, however large `n` is."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # among the completion tokens


class Output:
    """One sequence's output so far. Logprobs are large and are not kept here; a format that needs them keeps them."""

    def __init__(self, index: int, request: Request, parser: ReplyParser | None = None) -> None:
        self.index = index  # among the call's sequences
        self.request = request
        self.reply = Parsed()  # without a parser, all text is content
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self.finish: Finish | None = None
        self.speculation: SpeculationStats | None = None
        self._parser = parser

    def add(self, delta: Delta) -> Parsed:
        """Take in a delta, and return what it added to the reply."""
        self.completion_tokens += len(delta.token_ids)
        self.cached_tokens = delta.cached_tokens
        self.finish = delta.finish
        self.speculation = delta.speculation
        if self._parser is None:
            self.reply.content += delta.text
            return Parsed(content=delta.text)
        new = self._parse(self._parser, delta)
        self.reply.extend(new)
        return new

    def _parse(self, parser: ReplyParser, delta: Delta) -> Parsed:
        """Parse token by token, so that the count of reasoning tokens does not depend on how steps grouped them."""
        new = Parsed()
        for number, piece in enumerate(delta.pieces, self.completion_tokens - len(delta.pieces) + 1):
            part = parser.push(piece)
            if part.reasoning:
                self.reasoning_tokens = number
            new.extend(part)
        if delta.finish is not None:
            new.extend(parser.finish(cut_off=delta.finish.reason != "stop"))
        return new


@dataclass(slots=True)
class Event:
    """What one step added to one sequence. Any part may be empty."""

    index: int  # of the sequence's `Output`
    reasoning: str
    text: str
    tool_calls: list[ToolCall]  # a call's first piece has its name, and later pieces continue its arguments
    logprobs: list[TokenLogprob]  # one for each new token, if asked for
    finish: Finish | None  # in the sequence's last event
    usage: Usage  # of the whole call, this event included
    delta: Delta  # the source, for formats that show token ids or the engine's bookkeeping


class Generation:
    """The sequences of one call. Submit `requests` to an engine, and push its deltas here to get events."""

    def __init__(self, outputs: list[Output]) -> None:
        self.outputs = outputs
        self.requests = [output.request for output in outputs]
        self.usage = Usage(sum(len(request.prompt) for request in self.requests if request.choice == 0))
        self._by_rid = {output.request.rid: output for output in outputs}

    def push(self, delta: Delta) -> Event:
        output = self._by_rid[delta.rid]
        newly_cached = delta.cached_tokens - output.cached_tokens if output.request.choice == 0 else 0
        completion_before = output.completion_tokens
        reasoning_before = output.reasoning_tokens
        new = output.add(delta)
        self.usage = Usage(
            self.usage.prompt_tokens,
            self.usage.cached_tokens + newly_cached,
            self.usage.completion_tokens + output.completion_tokens - completion_before,
            self.usage.reasoning_tokens + output.reasoning_tokens - reasoning_before,
        )
        return Event(
            index=output.index,
            reasoning=new.reasoning,
            text=new.content,
            tool_calls=new.tool_calls,
            logprobs=delta.logprobs,
            finish=delta.finish,
            usage=self.usage,
            delta=delta,
        )
