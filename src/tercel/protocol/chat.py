"""Renders a `Chat` for one model: its prompt text, the grammar that its tools need, and a parser for its replies."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from tercel.core.request import SamplingParams
from tercel.protocol.request import Chat
from tercel.protocol.sampling import only_grammar
from tercel.text.chat_template import ChatTemplate
from tercel.text.parsers import ChatFormat, ReplyParser
from tercel.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class RenderedChat:
    text: str  # with its special tokens
    sampling: SamplingParams
    new_parser: Callable[[], ReplyParser] | None  # each choice needs a parser of its own


@dataclass(frozen=True)
class ChatRenderer:
    """The template is read on first use, so that a damaged one does not stop a program that sends no chats."""

    model_folder: str
    tokenizer: Tokenizer
    template_override: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.model_folder, self.template_override)

    @cached_property
    def format(self) -> ChatFormat:
        return ChatFormat.detect(self.template.source, self.tokenizer, self.tool_call_parser, self.reasoning_parser)

    def render(self, chat: Chat, sampling: SamplingParams) -> RenderedChat:
        if chat.verbatim:
            return RenderedChat(self.template.render(chat.messages, **chat.template_options), sampling, None)
        form = self.format
        offered = form.offered_tools(chat.tools, chat.tool_choice)
        messages = form.prepare_messages(chat.messages, offered)
        text = self.template.render(messages, tools=offered, **chat.template_options)

        tool_grammar = form.tool_grammar(chat.tools, chat.tool_choice, chat.parallel_tool_calls, chat.answer_schema)
        grammar = only_grammar(tool_grammar or chat.answer_schema, sampling.grammar)
        separate_reasoning = chat.separate_reasoning
        if grammar is not None:
            grammar = form.after_reasoning(grammar, text)
            if grammar.after_token is None:  # the grammar covers the whole reply, so none of it is reasoning
                separate_reasoning = False
        skip_special_tokens = sampling.skip_special_tokens and not form.needs_special_tokens
        return RenderedChat(
            text,
            replace(sampling, grammar=grammar, skip_special_tokens=skip_special_tokens),
            partial(form.parser, text, chat.tools, chat.tool_choice, chat.parallel_tool_calls, separate_reasoning),
        )
