"""gpt-oss's Harmony format. A reply has several messages. Each one's header marks it as reasoning, call or answer."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from tercel.core.request import GrammarSpec, ReasoningMarks
from tercel.sampling.grammar import grammar_definition, reporting_invalid
from tercel.text.parsers.lark import ANY_TEXT, Lark, quoted
from tercel.text.parsers.reasoning_format import ReasoningFormat, ReasoningStart
from tercel.text.parsers.reply import ReplyBuilder
from tercel.text.parsers.scanner import Reading, Scanner, ignore
from tercel.text.parsers.tool_format import CallConstraint, ToolFormat
from tercel.text.parsers.tools import JsonObject
from tercel.text.tokenizer import Tokenizer

_START = "<|start|>"
_CHANNEL = "<|channel|>"
_CONSTRAIN = "<|constrain|>"
_MESSAGE = "<|message|>"
_END = "<|end|>"
_CALL = "<|call|>"
_ENDS = (_END, _CALL, "<|return|>")
_TAGS = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, *_ENDS)
_NEXT_MESSAGE = f"{_START}assistant"
_RECIPIENT = " to=functions."


class Harmony(ToolFormat):
    """Harmony's tool calls. A call ends the reply, so a reply has at most one."""

    name = "gpt-oss"
    between_blocks = _CALL + _NEXT_MESSAGE
    inner_tags = _TAGS
    end_token = _CALL
    covers_reasoning = True

    def matches(self, template: str) -> bool:
        return _CHANNEL in template and _MESSAGE in template

    def write_call(self, name: str, arguments: JsonObject) -> str:
        body = json.dumps(arguments, ensure_ascii=False)
        return f"{_CHANNEL}commentary{_RECIPIENT}{name} {_CONSTRAIN}json{_MESSAGE}{body}"

    def read(self, scanner: Scanner, reply: ReplyBuilder) -> Reading[None]:
        yield from self.read_block(scanner, reply)

    def read_block(self, scanner: Scanner, reply: ReplyBuilder) -> Reading[None]:
        yield from _read_messages(scanner, reply, separate_reasoning=False)

    def call_rule(self, lark: Lark, name: str, schema: JsonObject) -> str:
        """Allow the function's name after the channel, as the model writes it, or before, as the template does."""
        channel = lark.literal(f"{_CHANNEL}commentary")
        recipient = f"{quoted(_RECIPIENT)} {quoted(name)}"
        return f"({channel} {recipient} | {recipient} {channel}) {_end_of_header_rule(lark)} {lark.json(schema)}"

    def start_rule(self, lark: Lark, constraint: CallConstraint) -> str:
        replies = [
            f"{self.call_rule(lark, name, schema)} {lark.optional_token(_CALL)}"
            for name, schema in constraint.schemas.items()
        ]
        if replies and not constraint.required:
            replies = [f"{_message_rule(lark, 'commentary')}? {lark.either(replies)}"]
        if not constraint.required:
            schema = constraint.answer_schema
            replies.append(_final_rule(lark, lark.lexeme(ANY_TEXT) if schema is None else lark.json(schema)))
        return f"{_message_rule(lark, 'analysis')}? {lark.either(replies)}"

    def shown_tool(self, tool: JsonObject) -> JsonObject:
        """Add a description if there is none, and make the default of an enum or oneOf text, or the template fails."""
        function = {**tool["function"], "description": tool["function"].get("description") or ""}
        match function:
            case {"parameters": {"properties": dict(properties)} as parameters}:
                shown = {name: _with_text_default(schema) for name, schema in properties.items()}
                function["parameters"] = {**parameters, "properties": shown}
        return {**tool, "function": function}


