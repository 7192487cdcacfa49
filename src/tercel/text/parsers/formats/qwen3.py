"""Qwen3's reasoning, which SmolLM3, GLM and others write too: a block in think tags, which may start the reply."""

from tercel.text.parsers.formats.deepseek_r1 import DeepSeekR1
from tercel.text.parsers.reasoning_format import ReasoningFormat


class Qwen3(ReasoningFormat):
    name = "qwen3"
    open_tag = "<think>"
    close_tag = "</think>"

    def matches(self, template: str) -> bool:
        return self.close_tag in template

    def is_on_by_default(self, template: str) -> bool:
        # A model that never reasons may have the tags in its template too, but not this switch.
        return "enable_thinking" in template


class Qwen3Thinking(DeepSeekR1):
    """R1's format, for the Qwen3 models that always reason. A class of its own lets a server report this name."""

    name = "qwen3-thinking"
