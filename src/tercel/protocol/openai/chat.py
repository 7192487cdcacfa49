"""POST /v1/chat/completions."""

import reprlib
import uuid
from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from msgspec import UNSET, UnsetType, field

from tercel.core.errors import ContextLengthExceeded, RequestError
from tercel.core.output import TokenLogprob
from tercel.core.request import LogprobOptions
from tercel.protocol.events import Event, Output
from tercel.protocol.extensions import read_template_options
from tercel.protocol.fields import Object, WireStruct
from tercel.protocol.model import ServedModel
from tercel.protocol.openai.body import OpenAIBody, TopLogprobs
from tercel.protocol.openai.reply import Choice, OpenAICall
from tercel.protocol.openai.thinking import Thinking, ThinkingFields
from tercel.protocol.request import Chat, named_choice
from tercel.text.messages import plain_messages
from tercel.text.parsers import ToolCall
from tercel.text.parsers.tools import MAX_TOOLS
from tercel.text.schemas import schema_source


class Function(WireStruct):
    name: object = None
    parameters: Object = field(default_factory=dict)


class Tool(WireStruct):
    function: Function = field(default_factory=Function)


class AllowedTools(WireStruct):
    tools: list[Tool]
    mode: Literal["auto", "required"] = "auto"


class ChatBody(OpenAIBody, kw_only=True):
    """The fields of a chat request, apart from those that `ThinkingFields` reads from the same body."""

    unsupported: ClassVar[Mapping[str, object]] = {
        **OpenAIBody.unsupported,
        **dict.fromkeys(("functions", "function_call", "audio", "web_search_options", "moderation", "input_ids")),
        "modalities": ["text"],
        "return_meta_info": False,
        "stream_reasoning": True,
        "echo": False,
        "task": None,
        "require_reasoning": False,
        "chat_template": None,
        "add_special_tokens": False,
        "parse_tool_calls": True,
    }

    messages: list[Object]
    tools: list[Object] = field(default_factory=list)  # `Tool`s, which the template gets whole
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    # SGLang's and vLLM's extensions:
    documents: list[Object] = field(default_factory=list)
    chat_template_kwargs: Object = field(default_factory=dict)
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @classmethod
    def known_keys(cls) -> set[str]:
        return super().known_keys() | ThinkingFields.known_keys()

    def to_chat(self, model: ServedModel, thinking: Thinking) -> Chat:
        if len(self.messages) > model.info.context_length:
            note = "It has at least that many, since it has that many messages."
            raise ContextLengthExceeded(len(self.messages), model.info.room, note=note)
        if len(self.tools) > MAX_TOOLS:
            raise RequestError(f"there may be at most {MAX_TOOLS} tools, not {len(self.tools)}")
        for index, tool in enumerate(self.tools):
            path = f"tools[{index}]"
            parameters = Tool.read(tool, path).function.parameters
            schema_source(parameters, f"{path}.function.parameters")  # called only to check its size and depth
        tool_choice, allowed_tools = self._read_tool_choice()
        return Chat(
            plain_messages(self.messages),
            tools=self.tools,
            tool_choice=tool_choice,
            allowed_tools=allowed_tools,
            parallel_tool_calls=self.parallel_tool_calls,
            answer_schema=self.answer_schema(),
            thinking=thinking.enabled,
            reasoning_effort=thinking.effort,
            separate_reasoning=thinking.is_separate,
            template_options=self._template_options(),
        )

    def logprob_options(self) -> LogprobOptions | None:
        if self.logprobs:
            return LogprobOptions(self.top_logprobs)
        if self.top_logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        return None

    def _read_tool_choice(self) -> tuple[str | Object | None, list[str] | None]:
        """`tool_choice` as a mode or one named function, and the names of the callable tools if it restricts them."""
        match self.tool_choice:
            case "any" | {"type": "any"}:  # Mistral's and Anthropic's word
                return "required", None
            case {"type": "auto" | "none" | "required" as mode}:
                return mode, None
            case {"type": "function" | "tool", "name": name, **rest} if "function" not in rest:
                return named_choice(name), None
            case {"type": "allowed_tools", **rest}:
                allowed = AllowedTools.read(rest.get("allowed_tools"), "tool_choice.allowed_tools")
                return self._only_among(allowed)
        return self.tool_choice, None

    def _only_among(self, allowed: AllowedTools) -> tuple[str, list[str] | None]:
        if len(allowed.tools) > MAX_TOOLS:
            raise RequestError(f"tool_choice.allowed_tools may have at most {MAX_TOOLS} tools")
        offered = [Tool.read(tool).function.name for tool in self.tools]
        names = [tool.function.name for tool in allowed.tools]
        for name in names:
            if name not in offered:
                raise RequestError(
                    f"tool_choice.allowed_tools names {reprlib.repr(name)}, which is not among the tools"
                )
        if not names and allowed.mode == "required":
            raise RequestError("tool_choice.allowed_tools requires a call, but allows no tool")
        return (allowed.mode, list(map(str, names))) if names else ("none", None)

    def _template_options(self) -> Object:
        options = read_template_options(self.chat_template_kwargs)
        named = {
            "continue_final_message": self.continue_final_message,
            "add_generation_prompt": self.add_generation_prompt,
            "documents": self.documents or None,
        }
        return options | {name: value for name, value in named.items() if value is not None}


