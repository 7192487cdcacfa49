"""How a chat model spells reasoning and tool calls: in its prompt, in a grammar, and in its reply."""

from tercel.text.parsers.chat_format import ChatFormat, named_parsers
from tercel.text.parsers.reply import Parsed, ReplyParser, ToolCall

__all__ = ["ChatFormat", "Parsed", "ReplyParser", "ToolCall", "named_parsers"]
