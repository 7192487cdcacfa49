"""What a client asks for, independent of the wire format. `ServedModel.prepare` turns it into engine requests."""

from dataclasses import dataclass, field
from typing import TypeGuard

from tercel.core.hand_off import HandOff
from tercel.core.request import GrammarSpec, LogprobOptions, SamplingParams
from tercel.protocol.fields import Object

MAX_CHOICES = 128


@dataclass(slots=True)
class Chat:
    """A conversation to continue. Messages and tools have the shapes that chat templates take, which are OpenAI's."""

    messages: list[Object]
    tools: list[Object] = field(default_factory=list)
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool = True
    answer_schema: GrammarSpec | None = None  # for a reply that calls no tool
    separate_reasoning: bool = True
    template_options: Object = field(default_factory=dict)
    verbatim: bool = False  # the template gets the messages as they are, and the reply is not parsed
    thinking: bool | None = None  # None leaves it to the template; `template_options` win over this and the effort
    reasoning_effort: str | None = None  # as OpenAI names it; "none" turns thinking off
    allowed_tools: list[str] | None = None  # the names that may be called; the prompt still shows every tool


@dataclass(slots=True)
class Prompt:
    """One prompt, and how to answer it."""

    content: str | list[int] | Chat
    sampling: SamplingParams
    choices: int = 1
    logprobs: LogprobOptions | None = None
    cache_salt: str = ""
    dp_rank: int | None = None
    speculate: bool = True
    prediction: str = ""  # text that the answer probably repeats
    hand_off: HandOff | None = None  # where the prompt's KV waits, for a decode worker
    fit_to_context: bool = False  # lower `max_new_tokens` to the room that is left, instead of refusing


@dataclass(slots=True)
class GenerationRequest:
    prompts: list[Prompt]
    rid: str | list[str]  # an id for each prompt, or one id that gets the suffixes _0, _1... if there are several


def named_choice(name: str) -> Object:
    """The `tool_choice` that forces a call of one function."""
    return {"type": "function", "function": {"name": name}}


def split_prompts(given: str | list[str] | list[int] | list[list[int]]) -> tuple[list[str | list[int]], bool]:
    """The prompts in a field that takes one or several, as text or as token ids; and whether it held a batch."""
    if isinstance(given, str) or _is_token_ids(given):
        return [given], False
    return list(given), True  # type: ignore[arg-type]  # a TypeGuard rules nothing out where it is false


def _is_token_ids(given: list[str] | list[int] | list[list[int]]) -> TypeGuard[list[int]]:
    """Whether a list is one prompt's ids. Its items were checked to be of one type, so only the first is tested."""
    return not given or isinstance(given[0], int)
