"""The base class of the ways in which models write tool calls."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from tercel.sampling.grammar import prepare_schema
from tercel.text.parsers.reply import ReplyBuilder
from tercel.text.parsers.scanner import Reading, Scanner
from tercel.text.parsers.tools import Schemas
from tercel.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class CallConstraint:
    """What a grammar lets a reply be."""

    schemas: Schemas
    required: bool  # the reply must call a function
    parallel: bool  # the reply may have several calls
    answer_schema: object = None  # of a reply without calls; None allows any text


class ToolFormat(ABC):
    """Writes, parses and enforces one spelling of tool calls.

    `read` and `grammar` handle the text around the calls, which start at `open_tag`. A format whose calls start in
    another way overrides those two methods.
    """

    name: str  # for --tool-call-parser, as in SGLang
    aliases: tuple[str, ...] = ()
    open_tag = ""
    close_tag = ""
    instructions: str  # the system prompt, for a template that ignores tools; TOOLS stands for their JSON

    @property
    def tags(self) -> tuple[str, ...]:
        """The markers that a vocabulary may hold as added tokens, special or not."""
        return (self.open_tag, self.close_tag)

    @abstractmethod
    def matches(self, template: str) -> bool:
        """Tell whether a chat template with this source asks for this format."""

    @abstractmethod
    def write(self, calls: Sequence[tuple[str, object]]) -> str:
        """Spell calls, each a name and its arguments, as the model would."""

    @abstractmethod
    def read_calls(self, scanner: Scanner, reply: ReplyBuilder, opening: str) -> Reading[None]:
        """Read the calls after an opening tag. If there are none, `opening` and what was read are content."""

    @abstractmethod
    def call_rules(self, tokenizer: Tokenizer, schemas: Schemas, parallel: bool) -> list[str]:
        """Return the Lark rules that define `calls`: all that follows the first opening tag."""

    def read(self, scanner: Scanner, reply: ReplyBuilder) -> Reading[None]:
        """Read the answer, which follows any reasoning, to its end."""
        while True:
            space = yield from scanner.text_until(self.open_tag, reply.add_content)
            if space is None:
                return
            yield from self.read_calls(scanner, reply, space + self.open_tag)

    def grammar(self, tokenizer: Tokenizer, constraint: CallConstraint) -> str:
        """Return the Lark grammar of a whole answer."""
        opening = self.literal(tokenizer, self.open_tag)
        if constraint.required:
            start = [f"start: {opening} calls"]
        elif constraint.answer_schema is not None:
            start = [f"start: {opening} calls | answer", f"answer: %json {prepare_schema(constraint.answer_schema)}"]
        else:
            start = self.text_or_calls_rules(tokenizer)
        return "\n".join(start + self.call_rules(tokenizer, constraint.schemas, constraint.parallel))

    def text_or_calls_rules(self, tokenizer: Tokenizer) -> list[str]:
        """Return the Lark rules that define `start` as any text, which calls may follow."""
        opening = self.literal(tokenizer, self.open_tag)
        if tokenizer.token_id(self.open_tag) is None:  # then TEXT would swallow the tag, unless the match is lazy
            return ["start: TEXT | opened calls", f"opened[lazy]: TEXT {opening}", "TEXT: /(?s:.*)/"]
        return [f"start: TEXT ({opening} calls)?", "TEXT: /(?s:.*)/"]

    def literal(self, tokenizer: Tokenizer, text: str) -> str:
        """Spell fixed text in Lark. llguidance matches an added token by its id alone, never by its text."""
        token = tokenizer.token_id(text) if text in self.tags else None
        return json.dumps(text, ensure_ascii=False) if token is None else f"<[{token}]>"
