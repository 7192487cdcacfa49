"""The base class of the ways in which models set their reasoning apart."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Literal

from tercel.core.request import GrammarSpec, ReasoningMarks
from tercel.text.parsers.reply import ReplyBuilder
from tercel.text.parsers.scanner import Reading, Scanner
from tercel.text.tokenizer import Tokenizer

# Whether a reply starts with reasoning. "if tagged": only if the model writes the opening tag. "already": yes, whether
# or not it writes that tag.
ReasoningStart = Literal["never", "if tagged", "already"]

_PROMPT_TAIL = 64  # characters: enough for a tag and the whitespace after it


class ReasoningFormat:
    """Reasoning that starts a reply, between two tags. A format of another shape overrides the methods."""

    name: str  # for --reasoning-parser, as in SGLang
    open_tag: str
    label = ""  # follows the opening tag, and is no part of the reasoning
    close_tag: str  # a grammar waits for this token
    open_tag_is_optional = False
    efforts: ClassVar[Mapping[str, str]] = {}  # the model's nearest word for each effort that it does not know

    @property
    def tags(self) -> tuple[str, ...]:
        """The markers that `read` must see, even if they are special tokens."""
        return (self.open_tag, self.close_tag)

    def matches(self, template: str) -> bool:
        """Tell whether a chat template with this source asks for this format."""
        return False

    def is_on_by_default(self, template: str) -> bool:
        """Tell whether a model with this chat template reasons whenever its prompt allows that."""
        return False

    def start(self, prompt: str) -> ReasoningStart:
        """Tell how the reply to this prompt starts. A template may open the reasoning, or close it to turn it off."""
        ending = prompt[-_PROMPT_TAIL:].rstrip()
        if ending.endswith(self.close_tag):
            return "never"
        is_open = ending.endswith(self.open_tag + self.label)
        return "already" if self.open_tag_is_optional or is_open else "if tagged"

    def before_open(self, prompt: str) -> str:
        """Return the whitespace that the model would write between this prompt and its opening tag."""
        return ""

    def marks(self, start: ReasoningStart) -> ReasoningMarks:
        """Tell the engine where the answer starts."""
        return ReasoningMarks([self.close_tag], opening=self.open_tag if start == "if tagged" else "")

    def earlier_answer(self, content: str) -> str:
        """Return the content of an earlier reply, which may be unparsed, as the chat template can take it."""
        return content

    def after_reasoning(self, tokenizer: Tokenizer, grammar: GrammarSpec, start: ReasoningStart) -> GrammarSpec:
        """Make a grammar apply to the answer only. A model that must open its reasoning itself may also skip it."""
        end_token = tokenizer.token_id(self.close_tag)
        if end_token is None:  # the tag is not one token, so a grammar cannot wait for it
            return grammar
        reasoning_token = tokenizer.token_id(self.open_tag) if start == "if tagged" else None
        return replace(grammar, after_token=end_token, reasoning_token=reasoning_token)

    def read(self, scanner: Scanner, reply: ReplyBuilder, start: ReasoningStart, call_tag: str) -> Reading[None]:
        """Read the reasoning, if there is any, and leave the scanner at the start of the answer.

        Models sometimes go from reasoning to a call without the closing tag. So the text from `call_tag` on is held
        back. It is the answer if the model ends its reply without the closing tag, and otherwise it is reasoning.
        """
        space = yield from scanner.space()
        tagged = yield from scanner.accept(self.open_tag)
        if not tagged and start == "if tagged":
            scanner.unread(space)
            return
        yield from scanner.accept(self.label)
        yield from scanner.space()
        space_before = yield from scanner.text_before([self.close_tag, call_tag], reply.add_reasoning)
        if space_before is not None and not (yield from scanner.accept(self.close_tag)):
            waiting = [space_before]
            if (yield from scanner.text_until(self.close_tag, waiting.append)) is None and not scanner.cut_off:
                scanner.unread("".join(waiting))
            else:
                reply.add_reasoning("".join(waiting))
        yield from scanner.space()
