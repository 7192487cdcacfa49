"""What a started engine says about itself."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tercel.core.config import EngineConfig
from tercel.core.errors import ContextLengthExceeded, RequestError
from tercel.core.hand_off import TRANSFER_VERSION, Pairing, pairing_conflict
from tercel.core.request import Request


@dataclass(slots=True)
class EngineInfo:
    config: EngineConfig  # with every automatic value resolved
    model_folder: str  # holds the tokenizer and the chat template
    architecture: str
    model_type: str
    vocab_size: int
    eos_token_ids: list[int]
    sampling_defaults: dict[str, float]  # from generation_config.json, under the names of `SamplingParams`
    context_length: int
    max_total_tokens: int
    instruction_set: str
    numerics_fingerprint: str  # engines with equal fingerprints give the same bits
    key_lookahead: int = 0  # of the cache's key scheme: 1 for bigram keys
    kv_events: dict[str, Any] | None = None  # where the KV events are published, in the form of /server_info
    draft_fingerprint: str = "none"  # of the draft model; worked out only where KV leaves the process
    suppressed_tokens: list[int] = field(default_factory=list)  # never sampled, by generation_config.json
    weight_format: str = ""  # of the target's matrices, in words, such as "bf16" or "Q4_K + Q6_K"
    drafter_reason: str | None = None  # which drafter Tercel chose and why, if no flag chose it
    drafter_advice: str | None = None  # how to get a better drafter

    @property
    def pairing(self) -> Pairing:
        """What another engine must have in common with this one to use its KV pages."""
        return {
            "numerics_fingerprint": self.numerics_fingerprint,
            "page_size": str(self.config.page_size),
            "key_scheme": "bigram" if self.key_lookahead else "unigram",
            "draft": self.draft_fingerprint,
            "transfer_version": str(TRANSFER_VERSION),
        }

    @property
    def room(self) -> int:
        """The most tokens that one request may have, prompt and output together."""
        return min(self.context_length, self.max_total_tokens)

    def check(self, request: Request) -> None:
        """Raise `RequestError` if this engine can never serve the request."""
        length = len(request.prompt)
        sampling = request.sampling
        if length == 0:
            raise RequestError("the prompt is empty")
        output = sampling.required_room
        if length + output > self.room:
            note = "" if self.room == self.context_length else "The KV pool (--max-total-tokens) sets this limit."
            raise ContextLengthExceeded(length, self.room, output, note)
        if len(request.prediction) > self.context_length:
            raise RequestError(f"the prediction exceeds the context length of {self.context_length} tokens")
        if not 0 <= (request.dp_rank or 0) < self.config.attn_dp_size:
            raise RequestError(f"routed_dp_rank must be from 0 to {self.config.attn_dp_size - 1}")
        self._check_role(request)
        self._check_ids("the prompt", request.prompt)
        self._check_ids("the prediction", request.prediction)
        self._check_ids("stop_token_ids", sampling.stop_token_ids)
        self._check_ids("logit_bias", sampling.logit_bias)
        if request.logprobs is not None:
            self._check_ids("token_ids_logprob", request.logprobs.token_ids)
            if not 0 <= (request.logprobs.prompt_start or 0) <= length:
                raise RequestError(f"logprob_start_len must be from -1 to the prompt's {length} tokens")

    def _check_role(self, request: Request) -> None:
        mode = self.config.disaggregation_mode
        if request.prefill_only and (mode != "prefill" or request.sampling.max_new_tokens != 0):
            raise RequestError("prefill_only needs --disaggregation-mode prefill, and max_new_tokens 0")
        if request.hand_off and mode != "decode":
            raise RequestError("a hand-off needs --disaggregation-mode decode")
        if request.hand_off and (conflict := pairing_conflict(request.hand_off.pairing, self.pairing)):
            raise RequestError(conflict)

    def _check_ids(self, where: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise RequestError(f"{where} has token id {token}, outside the vocabulary of {self.vocab_size}")
