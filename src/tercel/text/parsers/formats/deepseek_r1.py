"""DeepSeek-R1's reasoning: every reply starts with some, whether or not the model writes the opening tag."""

from tercel.text.parsers.reasoning_format import ReasoningFormat


class DeepSeekR1(ReasoningFormat):
    """Only `--reasoning-parser` selects this format. R1's templates write the opening tag, so `qwen3` fits them."""

    name = "deepseek-r1"
    open_tag = "<think>"
    close_tag = "</think>"
    open_tag_is_optional = True
