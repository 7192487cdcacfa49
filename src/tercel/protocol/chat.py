"""Renders a `Chat` for one model: its prompt text, the grammar that its tools need, and a parser for its replies."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from tercel.core.request import SamplingParams
from tercel.protocol.request import Chat
from tercel.protocol.sampling import only_grammar
from tercel.text.chat_template import ChatTemplate
from tercel.text.parsers import ChatFormat, ReplyParser, ToolUse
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
        use = ToolUse.read(chat.tools, chat.tool_choice, chat.parallel_tool_calls, chat.allowed_tools)
        tools = form.shown_tools(use)
        options = form.with_thinking(chat.template_options, chat.thinking, chat.reasoning_effort)
        text = self.template.render(form.prepare_messages(chat.messages, tools), tools=tools, **options)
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
        if form.reasoning_format and sampling.grammar and sampling.grammar.reasoning_token is not None:
            text += form.reasoning_format.before_open(text)  # a grammar allows that tag only as the first token

        if not chat.separate_reasoning:
            start = "never"
        new_parser = partial(form.parser, use, start, sampling.skip_special_tokens)
        return RenderedChat(text, form.for_parsing(sampling, use, start), new_parser)
