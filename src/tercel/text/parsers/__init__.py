"""How a chat model spells reasoning and tool calls: in its prompt, in a grammar, and in its reply."""

from tercel.text.parsers.chat_format import REASONING_PARSERS, TOOL_CALL_PARSERS, ChatFormat
from tercel.text.parsers.reply import Parsed, ReplyParser, ToolCall

__all__ = ["REASONING_PARSERS", "TOOL_CALL_PARSERS", "ChatFormat", "Parsed", "ReplyParser", "ToolCall"]
