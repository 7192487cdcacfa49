"""The body of POST /v1/messages."""

from typing import Literal

from msgspec import UNSET, UnsetType, field

from tercel.core.errors import RequestError
from tercel.core.request import GrammarSpec
from tercel.protocol.anthropic.history import Content, Message, read_history
from tercel.protocol.extensions import read_template_options
from tercel.protocol.fields import Object, WireStruct
from tercel.protocol.request import Chat, named_choice
from tercel.protocol.sampling import schema_grammar
from tercel.protocol.turn.body import TurnBody
from tercel.protocol.turn.transcript import function_tool


class Tool(WireStruct):
    type: str = "custom"  # other types are Anthropic's own tools, whose schemas only its models know
    name: str = ""
    description: str = ""
    input_schema: Object = field(default_factory=dict)
    strict: bool = False
    eager_input_streaming: bool = False


class ToolChoice(WireStruct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Object:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if not self.name:
            raise RequestError("tool_choice.name is required")
        return named_choice(self.name)


class ThinkingConfig(WireStruct):
    type: str = "disabled"  # every other type, such as "enabled" or "adaptive", lets the model think


class OutputFormat(WireStruct):
    type: Literal["json_schema"]
    schema: Object


class OutputConfig(WireStruct):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(TurnBody, kw_only=True):
    max_new_tokens: int | UnsetType | None = field(default=UNSET, name="max_tokens")
    stop: str | list[str] = field(default="", name="stop_sequences")
    system: Content = ""
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    thinking: ThinkingConfig = field(default_factory=ThinkingConfig)
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`

    def to_chat(self) -> Chat:
        messages = read_history(self.system, self.messages)
        options = read_template_options(self.chat_template_kwargs)
        if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            options["continue_final_message"] = True  # the client has written the start of the answer
        thinks = self.thinking.type != "disabled"
        return Chat(
            messages,
            tools=self._functions(),
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            answer_schema=self._answer_schema(),
            template_options=options,
            thinking=thinks,
            reasoning_effort=self.output_config.effort if thinks else None,
        )

    def _functions(self) -> list[Object]:
        functions = []
        for index, tool in enumerate(self.tools):
            if tool.type == "custom":
                if not tool.name:
                    raise RequestError(f"tools[{index}].name is required")
                functions.append(function_tool(tool.name, tool.description, tool.input_schema, tool.strict))
            elif tool.type == "function":  # if skipped like Anthropic's own tools, it would silently never be called
                raise RequestError(f"tools[{index}] has OpenAI's shape; this route takes a name and an input_schema")
        return functions

    def _answer_schema(self) -> GrammarSpec | None:
        if self.output_config.format:
            return schema_grammar("output_config.format.schema", self.output_config.format.schema)
        return schema_grammar("output_format.schema", self.output_format.schema) if self.output_format else None
