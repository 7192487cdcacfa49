"""What one model does about tools and reasoning. Messages, tools and `tool_choice` have OpenAI's shapes."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self, TypeAlias

from tercel.core.errors import LoadError, RequestError
from tercel.core.request import GrammarSpec
from tercel.text.parsers.reply import THINK_CLOSE, THINK_OPEN, ReplyParser, Thinking
from tercel.text.parsers.tool_formats import HERMES, LLAMA3, SMOLLM2, ToolFormat
from tercel.text.parsers.tool_grammar import calls_grammar
from tercel.text.tokenizer import Tokenizer

TOOL_CALL_PARSERS = {"hermes": HERMES, "qwen": HERMES, "qwen25": HERMES, "llama3": LLAMA3, "smollm2": SMOLLM2}
REASONING_PARSERS = ("deepseek-r1", "qwen3", "qwen3-thinking")
MAX_TOOLS = 128

Tools: TypeAlias = Sequence[Mapping[str, Any]] | None
ToolChoice: TypeAlias = str | Mapping[str, Any] | None


@dataclass(frozen=True, slots=True)
class ChatFormat:
    tokenizer: Tokenizer
    tool_format: ToolFormat | None
    template_shows_tools: bool
    reasoning_parser: str | None
    expects_reasoning: bool  # the model reasons unless its prompt rules that out

    @classmethod
    def detect(
        cls,
        template_source: str | None,
        tokenizer: Tokenizer,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> Self:
        """The parser names are SGLang's. None or "auto" goes by the chat template."""
        source = template_source or ""
        tool_call_parser, reasoning_parser = named_parsers(tool_call_parser, reasoning_parser)
        return cls(
            tokenizer,
            TOOL_CALL_PARSERS[tool_call_parser] if tool_call_parser else _detect_tool_format(source),
            template_shows_tools=re.search(r"\btools\b", source) is not None,
            reasoning_parser=reasoning_parser or ("qwen3" if THINK_CLOSE in source else None),
            expects_reasoning=reasoning_parser is not None or "enable_thinking" in source,
        )

    @property
    def tool_call_parser(self) -> str | None:
        return self.tool_format.name if self.tool_format else None

    @property
    def needs_special_tokens(self) -> bool:
        """Whether replies must be decoded with `skip_special_tokens=False`, because a tag is a special token."""
        tags = [THINK_OPEN, THINK_CLOSE] if self.reasoning_parser else []
        tags += [self.tool_format.open_tag, self.tool_format.close_tag] if self.tool_format else []
        return any(self.tokenizer.token_id(tag) in self.tokenizer.special_ids for tag in tags)

    def offered_tools(self, tools: Tools, tool_choice: ToolChoice = None) -> Tools:
        """The tools that the model should see: None for "none", and just the one for a named choice."""
        tools = tools or []
        names = [_function(tool, "a tool")["name"] for tool in tools]
        if len(names) > MAX_TOOLS or len(set(names)) < len(names):
            raise RequestError(f"there may be at most {MAX_TOOLS} tools, each with its own name")
        if isinstance(tool_choice, Mapping):
            name = _function(tool_choice, "tool_choice")["name"]
            if name not in names:
                raise RequestError(f"tool_choice names {name!r}, which is not among the tools")
            tools = [tools[names.index(name)]]
        elif tool_choice not in (None, "auto", "none", "required"):
            raise RequestError(f"tool_choice must be auto, none, required or a function, not {tool_choice!r}")
        elif tool_choice == "required" and not tools:
            raise RequestError("tool_choice is required, but there are no tools")
        if not tools or tool_choice == "none":
            return None
        self._known_tool_format()
        return tools

    def prepare_messages(self, messages: Sequence[Mapping[str, Any]], tools: Tools) -> list[dict[str, Any]]:
        """The messages to give the chat template, along with the offered `tools`.

        If the template knows nothing of tools, then they, earlier calls and their results are written out as text.
        """
        chat = [_with_decoded_calls(message) for message in messages]
        uses_tools = tools or any(message.get("tool_calls") or message.get("role") == "tool" for message in chat)
        if self.template_shows_tools or not uses_tools:
            return chat
        form = self._known_tool_format()
        chat = list(_as_plain_messages(chat, form))
        if tools:
            system = [chat.pop(0).get("content")] if chat and chat[0].get("role") == "system" else []
            system.append(form.instructions.replace("TOOLS", json.dumps(tools, ensure_ascii=False)))
            chat.insert(0, {"role": "system", "content": "\n\n".join(filter(None, system))})
        return chat

    def tool_grammar(
        self, tools: Tools, tool_choice: ToolChoice = None, parallel: bool = True, answer: GrammarSpec | None = None
    ) -> GrammarSpec | None:
        """The constraint for a required or named choice, or for `strict` tools. A named choice is one call.

        `answer` is the JSON schema of a reply that calls nothing. On its own it would rule out every call.
        """
        functions = [tool["function"] for tool in self.offered_tools(tools, tool_choice) or []]
        required = tool_choice not in (None, "auto", "none")
        if not functions or not (required or answer or any(function.get("strict") for function in functions)):
            return None
        parallel = parallel and not isinstance(tool_choice, Mapping)
        schema = json.loads(answer.source) if answer else None
        source = calls_grammar(self._known_tool_format(), self.tokenizer, functions, required, parallel, schema)
        return GrammarSpec("lark", source)

    def reasoning_end_token(self, prompt_text: str) -> int | None:
        """For `GrammarSpec.after_token`: the token that will end the reasoning, if the reply starts with some."""
        thinking = self._thinking(prompt_text)
        at_turn_start = prompt_text.endswith(("\n", ">"))  # else the prompt holds the start of the answer
        if thinking == "already" or (thinking == "if tagged" and self.expects_reasoning and at_turn_start):
            return self.tokenizer.token_id(THINK_CLOSE)
        return None

    def parser(
        self,
        prompt_text: str,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
        parallel: bool = True,
        separate_reasoning: bool = True,
    ) -> ReplyParser:
        """A parser for one reply. Without `parallel`, it drops every call after the first."""
        names = {tool["function"]["name"] for tool in self.offered_tools(tools, tool_choice) or []}
        thinking = self._thinking(prompt_text) if separate_reasoning else "never"
        return ReplyParser(thinking, self.tool_format if names else None, names, parallel)

    def _thinking(self, prompt_text: str) -> Thinking:
        ending = prompt_text[-64:].rstrip()
        if self.reasoning_parser is None or ending.endswith(THINK_CLOSE):
            return "never"
        return "already" if ending.endswith(THINK_OPEN) or self.reasoning_parser != "qwen3" else "if tagged"

    def _known_tool_format(self) -> ToolFormat:
        if self.tool_format is None:
            raise RequestError("this model's format for tool calls is unknown; name it with --tool-call-parser")
        return self.tool_format


