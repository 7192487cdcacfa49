"""Llama 3's tool calls: JSON objects without tags, which can only start a reply."""

from tercel.text.parsers.json_tool_format import JsonToolFormat
from tercel.text.parsers.reply import ReplyBuilder
from tercel.text.parsers.scanner import Reading, Scanner
from tercel.text.tokenizer import Tokenizer


class Llama3(JsonToolFormat):
    name = "llama3"
    separator = "; "
    arguments_key = "parameters"
    instructions = (
        "You can call these functions:\nTOOLS\n\nTo call one, reply with nothing but:\n"
        '{"name": "function_name", "parameters": {"argument": "value"}}'
    )

    def matches(self, template: str) -> bool:
        # A fine-tune may keep Llama's roles, and yet write its calls in tags.
        return "<|start_header_id|>ipython" in template and "<tool_call>" not in template

    def read(self, scanner: Scanner, reply: ReplyBuilder) -> Reading[None]:
        space = yield from scanner.space()
        yield from scanner.accept("<|python_tag|>")
        yield from self.read_calls(scanner, reply, space)
        yield from scanner.rest(reply.add_content)

    def text_or_calls_rules(self, tokenizer: Tokenizer) -> list[str]:
        return [r"start: calls | /[^{\[\s](?s:.*)/"]
