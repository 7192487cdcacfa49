"""A request's `tools` and `tool_choice`, which have OpenAI's shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from tercel.core.errors import RequestError

MAX_TOOLS = 1024
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}

JsonObject: TypeAlias = Mapping[str, Any]
Tools: TypeAlias = Sequence[JsonObject] | None
ToolChoice: TypeAlias = str | JsonObject | None
Functions: TypeAlias = Mapping[str, JsonObject]  # each tool's `function`, by name
Schemas: TypeAlias = Mapping[str, JsonObject]  # the JSON schema of each function's arguments, by name


@dataclass(frozen=True, slots=True)
class ToolUse:
    """What a request lets the reply do."""

    tools: Sequence[JsonObject]
    functions: Functions  # only those that may be called
    required: bool  # the reply must call a function
    parallel: bool  # the reply may have several calls

    @classmethod
    def read(
        cls, tools: Tools, choice: ToolChoice = None, parallel: bool = True, allowed: Sequence[str] | None = None
    ) -> Self:
        """Check a request's fields. `allowed` narrows the tools by name, and a named choice is one call."""
        tools = tools or []
        functions = {function["name"]: function for function in (_function_of(tool, "a tool") for tool in tools)}
        if len(tools) > MAX_TOOLS or len(functions) < len(tools):
            raise RequestError(f"there may be at most {MAX_TOOLS} tools, each with its own name")
        if isinstance(choice, Mapping):
            named = _narrowed(functions, [_function_of(choice, "tool_choice")["name"]])
            return cls(tools, named, required=True, parallel=False)
        if choice not in (None, "auto", "none", "required"):
            raise RequestError(f"tool_choice must be auto, none, required or a function, not {choice!r}")
        if allowed is not None:
            functions = _narrowed(functions, allowed)
        if choice == "required" and not functions:
            raise RequestError("tool_choice is required, but there are no tools to call")
        return cls(tools, {} if choice == "none" else functions, choice == "required", parallel)

    @property
    def enforced(self) -> set[str]:
        """The names of the functions whose calls are held to their parameters."""
        return {name for name, function in self.functions.items() if self.required or function.get("strict")}

    @property
    def is_narrowed(self) -> bool:
        return len(self.functions) < len(self.tools)


def _narrowed(functions: Functions, names: Sequence[str]) -> dict[str, JsonObject]:
    for name in names:
        if name not in functions:
            raise RequestError(f"tool_choice names {name!r}, which is not among the tools")
    return {name: functions[name] for name in names}


def _function_of(entry: object, what: str) -> JsonObject:
    """Return the `function` of a tool or a choice. An error calls the entry `what`."""
    match entry:
        case {"function": dict({"name": str(name)}) as function, **others} if name:
            if others.get("type", "function") == "function":
                return function
    raise RequestError(f'{what} must look like {{"type": "function", "function": {{"name": ...}}}}')


def arguments_schema(function: JsonObject) -> JsonObject:
    """Return the JSON schema that holds a call of this function to its parameters."""
    schema = function.get("parameters") or _NO_ARGUMENTS
    if not isinstance(schema, dict):
        raise RequestError(f"the parameters of the tool {function['name']!r} must be a JSON schema object")
    # JSON Schema allows unlisted properties by default, but a function takes only the arguments that it lists.
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return {"type": "object", **closed, **schema}
