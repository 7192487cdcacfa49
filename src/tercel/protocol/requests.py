"""From a user's prompts to checked `Request`s."""

import uuid
from dataclasses import dataclass, replace
from typing import Any

from tercel.core.errors import RequestError
from tercel.core.info import EngineInfo
from tercel.core.request import MAX_TOP_LOGPROBS, LogprobOptions, Request
from tercel.protocol.fields import Fields, Object, matches
from tercel.protocol.sampling import SAMPLING_KEYS, read_sampling
from tercel.text.tokenizer import Tokenizer

MAX_CHOICES = 128
MAX_LABEL_LENGTH = 256
MAX_PROMPT_LOGPROBS = (
    2_000_000  # in one call to a server, alternatives included; each is about 100 bytes, in two processes
)
MAX_CHARACTERS_PER_TOKEN = 32  # lets a hopeless prompt be refused without the time and memory of tokenising it

Prompt = str | list[int]

# SGLang's fields that would change the answer if they were ignored, with the value that means "off".
UNSUPPORTED_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("input_embeds", "image_data", "video_data", "audio_data", "lora_path", "custom_logit_processor")),
    **dict.fromkeys(("session_id", "session_params", "bootstrap_host", "bootstrap_port", "bootstrap_room")),
    **dict.fromkeys(("return_hidden_states", "return_routed_experts", "return_prompt_token_ids"), False),
    **dict.fromkeys(("priority", "disagg_prefill_dp_rank"), 0),
}
# The fields of /generate that take one value, or a list of one value per prompt.
_PER_PROMPT: dict[str, Any] = {
    "sampling_params": Object,
    "return_logprob": bool,
    "logprob_start_len": int,
    "top_logprobs_num": int,
    "token_ids_logprob": list[int],
    "cache_salt": str,
    "extra_key": str,
    "speculate": bool,
    "routed_dp_rank": int,
    "prediction": str,
}
GENERATE_OPTIONS = {*_PER_PROMPT, *UNSUPPORTED_FIELDS, "rid", "stream", "return_text_in_logprobs"}


@dataclass(slots=True)
class RequestReader:
    info: EngineInfo
    tokenizer: Tokenizer
    max_sequences: int | None = None  # in one call: prompts times choices

    def encode(self, text: str, name: str = "the prompt", add_special_tokens: bool = True) -> list[int]:
        limit = self.info.context_length * MAX_CHARACTERS_PER_TOKEN
        if len(text) > limit:
            raise RequestError(
                f"{name} has {len(text)} characters; the limit is {limit}"
                f" for the context length of {self.info.context_length} tokens"
            )
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def expand(self, fields: Fields, prototypes: list[tuple[Request, int]], fallback_id: str) -> list[Request]:
        """Check each request, give it its `n` choices, and name them all after the `rid` field."""
        self.check_count(sum(choices for _, choices in prototypes))
        requests = []
        for name, (prototype, choices) in zip(_names(fields, len(prototypes), fallback_id), prototypes, strict=True):
            self.info.check(prototype)
            requests += [
                replace(prototype, rid=name if choices == 1 else f"{name}_{choice}", choice=choice)
                for choice in range(choices)
            ]
        if len({request.rid for request in requests}) < len(requests):
            raise RequestError("rid has duplicates")
        if self.max_sequences is not None and (values := sum(map(_prompt_logprobs, requests))) > MAX_PROMPT_LOGPROBS:
            raise RequestError(
                f"the prompts would have {values} logprobs; the limit for one call is {MAX_PROMPT_LOGPROBS}"
            )
        return requests

    def check_count(self, sequences: int) -> None:
        if self.max_sequences is not None and sequences > self.max_sequences:
            raise RequestError(f"prompts times n is {sequences}; the limit for one call is {self.max_sequences}")

    def read_generate(self, fields: Fields, text_field: str = "text") -> tuple[list[Request], bool]:
        """The requests of a /generate call, and whether its reply is a list."""
        fields.refuse(UNSUPPORTED_FIELDS)
        text = fields.get(text_field, str | list[str])
        ids = fields.get("input_ids", list[int] | list[list[int]])
        if (text is None) == (ids is None):
            raise RequestError(f"give exactly one of {text_field} and input_ids")
        given = ids if text is None else text
        prompts = as_batch(given)
        self.check_count(len(prompts))
        rows = zip(prompts, _split_per_prompt(fields, len(prompts)), strict=True)
        requests = self.expand(fields, [self._read_one(prompt, row) for prompt, row in rows], uuid.uuid4().hex)
        return requests, prompts is given or len(requests) > 1

    def _read_one(self, prompt: Prompt, fields: Fields) -> tuple[Request, int]:
        params = fields.child("sampling_params")
        if unknown := [key for key in params.values if key not in SAMPLING_KEYS]:
            hint = " (the seed is sampling_seed)" if unknown[0] == "seed" else ""
            raise RequestError(f"sampling_params has an unknown key {str(unknown[0])[:80]!r}{hint}")
        request = Request(
            rid="",
            sampling=read_sampling(params, {}, {}),
            logprobs=_read_logprob_options(fields),
            cache_salt=read_cache_salt(fields),
            dp_rank=fields.get("routed_dp_rank", int),
            speculate=fields.get("speculate", bool, True),
            prediction=self.encode(fields.get("prediction", str, ""), "prediction", add_special_tokens=False),
            prompt=self.encode(prompt) if isinstance(prompt, str) else list(prompt),
        )
        return request, read_choices(params)


