"""The limits on a call's totals. Each field has a limit of its own, but prompts and choices multiply them all."""

from collections.abc import Sequence
from dataclasses import replace

from tercel.core.errors import RequestError
from tercel.core.reading import stop_if_abandoned
from tercel.core.request import LogprobOptions, Request
from tercel.protocol.request import Prompt

# Tokens and characters count once for each choice, because the engine gets a copy for each.
MAX_CALL_TOKENS = 2**22
MAX_CALL_CHARACTERS = 2**25
# Top alternatives count as logprobs. A prompt's logprobs come all at once, so they cost more memory than the output's.
MAX_PROMPT_LOGPROBS = 2_000_000
MAX_OUTPUT_LOGPROBS = 2**23


class Total:
    """A sum that refuses the call as soon as it passes its limit, so that the rest of the work is never done."""

    def __init__(self, unit: str, limit: int) -> None:
        self._unit = unit
        self._limit = limit
        self._sum = 0

    @property
    def left(self) -> int:
        return self._limit - self._sum

    def add(self, amount: int) -> None:
        stop_if_abandoned()
        self._sum += amount
        if self._sum > self._limit:
            raise RequestError(
                f"the call comes to at least {self._sum} {self._unit}; the limit for one call is {self._limit}"
            )


class CallBudget:
    """Checks one call's totals. The constructor checks what is known before tokenising, and `admit` checks the rest."""

    def __init__(self, prompts: Sequence[Prompt], room: int, max_tokens: int) -> None:
        self._room = room
        self._tokens = Total("tokens of prompts, predictions and token lists, with each choice counted", max_tokens)
        self._characters = Total(
            "characters of stop strings and grammars, with each choice counted", MAX_CALL_CHARACTERS
        )
        self._prompt_logprobs = Total("prompt logprobs, with alternatives and choices counted", MAX_PROMPT_LOGPROBS)
        output = Total("output logprobs, with alternatives and choices counted", MAX_OUTPUT_LOGPROBS)
        output.add(sum(_width(prompt) * min(prompt.sampling.required_room, room) for prompt in prompts))
        open_width = sum(_width(prompt) for prompt in prompts if prompt.sampling.max_new_tokens is None)
        # Sequences without `max_new_tokens` share what is left of the limit: each may have this many more tokens.
        self._open_share = output.left // max(open_width, 1)

    def admit(self, request: Request, choices: int) -> None:
        """Count a request. If it has logprobs and no `max_new_tokens`, cap its output at its share of the limit."""
        sampling = request.sampling
        options = request.logprobs
        lists = (request.prompt, request.prediction, sampling.logit_bias, sampling.stop_token_ids)
        self._tokens.add(choices * (sum(map(len, lists)) + (len(options.token_ids) if options else 0)))
        grammar = sampling.grammar.source if sampling.grammar else ""
        self._characters.add(choices * (len(grammar) + sum(map(len, sampling.stop))))
        if options is None:
            return
        if options.prompt_start is not None:
            positions = len(request.prompt) - options.prompt_start
            self._prompt_logprobs.add(choices * positions * logprobs_per_token(options))
        length = sampling.required_room + self._open_share
        if sampling.max_new_tokens is None and len(request.prompt) + length < self._room:
            request.sampling = replace(sampling, max_new_tokens=length)


def _width(prompt: Prompt) -> int:
    """The logprobs that one more token for each choice adds."""
    return prompt.choices * logprobs_per_token(prompt.logprobs) if prompt.logprobs else 0


def logprobs_per_token(options: LogprobOptions) -> int:
    return 1 + options.top + len(options.token_ids)
