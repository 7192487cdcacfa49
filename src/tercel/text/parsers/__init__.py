"""How a chat model spells reasoning and tool calls: in its prompt, in a grammar, and in its reply."""

from tercel.text.parsers.chat_format import ChatFormat
from tercel.text.parsers.registry import named_parsers
from tercel.text.parsers.reply import Parsed, ToolCall
from tercel.text.parsers.reply_parser import ReplyParser
from tercel.text.parsers.tools import ToolUse

__all__ = ["ChatFormat", "Parsed", "ReplyParser", "ToolCall", "ToolUse", "named_parsers"]