def as_batch(given: Any) -> list[Any]:
    """One prompt or several, as text or as token ids. A batch is returned as it is."""
    return given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]


def read_choices(fields: Fields) -> int:
    return int(fields.count("n", 1, MAX_CHOICES, 1))


def read_cache_salt(fields: Fields) -> str:
    salt, key = (_label(name, fields.get(name, str, "")) for name in ("cache_salt", "extra_key"))
    # A salt alone stays as it is, because KV events carry it and routers hash with it.
    return f"\0{len(salt)}:{salt}{key}" if key or salt.startswith("\0") else salt


def _prompt_logprobs(request: Request) -> int:
    if not (options := request.logprobs) or options.prompt_start is None:
        return 0
    return (len(request.prompt) - options.prompt_start) * (1 + options.top + len(options.token_ids))


def _label(name: str, value: str) -> str:
    if len(value) > MAX_LABEL_LENGTH:
        raise RequestError(f"{name} may have at most {MAX_LABEL_LENGTH} characters")
    return value


def _names(fields: Fields, count: int, fallback: str) -> list[str]:
    rid = fields.get("rid", str | list[str]) or fallback
    if isinstance(rid, str):
        return [_label("rid", rid)] if count == 1 else [f"{_label('rid', rid)}_{index}" for index in range(count)]
    if len(rid) != count:
        raise RequestError(f"rid has {len(rid)} values for {count} prompts")
    return [_label("rid", name) for name in rid]


def _split_per_prompt(fields: Fields, count: int) -> list[Fields]:
    rows: list[Object] = [{} for _ in range(count)]
    for name, kind in _PER_PROMPT.items():
        value = fields.values.get(name)
        values = value if isinstance(value, list) and not matches(value, kind) else [value] * count
        if len(values) != count:
            raise RequestError(f"{name} must be one value, or a list of one for each of the {count} prompts")
        for row, item in zip(rows, values, strict=True):
            row[name] = item
    return [Fields(row) for row in rows]


def _read_logprob_options(fields: Fields) -> LogprobOptions | None:
    start = fields.count("logprob_start_len", -1, 2**31 - 1, -1)
    options = LogprobOptions(
        top=fields.count("top_logprobs_num", 0, MAX_TOP_LOGPROBS, 0),
        token_ids=fields.get("token_ids_logprob", list[int], []),
        prompt_start=None if start == -1 else start,
    )
    return options if fields.get("return_logprob", bool, False) else None
