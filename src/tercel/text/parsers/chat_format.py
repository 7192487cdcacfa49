"""One model's tool-call and reasoning formats, applied to a request's prompt, grammar and reply."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from tercel.core.errors import RequestError
from tercel.core.request import GrammarSpec
from tercel.text.parsers.reasoning_format import ReasoningFormat, ReasoningStart
from tercel.text.parsers.registry import find_reasoning_format, find_tool_format, named_parsers
from tercel.text.parsers.reply_parser import ReplyParser
from tercel.text.parsers.tool_format import CallConstraint, ToolFormat
from tercel.text.parsers.tool_messages import (
    Message,
    find_omissions,
    with_decoded_calls,
    with_written_calls,
    with_written_results,
    with_written_tools,
)
from tercel.text.parsers.tools import Functions, JsonObject, ToolChoice, Tools, arguments_schema, chosen_tools
from tercel.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class ChatFormat:
    """What one model does about tools and reasoning. Messages, tools and `tool_choice` have OpenAI's shapes."""

    tokenizer: Tokenizer
    template_source: str
    tool_format: ToolFormat | None
    reasoning_format: ReasoningFormat | None
    expects_reasoning: bool  # the model reasons unless its prompt rules that out

    @classmethod
    def detect(
        cls,
        template_source: str | None,
        tokenizer: Tokenizer,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> Self:
        """Find the formats by their names, which are SGLang's. For None or "auto", go by the chat template."""
        source = template_source or ""
        tool_call_parser, reasoning_parser = named_parsers(tool_call_parser, reasoning_parser)
        reasoning_format = find_reasoning_format(reasoning_parser, source)
        on_by_default = reasoning_format is not None and reasoning_format.is_on_by_default(source)
        return cls(
            tokenizer,
            source,
            find_tool_format(tool_call_parser, source),
            reasoning_format,
            expects_reasoning=on_by_default or reasoning_parser is not None,
        )

    @property
    def tool_call_parser(self) -> str | None:
        return self.tool_format.name if self.tool_format else None

    @property
    def reasoning_parser(self) -> str | None:
        return self.reasoning_format.name if self.reasoning_format else None

    @property
    def needs_special_tokens(self) -> bool:
        """Whether replies must be decoded with `skip_special_tokens=False`, because a tag is a special token."""
        tags = [tag for form in (self.reasoning_format, self.tool_format) if form for tag in form.tags]
        return any(self.tokenizer.token_id(tag) in self.tokenizer.special_ids for tag in tags)

    def offered_tools(self, tools: Tools, tool_choice: ToolChoice = None) -> Tools:
        """Return the tools that the model should see: None for "none", and just the one for a named choice."""
        offered = chosen_tools(tools, tool_choice)
        if offered:
            self._require_tool_format()
        return offered

    def prepare_messages(self, messages: Sequence[JsonObject], tools: Tools) -> list[Message]:
        """Return the messages to give the chat template, along with the offered `tools`.

        What the template would leave out is written into the messages: the tools, earlier calls, or their results.
        """
        chat = [with_decoded_calls(message) for message in messages]
        has_history = any("tool_calls" in message or message.get("role") == "tool" for message in chat)
        if not tools and not has_history:
            return chat
        if not re.search(r"\btools\b", self.template_source):
            tool_format = self._require_tool_format()
            chat = list(with_written_results(chat))
            chat = [with_written_calls(message, tool_format, keep_other_keys=False) for message in chat]
            return with_written_tools(chat, tools, tool_format) if tools else chat
        omitted = find_omissions(self.template_source)
        if omitted.calls:
            chat = [with_written_calls(message, self.tool_format, keep_other_keys=True) for message in chat]
        return list(with_written_results(chat)) if omitted.results else chat

    def tool_grammar(
        self, tools: Tools, tool_choice: ToolChoice = None, parallel: bool = True, answer: GrammarSpec | None = None
    ) -> GrammarSpec | None:
        """Return the constraint for a required or named choice, or for `strict` tools. A named choice is one call.

        `answer` is the JSON schema of a reply without calls. On its own, that schema would rule out every call.
        Unless a call is required, only `strict` tools are held to their parameters.
        """
        functions = self._offered_functions(tools, tool_choice)
        required = tool_choice not in (None, "auto", "none")
        enforced = {name for name, function in functions.items() if required or function.get("strict")}
        if not functions or not (enforced or answer):
            return None
        constraint = CallConstraint(
            schemas={
                name: arguments_schema(function) if name in enforced else {"type": "object"}
                for name, function in functions.items()
            },
            required=required,
            parallel=parallel and not isinstance(tool_choice, Mapping),
            answer_schema=json.loads(answer.source) if answer else None,
        )
        return GrammarSpec("lark", self._require_tool_format().grammar(self.tokenizer, constraint))

    def after_reasoning(self, grammar: GrammarSpec, prompt_text: str) -> GrammarSpec:
        """Make a grammar leave room for reasoning, if the reply to this prompt may start with some."""
        if self.reasoning_format is None:
            return grammar
        start = self.reasoning_format.start(prompt_text)
        at_turn_start = prompt_text.endswith(("\n", ">"))  # otherwise the prompt holds the start of the answer
        if start == "already" or (start == "if tagged" and self.expects_reasoning and at_turn_start):
            return self.reasoning_format.after_reasoning(self.tokenizer, grammar, start)
        return grammar

    def parser(
        self,
        prompt_text: str,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
        parallel: bool = True,
        separate_reasoning: bool = True,
    ) -> ReplyParser:
        """Make the parser of one reply. Without `parallel`, the parser drops every call after the first."""
        functions = self._offered_functions(tools, tool_choice)
        start: ReasoningStart = "never"
        if self.reasoning_format and separate_reasoning:
            start = self.reasoning_format.start(prompt_text)
        return ReplyParser(self.reasoning_format, start, self.tool_format if functions else None, functions, parallel)

    def _offered_functions(self, tools: Tools, tool_choice: ToolChoice) -> Functions:
        return {tool["function"]["name"]: tool["function"] for tool in self.offered_tools(tools, tool_choice) or []}

    def _require_tool_format(self) -> ToolFormat:
        if self.tool_format is None:
            raise RequestError("this model's format for tool calls is unknown; name it with --tool-call-parser")
        return self.tool_format