class HarmonyReasoning(ReasoningFormat):
    """Harmony's analysis channel. The model always reasons, so a request for no reasoning gets a low effort."""

    name = "gpt-oss"
    open_tag = _NEXT_MESSAGE
    close_tag = _END
    efforts: ClassVar[Mapping[str, str]] = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}

    @property
    def tags(self) -> tuple[str, ...]:
        return _TAGS

    def matches(self, template: str) -> bool:
        return Harmony().matches(template)

    def start(self, prompt: str) -> ReasoningStart:
        return "already" if prompt.endswith(_NEXT_MESSAGE) else "never"

    def marks(self, start: ReasoningStart) -> ReasoningMarks:
        return ReasoningMarks([f"{_CHANNEL}final", _MESSAGE])

    def earlier_answer(self, content: str) -> str:
        """Keep only the last message of an unparsed reply, without its header, which the template would refuse."""
        return re.sub(
            rf"{re.escape(_CHANNEL)}(analysis|final){re.escape(_MESSAGE)}", "", content.rpartition(_NEXT_MESSAGE)[2]
        )

    def after_reasoning(self, tokenizer: Tokenizer, grammar: GrammarSpec, start: ReasoningStart) -> GrammarSpec:
        """Nest the grammar in one that describes the whole reply, since no single token marks the answer's start."""
        lark = Lark(tokenizer, _TAGS)
        with reporting_invalid(grammar):
            if grammar.kind == "json_schema":
                answer = lark.json(json.loads(grammar.source))
            else:
                answer = lark.rule(f"%lark {{\n{grammar_definition(grammar)}\n}}")
        return GrammarSpec("lark", lark.source(f"{_message_rule(lark, 'analysis')}? {_final_rule(lark, answer)}"))

    def read(self, scanner: Scanner, reply: ReplyBuilder, start: ReasoningStart, call_tag: str) -> Reading[None]:
        yield from _read_messages(scanner, reply, separate_reasoning=True)


def _read_messages(scanner: Scanner, reply: ReplyBuilder, separate_reasoning: bool) -> Reading[None]:
    """Read to the reply's end. Text without a header, which continues an answer, is content."""
    content = _Paragraphs(reply.add_content)
    reasoning = _Paragraphs(reply.add_reasoning) if separate_reasoning else content
    while (yield from scanner.peek()):
        header: list[str] = []
        if (yield from scanner.at(_START, _CHANNEL, " to=")):
            yield from scanner.text_until(_MESSAGE, header.append)
        recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", "".join(header))
        if recipient and reply.functions and (yield from scanner.peek()):
            reply.begin_call(recipient[1])
            yield from _read_arguments(scanner, reply)
        else:
            paragraphs = reasoning if f"{_CHANNEL}analysis" in "".join(header) else content
            yield from paragraphs.read(scanner)
        yield from scanner.accept(*_ENDS)


def _read_arguments(scanner: Scanner, reply: ReplyBuilder) -> Reading[None]:
    """Read JSON arguments, or the plain text that built-in tools such as `python` take, as the argument `input`."""
    yield from scanner.space()
    if (yield from scanner.at("{")):
        yield from scanner.json_value(reply.add_arguments)
        yield from scanner.text_before([*_ENDS, _START], ignore)
    else:
        reply.add_arguments('{"input": "')
        ended = (yield from scanner.text_before(_ENDS, reply.add_to_string)) is not None
        reply.add_arguments('"}' if ended or not scanner.cut_off else "")


class _Paragraphs:
    """Passes on the bodies of several messages, with a blank line between them."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit = emit
        self._gap = ""
        self._has_text = False

    def read(self, scanner: Scanner) -> Reading[None]:
        self._gap = "\n\n" if self._has_text else ""
        yield from scanner.text_before([*_ENDS, _START, _CHANNEL], self._add)

    def _add(self, text: str) -> None:
        if text:
            self._emit(self._gap + text)
            self._gap = ""
            self._has_text = True


def _message_rule(lark: Lark, channel: str) -> str:
    """Return the expression for a message of free text that another one follows."""
    header = lark.literal(_CHANNEL + channel + _MESSAGE)
    return lark.rule(f"{header} {lark.text_until(_END)} {lark.literal(_NEXT_MESSAGE)}")


def _final_rule(lark: Lark, answer: str) -> str:
    return f"{lark.literal(f'{_CHANNEL}final')} {_end_of_header_rule(lark)} {answer}"


def _end_of_header_rule(lark: Lark) -> str:
    return lark.rule(f'(" "? {lark.literal(f"{_CONSTRAIN}json")} | " json")? {lark.literal(_MESSAGE)}')


def _with_text_default(schema: Any) -> Any:
    match schema:
        case {"default": default} if not isinstance(default, str) and (schema.get("enum") or schema.get("oneOf")):
            return {**schema, "default": json.dumps(default, ensure_ascii=False)}
    return schema
