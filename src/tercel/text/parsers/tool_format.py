"""The base class of the ways in which models write tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from tercel.text.parsers.lark import ANY_TEXT, Lark
from tercel.text.parsers.reply import ReplyBuilder
from tercel.text.parsers.scanner import Reading, Scanner
from tercel.text.parsers.tools import JsonObject, Schemas
from tercel.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class CallConstraint:
    """What a grammar lets a reply be."""

    schemas: Schemas
    required: bool  # the reply must call a function
    parallel: bool  # the reply may have several calls
    answer_schema: object = None  # the JSON schema of a reply without calls; None allows any text


class ToolFormat(ABC):
    """Writes, parses and enforces one spelling of tool calls.

    Calls stand in blocks: `open_tag`, `after_open`, the calls with separators, `before_close` and `close_tag`. A
    subclass says how one call is spelled. A format without such blocks overrides `read` and `start_rule` too.
    """

    name: str  # for --tool-call-parser, as in SGLang
    aliases: tuple[str, ...] = ()
    open_tag = ""
    after_open = ""
    separator: str | None = None  # None: each call has a block of its own
    before_close = ""
    close_tag = ""
    between_blocks = "\n"
    other_opening = ""  # some of the family's models write this in place of `open_tag`
    inner_tags: tuple[str, ...] = ()
    end_token = ""  # ends a reply that has calls, in place of the usual end token
    result_tags = ("", "")  # around a result, for a template that would show it as the user's words
    covers_reasoning = False  # `grammar` describes the reasoning too

    @property
    def tags(self) -> tuple[str, ...]:
        """The markers that a vocabulary may hold as added tokens, special or not."""
        return (self.open_tag, self.close_tag, self.other_opening, *self.inner_tags, self.end_token)

    @property
    def instructions(self) -> str:
        """The system prompt for a template that ignores tools. TOOLS stands for their JSON."""
        example = self.write([("function_name", {"argument": "value"})])
        return f"You can call these functions:\n<tools>TOOLS</tools>\n\nWrite each call like this:\n{example}"

    @abstractmethod
    def matches(self, template: str) -> bool:
        """Tell whether a chat template with this source asks for this format."""

    @abstractmethod
    def write_call(self, name: str, arguments: JsonObject) -> str:
        """Spell one call as the model would."""

    @abstractmethod
    def read_block(self, scanner: Scanner, reply: ReplyBuilder) -> Reading[None]:
        """Read a block after its opening tag. Call `scanner.forget` after each part that is not content."""

    @abstractmethod
    def call_rule(self, lark: Lark, name: str, schema: JsonObject) -> str:
        """Return the expression for one call of this function."""

    def opening_token(self, tokenizer: Tokenizer) -> int | None:
        """Return the token that the model opens its calls with, unless it may start one with ordinary text."""
        return None if self.other_opening else tokenizer.token_id(self.open_tag)

    def unenforced(self, schema: JsonObject) -> list[str]:
        """Return the keywords of a function's parameters that `call_rule` has to ignore."""
        return []

    def shown_tool(self, tool: JsonObject) -> JsonObject:
        """Return a tool as this format's chat templates need it."""
        return tool

    def write(self, calls: Sequence[tuple[str, JsonObject]]) -> str:
        """Spell calls, each a name and its arguments, as the model would."""
        written = [self.write_call(name, arguments) for name, arguments in calls]
        blocks = written if self.separator is None else [self.separator.join(written)]
        opening = self.open_tag + self.after_open
        closing = self.before_close + self.close_tag
        return self.between_blocks.join(opening + block + closing for block in blocks)

    def read(self, scanner: Scanner, reply: ReplyBuilder) -> Reading[None]:
        """Read the answer, which follows any reasoning, to its end. What only looks like a call stays content."""
        openings = (self.open_tag, self.other_opening)
        while (space := (yield from scanner.text_before(openings, reply.add_content))) is not None:
            with scanner.recording() as unused:
                unused.append(space)
                yield from self.read_opening(scanner)
                yield from self.read_block(scanner, reply)
            if not (yield from scanner.at_cut()):
                reply.add_content("".join(unused))

    def read_opening(self, scanner: Scanner) -> Reading[None]:
        yield from scanner.accept(self.open_tag, self.other_opening)

    def grammar(self, tokenizer: Tokenizer, constraint: CallConstraint) -> str:
        """Return the Lark grammar of a whole answer."""
        lark = Lark(tokenizer, self.tags)
        return lark.source(self.start_rule(lark, constraint))

    def start_rule(self, lark: Lark, constraint: CallConstraint) -> str:
        calls = self._calls_rule(lark, constraint)
        only_calls = f"{lark.literal(self.open_tag + self.after_open)} {calls}"
        if constraint.required:
            return only_calls
        if constraint.answer_schema is not None:
            return f"{only_calls} | {lark.json(constraint.answer_schema)}"
        return self.text_or_calls_rule(lark, calls)

    def text_or_calls_rule(self, lark: Lark, calls: str) -> str:
        """Return the expression for any text, which an opening and `calls` may follow."""
        openings = [f"{lark.text_until(self.open_tag)} {lark.literal(self.after_open)}"]
        if self.other_opening:
            rest = "" if self.after_open.endswith(self.other_opening) else self.after_open
            openings.append(f"{lark.text_until(self.other_opening)} {lark.literal(rest)}")
        return f"{lark.lexeme(ANY_TEXT)} | {lark.either(openings)} {calls}"

    def _calls_rule(self, lark: Lark, constraint: CallConstraint) -> str:
        """Return the expression for all that follows the first `after_open`."""
        calls = call = lark.either(self.call_rule(lark, name, schema) for name, schema in constraint.schemas.items())
        if constraint.parallel and self.separator is not None:
            calls = f"{call} ({lark.literal(self.separator)} {call})*"
        blocks = block = f"{calls} {lark.literal(self.before_close + self.close_tag)}"
        if constraint.parallel and self.separator is None:
            blocks = f"{block} ({lark.literal(self.between_blocks + self.open_tag + self.after_open)} {block})*"
        return lark.rule(f"{blocks} {lark.optional_token(self.end_token)}")
