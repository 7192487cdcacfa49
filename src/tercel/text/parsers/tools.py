"""A request's `tools` and `tool_choice`, which have OpenAI's shapes."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tercel.core.errors import RequestError

MAX_TOOLS = 128
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}

JsonObject: TypeAlias = Mapping[str, Any]
Tools: TypeAlias = Sequence[JsonObject] | None
ToolChoice: TypeAlias = str | JsonObject | None
Functions: TypeAlias = Mapping[str, JsonObject]  # each tool's `function`, by name
Schemas: TypeAlias = Mapping[str, JsonObject]  # the JSON schema of each function's arguments, by name


def chosen_tools(tools: Tools, tool_choice: ToolChoice) -> Tools:
    """Check the tools, and return those that `tool_choice` leaves, or None if it leaves none."""
    tools = tools or []
    names = [function_of(tool, "a tool")["name"] for tool in tools]
    if len(names) > MAX_TOOLS or len(set(names)) < len(names):
        raise RequestError(f"there may be at most {MAX_TOOLS} tools, each with its own name")
    if isinstance(tool_choice, Mapping):
        name = function_of(tool_choice, "tool_choice")["name"]
        if name not in names:
            raise RequestError(f"tool_choice names {name!r}, which is not among the tools")
        return [tools[names.index(name)]]
    if tool_choice not in (None, "auto", "none", "required"):
        raise RequestError(f"tool_choice must be auto, none, required or a function, not {tool_choice!r}")
    if tool_choice == "required" and not tools:
        raise RequestError("tool_choice is required, but there are no tools")
    return tools if tools and tool_choice != "none" else None


def function_of(entry: object, what: str) -> JsonObject:
    """Return the `function` of a tool, a choice or a call. An error calls the entry `what`."""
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