class NewerChatBody(ChatBody, kw_only=True):
    """A body with `max_completion_tokens`, which takes the place of `max_tokens`."""

    max_new_tokens: int | UnsetType | None = field(default=UNSET, name="max_completion_tokens")


class ChatCall(OpenAICall):
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    @classmethod
    def read(cls, model: ServedModel, values: Object) -> Self:
        body = ChatBody.read(values) if values.get("max_completion_tokens") is None else NewerChatBody.read(values)
        thinking = ThinkingFields.read(values).resolve()
        chat = body.to_chat(model, thinking)
        sampling = body.to_params({**model.sampling_defaults, "max_new_tokens": None})
        reply_id = body.reply_id("chatcmpl-")
        generation = model.prepare(body.to_request(reply_id, [chat], sampling, body.logprob_options()))
        mark_drafts = body.return_spec_tokens_details
        choices = [_ChatChoice(output, model, mark_drafts, thinking.is_shown) for output in generation.outputs]
        return cls(generation, body, choices, reply_id, model.name)


class _ChatChoice(Choice):
    no_text: ClassVar[Object] = {"delta": {}}

    def __init__(self, output: Output, model: ServedModel, mark_drafts: bool, show_reasoning: bool) -> None:
        super().__init__(output, model)
        self._tokenizer = model.tokenizer
        self._mark_drafts = mark_drafts
        self._show_reasoning = show_reasoning
        self._begun = False
        self._call_prefix = f"call_{uuid.uuid4().hex[:24]}_"

    def new_text(self, event: Event) -> Object | None:
        added: Object = {} if self._begun else {"role": "assistant", "content": ""}
        self._begun = True
        if event.reasoning and self._show_reasoning:
            added["reasoning_content"] = event.reasoning
        if event.text:
            added["content"] = event.text
        if event.tool_calls:
            added["tool_calls"] = [self._tool_call(call) for call in event.tool_calls]
        return {"delta": added} if added else None

    def whole_text(self) -> Object:
        reply = self.output.reply
        message = {
            "role": "assistant",
            "content": None if reply.tool_calls and not reply.content else reply.content,
            "reasoning_content": reply.reasoning if reply.reasoning and self._show_reasoning else None,
            "tool_calls": [self._tool_call(call) for call in reply.tool_calls] or None,
        }
        return {"message": message}

    def logprob_entries(self, event: Event) -> list[Object]:
        return list(map(self._entry, event.logprobs, event.delta.drafted))

    def format_logprobs(self, entries: list[Object]) -> Object:
        return {"content": entries}

    def _tool_call(self, call: ToolCall) -> Object:
        if call.name is None:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {"index": call.index, "id": f"{self._call_prefix}{call.index}", "type": "function", "function": function}

    def _entry(self, position: TokenLogprob, drafted: bool) -> Object:
        entry = self._token(position.token, position.logprob)
        entry["top_logprobs"] = [self._token(token, logprob) for token, logprob in position.top]
        if self._mark_drafts:
            entry["drafted"] = drafted
        return entry

    def _token(self, token: int, logprob: float | None) -> Object:
        raw = self._tokenizer.token_bytes(token)
        return {"token": raw.decode(errors="replace"), "bytes": list(raw), "logprob": logprob}
