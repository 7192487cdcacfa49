"""Renders a `Chat` for one model: its prompt, the grammar that its tools need, and a parser for its replies."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

from tercel.core.errors import RequestError
from tercel.core.request import SamplingParams
from tercel.protocol.chat_config import ChatConfig
from tercel.protocol.escaped_chat import escaped_chat
from tercel.protocol.request import Chat
from tercel.protocol.sampling import only_grammar
from tercel.text.chat_template import ChatTemplate
from tercel.text.escaping import MARK, OTHER_MARK, Escaper
from tercel.text.parsers import ChatFormat, ReplyParser, ToolUse
from tercel.text.parsers.tools import Tools
from tercel.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class RenderedChat:
    text: str  # with its special tokens
    sampling: SamplingParams
    new_parser: Callable[[], ReplyParser] | None  # each choice needs a parser of its own
    tools: Tools = None  # the tools that the prompt shows
    ending: str = ""  # what was appended to the template's output to make `text`


@dataclass(frozen=True)
class ChatRenderer:
    """The template is read on first use, so that a damaged one does not stop a program that sends no chats."""

    model_folder: str
    tokenizer: Tokenizer
    template_override: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    parse_special_tokens: bool = False

    @classmethod
    def from_config(cls, model_folder: str, tokenizer: Tokenizer, config: ChatConfig) -> Self:
        parsers = (config.tool_call_parser, config.reasoning_parser)
        return cls(model_folder, tokenizer, config.chat_template, *parsers, config.parse_special_tokens)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.model_folder, self.template_override)

    @cached_property
    def format(self) -> ChatFormat:
        return ChatFormat.detect(self.template.source, self.tokenizer, self.tool_call_parser, self.reasoning_parser)

    def render(self, chat: Chat, sampling: SamplingParams) -> RenderedChat:
        if chat.verbatim:
            return RenderedChat(self._prompt(chat, None), sampling, None)
        form = self.format
        use = ToolUse.read(chat.tools, chat.tool_choice, chat.parallel_tool_calls, chat.allowed_tools)
        tools = form.shown_tools(use)
        text = self._prompt(chat, tools)
        start = form.reasoning_start(text)

        tool_grammar = form.tool_grammar(use, chat.answer_schema)
        grammar = only_grammar(tool_grammar or chat.answer_schema, sampling.grammar)
        if tool_grammar and form.tool_format and form.tool_format.covers_reasoning:
            sampling = replace(sampling, grammar=grammar)
        elif grammar is not None:
            sampling = replace(sampling, grammar=form.after_reasoning(grammar, text))
            allows_any_text = tool_grammar and not (use.required or chat.answer_schema)
            if sampling.grammar is grammar and not allows_any_text:
                start = "never"  # the grammar covers the whole reply, so none of it is reasoning
        elif tools and not use.functions:
            sampling = form.without_calls(sampling)
        ending = ""
        if form.reasoning_format and sampling.grammar and sampling.grammar.reasoning_token is not None:
            ending = form.reasoning_format.before_open(text)  # the grammar needs the opening tag to come first

        if not chat.separate_reasoning:
            start = "never"
        new_parser = partial(form.parser, use, start, sampling.skip_special_tokens)
        return RenderedChat(text + ending, form.for_parsing(sampling, use, start), new_parser, tools, ending)

    def encode(self, chat: Chat, rendered: RenderedChat) -> list[int]:
        """Tokenise a rendered chat. Control tokens in the text of users, tools and documents stay text."""
        escaped = None if self.parse_special_tokens else self._escaped_prompt(chat, rendered, MARK)
        if escaped is None:
            return self.tokenizer.encode(rendered.text, add_special_tokens=False)
        text = escaped.replace(MARK, "")
        if text != rendered.text:
            # Escaping changed the template's output. That is fine if the template only searched for a control token,
            # but not if it measured or cut the marked text. A mark of another length tells the two cases apart.
            other = self._escaped_prompt(chat, rendered, OTHER_MARK) or ""
            if other.replace(OTHER_MARK, "") != text:
                raise RequestError(
                    "this chat template cuts or measures a text that has special tokens, so they cannot be kept as"
                    " text. Remove them, or start the server with --parse-special-tokens"
                )
        return self._escaper.encode(escaped)

    @cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self.tokenizer, self.template.all_sources)

    def _prompt(self, chat: Chat, tools: Tools) -> str:
        if chat.verbatim:
            return self.template.render(chat.messages, **chat.template_options)
        options = self.format.with_thinking(chat.template_options, chat.thinking, chat.reasoning_effort)
        return self.template.render(self.format.prepare_messages(chat.messages, tools), tools=tools, **options)

    def _escaped_prompt(self, chat: Chat, rendered: RenderedChat, mark: str) -> str | None:
        """Render the chat again with marks in its control tokens, or return None if there are none to mark."""
        escape = partial(self._escaper.escape, mark=mark)
        try:
            escaped = escaped_chat(chat, escape, ("", "") if chat.verbatim else self.format.result_tags)
            tools = escape(rendered.tools)
            if escaped == chat and tools == rendered.tools:
                return None
        except RecursionError:
            raise RequestError("a message, a tool or a document is nested too deeply") from None
        return self._prompt(escaped, tools) + rendered.ending
