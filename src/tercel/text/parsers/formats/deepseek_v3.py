"""DeepSeek's tool calls, all in one block, and V3.1's reasoning. V3 and R1 fence the arguments, and V3.1 does not."""

from tercel.text.parsers.formats.qwen3 import Qwen3
from tercel.text.parsers.named_tool_format import NamedToolFormat


def _tag(words: str) -> str:
    """DeepSeek's tags have full-width bars, and SentencePiece's mark for a space."""
    return f"<\uff5c{words}\uff5c>".replace(" ", "\u2581")


_CALL_BEGIN = _tag("tool call begin")
_CALL_END = _tag("tool call end")
_SEPARATOR = _tag("tool sep")


class DeepSeekV31(NamedToolFormat):
    name = "deepseekv31"
    open_tag = _tag("tool calls begin")
    before_name = _CALL_BEGIN
    after_name = _SEPARATOR
    after_arguments = _CALL_END
    separator = ""
    close_tag = _tag("tool calls end")
    inner_tags = (_CALL_BEGIN, _SEPARATOR, _CALL_END)

    def matches(self, template: str) -> bool:
        return self.open_tag in template


class DeepSeekV3(DeepSeekV31):
    name = "deepseekv3"
    before_name = f"{_CALL_BEGIN}function{_SEPARATOR}"
    after_name = "\n```json\n"
    after_arguments = f"\n```{_CALL_END}"
    separator = "\n"

    def matches(self, template: str) -> bool:
        return self.open_tag in template and "```json" in template


class DeepSeekV3Reasoning(Qwen3):
    name = "deepseek-v3"

    def matches(self, template: str) -> bool:
        return super().matches(template) and _tag("Assistant") in template and "thinking" in template
