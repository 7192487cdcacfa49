"""Llama 3's tool calls: JSON objects without tags, which can only start a reply."""

from tercel.text.parsers.json_tool_format import JsonToolFormat
from tercel.text.parsers.lark import Lark
from tercel.text.parsers.reply import ReplyBuilder
from tercel.text.parsers.scanner import Reading, Scanner


class Llama3(JsonToolFormat):
    name = "llama3"
    separator = "; "
    other_opening = "<|python_tag|>"
    end_token = "<|eom_id|>"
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
        yield from self.read_opening(scanner)
        with scanner.recording() as unused:
            unused.append(space)
            yield from self.read_block(scanner, reply)
        if not (reply.call_count and (yield from scanner.at_cut())):
            reply.add_content("".join(unused))
        yield from scanner.rest(reply.add_content)

    def text_or_calls_rule(self, lark: Lark, calls: str) -> str:
        return rf"{calls} | /[^{{\[\s](?s:.*)/"
