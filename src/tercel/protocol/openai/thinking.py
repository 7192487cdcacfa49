"""The many ways in which a chat body asks a model to think, or not to."""

import reprlib
from typing import NamedTuple

from tercel.core.errors import RequestError
from tercel.protocol.fields import WireStruct

_THINKING_TYPES = {"enabled": True, "adaptive": True, "auto": None, "disabled": False}


class Reasoning(WireStruct):
    """The object `reasoning`, as OpenRouter and SGLang take it."""

    effort: str | None = None
    enabled: bool | None = None
    exclude: bool = False


class Thinking(NamedTuple):
    enabled: bool | None  # None leaves it to the template
    effort: str | None
    is_separate: bool  # the reasoning is parsed out of the answer's text
    is_shown: bool  # the reply includes the reasoning that was parsed out


class ThinkingFields(WireStruct):
    """The fields of a chat body that control thinking. Where two disagree, the one listed first wins."""

    thinking: object = None  # Anthropic's and DeepSeek's {"type": ...}, or a boolean
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    reasoning: object = None  # a `Reasoning`, a boolean or an effort
    separate_reasoning: bool = True
    include_reasoning: bool = True  # vLLM's
    reasoning_format: str = "auto"  # llama.cpp's and Groq's

    def resolve(self) -> Thinking:
        reasoning = self._reasoning()
        switches = (self._thinking_switch(), self.enable_thinking, reasoning.enabled)
        return Thinking(
            enabled=next((switch for switch in switches if switch is not None), None),
            effort=reasoning.effort if self.reasoning_effort is None else self.reasoning_effort,
            is_separate=self.separate_reasoning and self.reasoning_format not in ("none", "raw"),
            is_shown=self.include_reasoning and not reasoning.exclude and self.reasoning_format != "hidden",
        )

    def _thinking_switch(self) -> bool | None:
        match self.thinking:
            case None | bool():
                return self.thinking
            case {"type": str(kind)} if kind in _THINKING_TYPES:
                return _THINKING_TYPES[kind]
            case dict(given) if given.get("type") is None:
                return None
        kinds = ", ".join(_THINKING_TYPES)
        raise RequestError(
            f"thinking must be an object whose type is one of {kinds}, not {reprlib.repr(self.thinking)}"
        )

    def _reasoning(self) -> Reasoning:
        match self.reasoning:
            case None | bool():
                return Reasoning(enabled=self.reasoning)
            case str(effort):
                return Reasoning(effort=effort or None)
        return Reasoning.read(self.reasoning, "reasoning")
