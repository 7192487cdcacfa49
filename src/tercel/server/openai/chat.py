"""POST /v1/chat/completions."""

import uuid
from dataclasses import replace
from functools import partial
from typing import ClassVar

from tercel.core.errors import RequestError
from tercel.core.output import Delta, TokenLogprob
from tercel.core.request import GrammarSpec, LogprobOptions, Request, SamplingParams
from tercel.protocol.fields import Fields, Object
from tercel.protocol.sampling import read_sampling, schema_grammar
from tercel.server.openai.common import MAX_TOP_LOGPROBS, SPELLING, Choice, OpenAICall, read_response_format
from tercel.text.messages import plain_messages
from tercel.text.parsers import Parsed, ReplyParser, ToolCall
from tercel.text.tokenizer import Tokenizer

_UNSUPPORTED = {
    **dict.fromkeys(("functions", "function_call", "audio", "web_search_options", "moderation", "input_ids")),
    **{"modalities": ["text"], "return_meta_info": False, "stream_reasoning": True, "echo": False},
}
_RENDER_ARGUMENTS = ("messages", "tools", "continue_final_message")


class ChatCall(OpenAICall):
    id_prefix = "chatcmpl-"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    no_text: ClassVar[Object] = {"delta": {}}

    def read(self, fields: Fields) -> list[Request]:
        fields.refuse(_UNSUPPORTED)
        form = self.service.chat_format
        tools = _read_tools(fields)
        tool_choice = fields.get("tool_choice", str | Object)
        parallel = fields.get("parallel_tool_calls", bool, True)
        offered = form.offered_tools(tools, tool_choice)
        messages = form.prepare_messages(_read_messages(fields, self.service.info.context_length), offered)
        text = self.service.template.render(messages, tools=offered, **_read_template_options(fields))
        prompt = self.service.reader.encode(text, add_special_tokens=False)

        answer = read_response_format(fields)
        sampling = self._read_sampling(fields, form.tool_grammar(tools, tool_choice, parallel, answer) or answer)
        separate_reasoning = fields.get("separate_reasoning", bool, True)
        if sampling.grammar is not None:
            sampling.grammar = replace(sampling.grammar, after_token=form.reasoning_end_token(text))
            separate_reasoning &= sampling.grammar.after_token is not None  # else all of the reply is the answer
        if form.needs_special_tokens:
            sampling.skip_special_tokens = False
        self._new_parser = partial(form.parser, text, tools, tool_choice, parallel, separate_reasoning)
        return [Request("", prompt, sampling, logprobs=_read_logprob_options(fields))]

    def choice(self, index: int, request: Request) -> Choice:
        return _ChatChoice(index, request, self.service.tokenizer, self._new_parser(), self.wants_speculation)

    def _read_sampling(self, fields: Fields, grammar: GrammarSpec | None) -> SamplingParams:
        spelling = dict(SPELLING)
        if fields.values.get("max_completion_tokens") is not None:
            spelling["max_new_tokens"] = "max_completion_tokens"
        defaults = self.service.info.sampling_defaults if self.service.config.sampling_defaults == "model" else {}
        return read_sampling(fields, {**defaults, "max_new_tokens": None}, spelling, grammar)


class _ChatChoice(Choice):
    def __init__(
        self, index: int, request: Request, tokenizer: Tokenizer, parser: ReplyParser, mark_drafts: bool
    ) -> None:
        super().__init__(index, request)
        self._tokenizer = tokenizer
        self._parser = parser
        self._mark_drafts = mark_drafts
        self._parsed = Parsed()
        self._begun = False
        self._call_prefix = f"call_{uuid.uuid4().hex[:24]}_"

    def add(self, delta: Delta) -> Object | None:
        if delta.logprobs:
            self.entries += map(self._entry, delta.logprobs, delta.drafted)
        new = self._parse(delta)
        self._parsed.extend(new)
        added: Object = {} if self._begun else {"role": "assistant", "content": ""}
        self._begun = True
        if new.reasoning:
            added["reasoning_content"] = new.reasoning
        if new.content:
            added["content"] = new.content
        if new.tool_calls:
            added["tool_calls"] = [self._call(call) for call in new.tool_calls]
        return {"delta": added} if added else None

    def whole(self) -> Object:
        parsed = self._parsed
        message = {
            "role": "assistant",
            "content": None if parsed.tool_calls and not parsed.content else parsed.content,
            "reasoning_content": parsed.reasoning or None,
            "tool_calls": [self._call(call) for call in parsed.tool_calls] or None,
        }
        return {"message": message}

    def format_logprobs(self, entries: list[Object]) -> Object:
        return {"content": entries}

    def finish_reason(self) -> str | None:
        reason = super().finish_reason()
        return "tool_calls" if reason == "stop" and self._parsed.tool_calls else reason

    def _parse(self, delta: Delta) -> Parsed:
        """Token by token, so that the count of reasoning tokens does not depend on how steps grouped them."""
        new = Parsed()
        for number, piece in enumerate(delta.pieces, self.completion_tokens - len(delta.pieces) + 1):
            part = self._parser.push(piece)
            if part.reasoning:
                self.reasoning_tokens = number
            new.extend(part)
        if delta.finish is not None:
            new.extend(self._parser.finish())
        return new

    def _call(self, call: ToolCall) -> Object:
        if call.name is None:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {"index": call.index, "id": f"{self._call_prefix}{call.index}", "type": "function", "function": function}

    def _entry(self, position: TokenLogprob, drafted: bool) -> Object:
        entry = self._token(position.token, position.logprob)
        entry["top_logprobs"] = [self._token(token, logprob) for token, logprob in position.top]
        return entry | {"drafted": drafted} if self._mark_drafts else entry

    def _token(self, token: int, logprob: float | None) -> Object:
        raw = self._tokenizer.token_bytes(token)
        return {"token": raw.decode(errors="replace"), "bytes": list(raw), "logprob": logprob}


def _read_messages(fields: Fields, context_length: int) -> list[Object]:
    if len(messages := fields.require("messages", list[Object])) > context_length:
        raise RequestError(f"there are more messages than the context length of {context_length} tokens")
    return plain_messages(messages)


def _read_tools(fields: Fields) -> list[Object]:
    tools = fields.children("tools")
    for tool in tools:
        function = tool.child("function")
        schema_grammar(function.path("parameters"), function.get("parameters", Object, {}))  # for its limits
    return [tool.values for tool in tools]


def _read_template_options(fields: Fields) -> Object:
    given = fields.child("chat_template_kwargs")
    given.refuse(dict.fromkeys(_RENDER_ARGUMENTS))
    options = {name: value for name, value in given.values.items() if name not in _RENDER_ARGUMENTS}
    for name, kind in (("continue_final_message", bool), ("add_generation_prompt", bool), ("reasoning_effort", str)):
        if (value := fields.get(name, kind)) is not None:
            options[name] = value
    return options


def _read_logprob_options(fields: Fields) -> LogprobOptions | None:
    top = fields.count("top_logprobs", 0, MAX_TOP_LOGPROBS, 0)
    if fields.get("logprobs", bool, False):
        return LogprobOptions(top)
    if top:
        raise RequestError("top_logprobs needs logprobs to be true")
    return None
