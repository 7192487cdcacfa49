"""The body of POST /v1/responses."""

from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from msgspec import UNSET, UnsetType, field

from tercel.core.errors import RequestError
from tercel.core.request import GrammarSpec
from tercel.protocol.extensions import read_template_options
from tercel.protocol.fields import Object, WireStruct, read_object
from tercel.protocol.request import Chat
from tercel.protocol.responses.history import read_history
from tercel.protocol.responses.tools import Toolbox, read_choice
from tercel.protocol.sampling import ANY_OBJECT, schema_grammar
from tercel.protocol.turn.body import TurnBody

_STORED_STATE = ("previous_response_id", "conversation", "prompt")


class TextFormat(WireStruct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Object | None = None
    strict: bool = False

    def grammar(self) -> GrammarSpec | None:
        if self.type != "json_schema":
            return ANY_OBJECT if self.type == "json_object" else None
        if self.schema is None:
            raise RequestError("text.format.schema is required")
        return schema_grammar("text.format.schema", self.schema, self.strict)


class TextConfig(WireStruct):
    format: TextFormat = field(default_factory=TextFormat)


class ReasoningConfig(WireStruct):
    effort: str | None = None


class ResponsesBody(TurnBody, kw_only=True):
    unsupported: ClassVar[Mapping[str, object]] = {**TurnBody.unsupported, "background": False, "top_logprobs": 0}

    max_new_tokens: int | UnsetType | None = field(default=UNSET, name="max_output_tokens")
    instructions: str = ""
    input: str | list[Object]
    tools: list[Object] = field(default_factory=list)
    tool_choice: str | Object = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = field(default_factory=ReasoningConfig)
    text: TextConfig = field(default_factory=TextConfig)
    include: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, given: object, path: str = "") -> Self:
        for name in _STORED_STATE:  # first, because such a body may lack `input`
            if read_object("the body", given).get(name):
                raise RequestError(f"{name} is not supported, as this server keeps no state; send the whole input")
        body = super().read(given, path)
        if "message.output_text.logprobs" in body.include:
            raise RequestError("message.output_text.logprobs in include is not supported; use /v1/chat/completions")
        return body

    def to_chat(self, toolbox: Toolbox) -> Chat:
        """Build the chat, and add its tools to `toolbox`."""
        toolbox.add(self.tools, "tools")
        messages = read_history(self.instructions, self.input, toolbox)
        choice = read_choice(self.tool_choice)
        return Chat(
            messages,
            tools=toolbox.functions,
            tool_choice=choice.tool_choice,
            allowed_tools=choice.allowed_tools,
            parallel_tool_calls=self.parallel_tool_calls,
            answer_schema=self.text.format.grammar(),
            template_options=read_template_options(self.chat_template_kwargs),
            reasoning_effort=self.reasoning.effort,
        )
