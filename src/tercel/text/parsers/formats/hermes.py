"""Hermes's tool calls, which Qwen2.5, Qwen3 and SmolLM3 write too: one JSON object in each pair of tags."""

import re

from tercel.text.parsers.json_tool_format import JsonToolFormat


class Hermes(JsonToolFormat):
    name = "hermes"
    aliases = ("qwen", "qwen25")
    open_tag = "<tool_call>"
    close_tag = "</tool_call>"
    after_open = "\n"
    before_close = "\n"
    result_tags = ("<tool_response>\n", "\n</tool_response>")

    def matches(self, template: str) -> bool:
        # Other formats put XML, not JSON, between the same tags.
        return self.open_tag in template and re.search(r'\{\\?"name\\?":', template) is not None
