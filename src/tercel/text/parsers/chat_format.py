"""One model's tool-call and reasoning formats, applied to a request's prompt, sampling and reply."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from tercel.core.errors import RequestError
from tercel.core.request import GrammarSpec, SamplingParams
from tercel.text.messages import Message
from tercel.text.parsers.history import fit_history
from tercel.text.parsers.reasoning_format import ReasoningFormat, ReasoningStart
from tercel.text.parsers.registry import find_reasoning_format, find_tool_format, named_parsers
from tercel.text.parsers.reply_parser import ReplyParser
from tercel.text.parsers.template_probes import find_limits
from tercel.text.parsers.tool_format import CallConstraint, ToolFormat
from tercel.text.parsers.tools import JsonObject, Tools, ToolUse, arguments_schema
from tercel.text.schemas import enforceable
from tercel.text.tokenizer import Tokenizer

logger = logging.getLogger("tercel")

_BANNED = -1e6  # as a logit bias
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # a template reads one or the other


@dataclass(frozen=True)
class ChatFormat:
    """One model's formats for tool calls and reasoning. Messages and tools have OpenAI's shapes."""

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
    def result_tags(self) -> tuple[str, str]:
        """The tags that Tercel puts around a tool's result. They are empty if the template marks results itself."""
        if self.tool_format is None or not find_limits(self.template_source).unmarked_results:
            return "", ""
        before, after = self.tool_format.result_tags
        return before.strip(), after.strip()

    def shown_tools(self, use: ToolUse) -> Tools:
        """Return the tools for the prompt, or None.

        Tools that may not be called are shown too, so that a change of `tool_choice` still hits the prefix cache. The
        exception is a request that allows no call, to a model whose calls cannot be banned.
        """
        if not use.tools or not (use.functions or self._can_ban_calls):
            return None
        return list(map(self._require_tool_format().shown_tool, use.tools))

    def prepare_messages(self, messages: Sequence[JsonObject], tools: Tools) -> list[Message]:
        """Return the messages to give the chat template, along with the shown `tools`."""
        if self.reasoning_format is not None:
            messages = [self._with_plain_answer(self.reasoning_format, message) for message in messages]
        return fit_history(messages, tools, find_limits(self.template_source), self.tool_format)

    def with_thinking(self, options: JsonObject, thinking: bool | None, effort: str | None) -> dict[str, Any]:
        """Add the request's thinking switch and effort to the template's options. Options that are already set win.

        If `thinking` is None, the effort "none" turns thinking off, and any other effort turns it on.
        """
        if thinking is None and effort is not None:
            thinking = effort != "none"
        efforts = self.reasoning_format.efforts if self.reasoning_format else {}
        if thinking is False and effort is None:
            effort = efforts.get("none")
        added: dict[str, Any] = {} if effort is None else {"reasoning_effort": efforts.get(effort, effort)}
        if thinking is not None and options.keys().isdisjoint(_THINKING_SWITCHES):
            added |= dict.fromkeys(_THINKING_SWITCHES, thinking)
        return {**added, **options}

    def tool_grammar(self, use: ToolUse, answer: GrammarSpec | None = None) -> GrammarSpec | None:
        """Return the constraint for a required call, for `strict` tools, or for a subset of the tools.

        `answer` is the JSON schema of a reply without calls. On its own, that schema would rule out every call.
        Unless a call is required, only `strict` tools are held to their parameters.
        """
        enforced = use.enforced
        if not use.functions or not (enforced or answer or use.is_narrowed):
            return None
        tool_format = self._require_tool_format()
        schemas = {
            name: _enforced_schema(tool_format, function) if name in enforced else {"type": "object"}
            for name, function in use.functions.items()
        }
        constraint = CallConstraint(schemas, use.required, use.parallel, json.loads(answer.source) if answer else None)
        try:
            return GrammarSpec("lark", tool_format.grammar(self.tokenizer, constraint))
        except RecursionError:
            raise RequestError("a tool's parameters have too long a chain of references") from None

    def without_calls(self, sampling: SamplingParams) -> SamplingParams:
        """Keep a model that sees tools from calling one."""
        tool_format = self._require_tool_format()
        if (token := tool_format.opening_token(self.tokenizer)) is not None:
            return replace(sampling, logit_bias=sampling.logit_bias | {token: _BANNED})
        no_calls = CallConstraint({}, required=False, parallel=False)
        return replace(sampling, grammar=GrammarSpec("lark", tool_format.grammar(self.tokenizer, no_calls)))

    def reasoning_start(self, prompt_text: str) -> ReasoningStart:
        return self.reasoning_format.start(prompt_text) if self.reasoning_format else "never"

    def after_reasoning(self, grammar: GrammarSpec, prompt_text: str) -> GrammarSpec:
        """Make a grammar leave room for reasoning, if the reply to this prompt may start with some."""
        if self.reasoning_format is None:
            return grammar
        start = self.reasoning_format.start(prompt_text)
        at_turn_start = prompt_text.endswith(("\n", ">", "]"))  # otherwise the prompt holds the start of the answer
        if start == "already" or (start == "if tagged" and self.expects_reasoning and at_turn_start):
            return self.reasoning_format.after_reasoning(self.tokenizer, grammar, start)
        return grammar

    def for_parsing(self, sampling: SamplingParams, use: ToolUse, start: ReasoningStart) -> SamplingParams:
        """Adjust the sampling parameters so that the reply can be parsed.

        The engine then keeps the tags that are special tokens, stops at the token that ends a call, and ignores stop
        strings in reasoning.
        """
        changes: dict[str, Any] = {}
        if self._special_tags(use):
            changes["skip_special_tokens"] = False
        end_token = self.tokenizer.token_id(self.tool_format.end_token) if self.tool_format else None
        if end_token is not None and (sampling.grammar or not sampling.ignore_eos):
            changes["stop_token_ids"] = [*sampling.stop_token_ids, end_token]
        if self.reasoning_format and start != "never" and sampling.stop:
            changes["stop_after"] = self.reasoning_format.marks(start)
        return replace(sampling, **changes)

    def parser(self, use: ToolUse, start: ReasoningStart, skip_special_tokens: bool = True) -> ReplyParser:
        """Make the parser of one reply."""
        tags = self._special_tags(use)
        skipped = self._special_tokens - tags if tags and skip_special_tokens else frozenset()
        tool_format = self.tool_format if use.functions else None
        return ReplyParser(
            self.reasoning_format, start, tool_format, use.functions, use.parallel, skipped, use.enforced
        )

    @property
    def _can_ban_calls(self) -> bool:
        """Whether calls can be banned without harm to answers, because no answer starts as a call does.

        If a call starts with ordinary text, banning its first character spoils answers in HTML or JSON, and banning a
        longer prefix only makes the model misspell the call.
        """
        form = self.tool_format
        return form is not None and (form.covers_reasoning or form.opening_token(self.tokenizer) is not None)

    @cached_property
    def _special_tokens(self) -> frozenset[str]:
        return frozenset(map(self.tokenizer.token_text, self.tokenizer.special_ids))

    def _special_tags(self, use: ToolUse) -> frozenset[str]:
        """The special tokens that the parser must see."""
        forms = (self.reasoning_format, self.tool_format if use.functions else None)
        return self._special_tokens.intersection(tag for form in forms if form for tag in form.tags)

    @staticmethod
    def _with_plain_answer(reasoning_format: ReasoningFormat, message: JsonObject) -> JsonObject:
        match message:
            case {"role": "assistant", "content": str(content)}:
                return {**message, "content": reasoning_format.earlier_answer(content)}
        return message

    def _require_tool_format(self) -> ToolFormat:
        if self.tool_format is not None:
            return self.tool_format
        if find_limits(self.template_source).omits_tools:
            raise RequestError(
                "this model's chat template has no place for tools. Start the server with --tool-call-parser hermes,"
                " and Tercel describes them in the system message"
            )
        raise RequestError(
            "this model's chat template shows no format for tool calls that Tercel knows."
            " If the model writes one of those, name it with --tool-call-parser"
        )


def _enforced_schema(tool_format: ToolFormat, function: JsonObject) -> JsonObject:
    """Return the schema to which a call of this function is held. What cannot be enforced is an error with `strict`."""
    name = f"the tool {function['name']!r}"
    strict = bool(function.get("strict"))
    schema = enforceable(arguments_schema(function), strict, name)
    if keywords := ", ".join(tool_format.unenforced(schema)):
        if strict:
            raise RequestError(
                f"{name} has {keywords} at its top level, which {tool_format.name} calls cannot be held to"
            )
        logger.warning("A tool without strict was relaxed. These are not enforced at its top level: %s", keywords)
    return schema
