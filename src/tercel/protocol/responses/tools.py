"""Presents the Responses API's custom and namespaced tools as functions, the only kind that a model knows."""

from typing import Literal, NamedTuple

from msgspec import field

from tercel.core.errors import RequestError
from tercel.protocol.fields import Object, WireStruct
from tercel.protocol.model import check_label
from tercel.protocol.request import named_choice
from tercel.protocol.turn.transcript import function_tool

CUSTOM_INPUT = "input"  # the one parameter of the function that stands for a custom tool

_CUSTOM_PARAMETERS = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}


class Typed(WireStruct):
    type: str


class CustomFormat(WireStruct):
    syntax: str = ""
    definition: str = ""  # a grammar


class Tool(WireStruct):
    """A function, a custom tool (which takes free text), or a namespace of those."""

    name: str
    description: str = ""
    parameters: Object = field(default_factory=dict)
    strict: bool = False
    format: CustomFormat = field(default_factory=CustomFormat)
    tools: list[Object] = field(default_factory=list)


class ToolName(WireStruct):
    name: str
    namespace: str = ""

    @property
    def function(self) -> str:
        """The name that the model sees."""
        return f"{self.namespace.rstrip('_')}__{self.name}" if self.namespace else self.name


class AllowedTools(WireStruct):
    tools: list[Object]
    mode: Literal["auto", "required"] = "auto"


class Choice(NamedTuple):
    tool_choice: str | Object
    allowed_tools: list[str] | None = None


class Toolbox:
    """A request's tools as functions, and the way back from a function's name to its tool.

    Tools that OpenAI runs itself, such as `web_search`, are left out and not refused, because agents send them unasked.
    """

    def __init__(self) -> None:
        self.functions: list[Object] = []
        self._names: dict[str, ToolName] = {}
        self._custom: set[str] = set()

    def add(self, tools: list[Object], path: str, namespace: Tool | None = None) -> None:
        for index, given in enumerate(tools):
            name = f"{path}[{index}]"
            kind = Typed.read(given, name).type
            if kind == "namespace" and namespace is None:
                group = Tool.read(given, name)
                check_label(f"{name}.name", group.name)  # each of its tools gets a copy
                self.add(group.tools, f"{name}.tools", group)
            elif kind in ("function", "custom"):
                preface = namespace.description if namespace and index == 0 else ""  # shown once, with the first tool
                self._add_function(Tool.read(given, name), kind, namespace.name if namespace else "", preface)

    def tool_name(self, function: str) -> ToolName:
        """The tool behind a function. The model may also have made the name up."""
        return self._names.get(function, ToolName(function))

    def is_custom(self, function: str) -> bool:
        return function in self._custom

    def _add_function(self, tool: Tool, kind: str, namespace: str, preface: str) -> None:
        name = ToolName(tool.name, namespace)
        self._names[name.function] = name
        paragraphs = [preface, tool.description]
        parameters = tool.parameters
        if kind == "custom":
            self._custom.add(name.function)
            parameters = _CUSTOM_PARAMETERS
            if tool.format.definition:
                paragraphs.append(f"The input must match this {tool.format.syntax} grammar:\n{tool.format.definition}")
        description = "\n\n".join(filter(None, paragraphs))
        self.functions.append(function_tool(name.function, description, parameters, tool.strict))


def read_choice(given: str | Object) -> Choice:
    if isinstance(given, str):
        return Choice(given)
    kind = Typed.read(given, "tool_choice").type
    if kind in ("function", "custom"):
        return Choice(named_choice(ToolName.read(given, "tool_choice").function))
    if kind != "allowed_tools":
        raise RequestError(f"tool_choice.type must be function, custom or allowed_tools, not {kind[:100]!r}")
    allowed = AllowedTools.read(given, "tool_choice")
    names = [
        ToolName.read(tool, f"tool_choice.tools[{index}]").function
        for index, tool in enumerate(allowed.tools)
        if tool.get("type") in ("function", "custom")
    ]
    return Choice(allowed.mode, names)
