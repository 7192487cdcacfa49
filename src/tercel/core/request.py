"""What goes into the engine. These are plain dataclasses, so that they cross the process boundary as they are."""

import math
import struct
from dataclasses import dataclass, field
from typing import Literal

from tercel.core.errors import RequestError
from tercel.core.hand_off import HandOff

MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 1024  # in `stop_token_ids`, `logit_bias` and `token_ids_logprob`
MAX_TOP_LOGPROBS = 128
GREEDY_BELOW = 1e-6
# A regex may take quadratic time to compile, and GBNF is converted in Python, under the GIL.
MAX_GRAMMAR_CHARACTERS = {"json_schema": 128 << 10, "lark": 1 << 20, "ebnf": 32 << 10, "regex": 16 << 10}

_RANGES = {
    "temperature": (0.0, 1e6),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "frequency_penalty": (-2.0, 2.0),
    "presence_penalty": (-2.0, 2.0),
    "repetition_penalty": (0.0, 2.0),
}


@dataclass(slots=True)
class GrammarSpec:
    """A constraint on the output. A JSON schema is given as JSON text, and Lark is what tools compile to."""

    kind: Literal["json_schema", "regex", "ebnf", "lark"]
    source: str
    after_token: int | None = None  # the constraint starts after this token, which ends a model's reasoning
    reasoning_token: int | None = None  # if set, only a reply that starts with this token waits for `after_token`

    def __post_init__(self) -> None:
        if len(self.source) > (limit := MAX_GRAMMAR_CHARACTERS[self.kind]):
            name = "grammar of the tools" if self.kind == "lark" else self.kind
            raise RequestError(f"the {name} has {len(self.source)} characters; the limit is {limit}")


@dataclass(slots=True)
class ReasoningMarks:
    """Where a reply's reasoning ends."""

    ends: list[str]  # the answer starts after all of these have come, in this order
    opening: str = ""  # if set, a reply that does not start with this has no reasoning


@dataclass(slots=True)
class SamplingParams:
    """How to pick tokens and when to stop, under SGLang's names. Building one checks it."""

    max_new_tokens: int | None = 128  # None: up to the end of the context
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    sampling_seed: int | None = None
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    grammar: GrammarSpec | None = None
    stop_after: ReasoningMarks | None = None  # `stop` applies only to the answer

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if not low <= value <= high:
                raise RequestError(f"{name} must be between {low:g} and {high:g}, not {value}")
            setattr(self, name, _as_float32(value))
        for name in ("top_p", "repetition_penalty"):
            if getattr(self, name) < 1e-30:
                raise RequestError(f"{name} must be above 0")
        if self.temperature < GREEDY_BELOW:
            self.temperature = 0.0
        if self.top_k != -1 and not 1 <= self.top_k < 2**31:
            raise RequestError(f"top_k must be -1 (no limit) or from 1 to 2^31 - 1, not {self.top_k}")
        if self.sampling_seed is not None and not -(2**63) <= self.sampling_seed < 2**64:
            raise RequestError("the seed must fit in 64 bits")
        self._check_lengths()
        self._check_lists()

    @property
    def required_room(self) -> int:
        """The output tokens for which a request must have room after its prompt."""
        return max(self.min_new_tokens, 1) if self.max_new_tokens is None else self.max_new_tokens

    def _check_lengths(self) -> None:
        for name in ("max_new_tokens", "min_new_tokens"):
            if not 0 <= (getattr(self, name) or 0) < 2**31:
                raise RequestError(f"{name} must be from 0 to 2^31 - 1, not {getattr(self, name)}")
        if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
            raise RequestError(f"min_new_tokens ({self.min_new_tokens}) exceeds max_new_tokens ({self.max_new_tokens})")

    def _check_lists(self) -> None:
        if self.stop_after and not all(0 < len(end) <= MAX_STOP_LENGTH for end in self.stop_after.ends):
            raise RequestError(f"a mark of reasoning must have from 1 to {MAX_STOP_LENGTH} characters")
        if len(self.stop) > MAX_STOP_STRINGS:
            raise RequestError(f"at most {MAX_STOP_STRINGS} stop strings are allowed, not {len(self.stop)}")
        if not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stop):
            raise RequestError(f"a stop string must have from 1 to {MAX_STOP_LENGTH} characters")
        for name in ("stop_token_ids", "logit_bias"):
            if len(getattr(self, name)) > MAX_LISTED_TOKENS:
                raise RequestError(f"{name} may list at most {MAX_LISTED_TOKENS} tokens")
        if not all(math.isfinite(bias) and abs(bias) <= 1e6 for bias in self.logit_bias.values()):
            raise RequestError("logit_bias values must be between -1e6 and 1e6")


@dataclass(slots=True)
class LogprobOptions:
    top: int = 0  # alternatives per position
    token_ids: list[int] = field(default_factory=list)  # also report these at every position
    prompt_start: int | None = None  # report prompt tokens from this index on; the first of them has no value

    def __post_init__(self) -> None:
        if not 0 <= self.top <= MAX_TOP_LOGPROBS:
            raise RequestError(f"the number of top logprobs must be from 0 to {MAX_TOP_LOGPROBS}, not {self.top}")
        if len(self.token_ids) > MAX_LISTED_TOKENS:
            raise RequestError(f"token_ids_logprob may list at most {MAX_LISTED_TOKENS} tokens")


@dataclass(slots=True)
class Request:
    """One sequence to generate. `n` choices are `n` requests that differ in `rid` and `choice`."""

    rid: str
    prompt: list[int]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    choice: int = 0  # is hashed into the sampling noise, so that choices under one seed differ
    logprobs: LogprobOptions | None = None
    cache_salt: str = ""  # only requests with equal salts share cached pages and drafts
    speculate: bool = True
    dp_rank: int | None = None  # pins the request to one data-parallel rank
    prediction: list[int] = field(default_factory=list)  # text that the answer probably repeats
    prefill_only: bool = False  # for a prefill worker: generate nothing, and answer with a hand-off
    hand_off: HandOff | None = None  # for a decode worker: where the prompt's KV waits
    call: str = ""  # equal for the prompts and choices of one call, which get one share of the engine between them

    def for_prefill(self) -> "Request":
        """The request to send to a prefill worker. Rows that give prompt logprobs are left to the decode worker."""
        start = self.logprobs.prompt_start if self.logprobs else None
        prompt = self.prompt if start is None else self.prompt[: start + 1]
        sampling = SamplingParams(max_new_tokens=0)
        return Request(self.rid, prompt, sampling, cache_salt=self.cache_salt, prefill_only=True, call=self.call)


def _as_float32(value: float) -> float:
    """Round to float32. Some front ends deliver that, and the answer must not depend on the front end."""
    return float(struct.unpack("f", struct.pack("f", value))[0])
