"""GLM's tool calls and reasoning. From 4.7 on, a call has no line breaks between its tags."""

from tercel.text.parsers.formats.qwen3 import Qwen3
from tercel.text.parsers.tagged_tool_format import TaggedToolFormat


class Glm47(TaggedToolFormat):
    name = "glm47"
    open_tag = "<tool_call>"
    before_key = "<arg_key>"
    after_key = "</arg_key>"
    before_value = "<arg_value>"
    after_value = "</arg_value>"
    close_tag = "</tool_call>"
    between_blocks = ""
    inner_tags = (before_key, after_key, before_value, after_value)
    end_token = "<|observation|>"

    def matches(self, template: str) -> bool:
        return self.open_tag in template and self.after_key + self.before_value in template


class Glm45(Glm47):
    name = "glm45"
    aliases = ("glm",)
    after_name = "\n"
    before_value = "\n<arg_value>"
    after_argument = "\n"
    between_blocks = "\n"

    def matches(self, template: str) -> bool:
        return self.open_tag in template and self.before_key in template


class GlmReasoning(Qwen3):
    name = "glm45"

    def matches(self, template: str) -> bool:
        return super().matches(template) and "[gMASK]" in template

    def before_open(self, prompt: str) -> str:
        return "\n" if prompt.endswith("<|assistant|>") else ""
