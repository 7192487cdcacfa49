"""The ways in which models write tool calls. All of them hold JSON objects with a name and arguments."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """Calls are written as: open_tag, lead, the calls with separators, trail, close_tag."""

    name: str
    instructions: str  # the system prompt, for a template that ignores tools; TOOLS stands for their JSON
    open_tag: str = ""  # without one, calls can only start the reply
    close_tag: str = ""
    lead: str = ""
    trail: str = ""
    separator: str | None = None  # None: each call has its own tags
    arguments_key: str = "arguments"

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        objects = [json.dumps({"name": name, self.arguments_key: value}, ensure_ascii=False) for name, value in calls]
        blocks = objects if self.separator is None else [self.separator.join(objects)]
        return "\n".join(self.open_tag + self.lead + block + self.trail + self.close_tag for block in blocks)


HERMES = ToolFormat(
    "hermes",
    "You can call these functions:\n<tools>TOOLS</tools>\n\nWrite each call like this:\n"
    '<tool_call>\n{"name": "function_name", "arguments": {"argument": "value"}}\n</tool_call>',
    open_tag="<tool_call>",
    close_tag="</tool_call>",
    lead="\n",
    trail="\n",
)

LLAMA3 = ToolFormat(
    "llama3",
    "You can call these functions:\nTOOLS\n\nTo call one, reply with nothing but:\n"
    '{"name": "function_name", "parameters": {"argument": "value"}}',
    separator="; ",
    arguments_key="parameters",
)

# SmolLM2 was trained on exactly this prompt, which its model card gives (Hugging Face, Apache-2.0).
SMOLLM2 = ToolFormat(
    "smollm2",
    "You are an expert in composing functions. You are given a question and a set of possible functions. \n"
    "Based on the question, you will need to make one or more function/tool calls to achieve the purpose. \n"
    "If none of the functions can be used, point it out and refuse to answer. \n"
    "If the given question lacks the parameters required by the function, also point it out.\n\n"
    "You have access to the following tools:\n<tools>TOOLS</tools>\n\n"
    "The output MUST strictly adhere to the following format, and NO other text MUST be included.\n"
    "The example format is as follows. Please make sure the parameter type is correct. "
    "If no function call is needed, please make the tool calls an empty list '[]'.\n"
    '<tool_call>[\n{"name": "func_name1", "arguments": {"argument1": "value1", "argument2": "value2"}},\n'
    "... (more tool calls as required)\n]</tool_call>",
    open_tag="<tool_call>",
    close_tag="</tool_call>",
    lead="[",
    trail="]",
    separator=", ",
)