def named_parsers(tool_call_parser: str | None, reasoning_parser: str | None) -> tuple[str | None, str | None]:
    """The two flags, with None for "auto". Raises `LoadError` for a name that Tercel lacks."""
    return (
        _checked("--tool-call-parser", tool_call_parser, list(TOOL_CALL_PARSERS)),
        _checked("--reasoning-parser", reasoning_parser, REASONING_PARSERS),
    )


def _checked(flag: str, name: str | None, names: Sequence[str]) -> str | None:
    if name not in (None, "auto", *names):
        raise LoadError(f"{flag} {name} is not supported; choose from auto, {', '.join(names)}")
    return None if name == "auto" else name


def _detect_tool_format(source: str) -> ToolFormat | None:
    if "<tool_call>" in source:
        # Other families put XML, not JSON, between the same tags.
        return HERMES if re.search(r'\{\\?"name\\?":', source) else None
    if "<|start_header_id|>ipython" in source:
        return LLAMA3
    return SMOLLM2 if "named SmolLM" in source else None


def _function(entry: Any, what: str) -> Mapping[str, Any]:
    match entry:
        case {"function": dict({"name": str(name)}) as function} if (
            name and entry.get("type", "function") == "function"
        ):
            return function
    raise RequestError(f'{what} must look like {{"type": "function", "function": {{"name": ...}}}}')


def _with_decoded_calls(message: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI's arguments are JSON text, but templates expect the value, and some text in `content`."""
    if not message.get("tool_calls"):
        return {key: value for key, value in message.items() if key != "tool_calls"}
    calls = []
    for call in message["tool_calls"]:
        function = _function(call, "an earlier tool call")
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            raise RequestError(f"the arguments of an earlier call of {function['name']!r} are not JSON") from None
        calls.append({**call, "function": {**function, "arguments": arguments}})
    return {**message, "content": message.get("content") or "", "tool_calls": calls}


def _as_plain_messages(chat: Sequence[dict[str, Any]], form: ToolFormat) -> Iterator[dict[str, Any]]:
    for are_results, messages in groupby(chat, lambda message: message.get("role") == "tool"):
        if are_results:
            # SmolLM2 never learned a form for results. Given tags or a `tool` role, it echoes them.
            results = "".join(f"The function returned: {message.get('content') or ''}\n" for message in messages)
            yield {"role": "user", "content": results + "Now answer in plain words."}
        else:
            yield from (_with_written_calls(message, form) for message in messages)


def _with_written_calls(message: dict[str, Any], form: ToolFormat) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    return {"role": "assistant", "content": f"{message['content']}\n{form.write(calls)}".lstrip()}
