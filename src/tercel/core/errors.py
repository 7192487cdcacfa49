"""Errors whose message is meant for the user, without a traceback."""

import re
from typing import Self

_CONTEXT_WORDINGS = (
    r"\((?P<prompt>\d+) tokens\) is longer than the model's context length \((?P<limit>\d+)",
    r"\((?P<prompt>\d+) tokens\) exceeds the maximum allowed length \((?P<limit>\d+)",
    r"length of (?P<limit>\d+) tokens.*: (?P<prompt>\d+) tokens from the input messages and (?P<output>\d+)",
)


class TercelError(Exception):
    """The base of every error that Tercel raises on purpose."""


class LoadError(TercelError):
    """The engine cannot start with these flags, files or this much memory."""


class RequestError(TercelError, ValueError):
    """One request is invalid. It harms no other."""


class ContextLengthExceeded(RequestError):
    """The prompt, or the prompt and its output, can never fit. Agents shorten their history when they see this.

    Agents recognise it by its code or by its message, which is worded as SGLang's. `note` is appended to the message.
    """

    code = "context_length_exceeded"

    def __init__(self, prompt_tokens: int, limit: int, output_tokens: int = 0, note: str = "") -> None:
        super().__init__(prompt_tokens, limit, output_tokens, note)
        self.prompt_tokens = prompt_tokens  # an estimate, if the prompt was too long to tokenise
        self.limit = limit  # of prompt and output together
        self.output_tokens = output_tokens
        self.note = note

    @classmethod
    def from_message(cls, message: str) -> Self | None:
        """The error that a worker's message describes, if it is of this kind. The worker may be SGLang or Tercel."""
        for wording in _CONTEXT_WORDINGS:
            if found := re.search(wording, message):
                return cls(int(found["prompt"]), int(found["limit"]), int(found.groupdict().get("output", 0)))
        return None

    def __str__(self) -> str:
        if self.prompt_tokens >= self.limit:
            words = (
                f"The input ({self.prompt_tokens} tokens) is longer than the model's context length"
                f" ({self.limit} tokens)."
            )
        else:
            words = (
                f"Requested token count exceeds the model's maximum context length of {self.limit} tokens."
                f" You requested a total of {self.prompt_tokens + self.output_tokens} tokens: {self.prompt_tokens}"
                f" tokens from the input messages and {self.output_tokens} tokens for the completion."
            )
        return f"{words} {self.note}".rstrip()


class RankLost(TercelError):
    """Another rank died or hung. The group cannot go on."""


class InvariantError(TercelError):
    """A size or ownership rule was about to be broken. Always a bug in Tercel."""
