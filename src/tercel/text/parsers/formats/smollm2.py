"""SmolLM2's tool calls: a JSON list of all the calls, in one pair of tags."""

from tercel.text.parsers.json_tool_format import JsonToolFormat


class SmolLM2(JsonToolFormat):
    name = "smollm2"
    open_tag = "<tool_call>"
    close_tag = "</tool_call>"
    after_open = "["
    before_close = "]"
    separator = ", "
    # SmolLM2 was trained on exactly this prompt, which its model card gives (Hugging Face, Apache-2.0).
    instructions = (
        "You are an expert in composing functions. You are given a question and a set of possible functions. \n"
        "Based on the question, you will need to make one or more function/tool calls to achieve the purpose. \n"
        "If none of the functions can be used, point it out and refuse to answer. \n"
        "If the given question lacks the parameters required by the function, also point it out.\n\n"
        "You have access to the following tools:\n<tools>TOOLS</tools>\n\n"
        "The output MUST strictly adhere to the following format, and NO other text MUST be included.\n"
        "The example format is as follows. Please make sure the parameter type is correct. "
        "If no function call is needed, please make the tool calls an empty list '[]'.\n"
        '<tool_call>[\n{"name": "func_name1", "arguments": {"argument1": "value1", "argument2": "value2"}},\n'
        "... (more tool calls as required)\n]</tool_call>"
    )

    def matches(self, template: str) -> bool:
        # SmolLM2's template says nothing of tools. SmolLM3's has the same greeting, and its own format.
        return "named SmolLM" in template and self.open_tag not in template
