"""What comes out of the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from tercel.core.hand_off import HandOff

LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


@dataclass(slots=True)
class TokenLogprob:
    token: int
    logprob: float | None  # None for the first reported prompt token
    top: list[tuple[int, float]] = field(default_factory=list)  # (token, logprob), best first
    requested: list[tuple[int, float]] = field(default_factory=list)  # for `LogprobOptions.token_ids`


@dataclass(slots=True)
class Finish:
    reason: Literal["stop", "length", "abort", "error"]
    matched: int | str | None = None  # the token or string that stopped the request
    message: str = ""  # for "error": what was wrong with this request


@dataclass(slots=True)
class SpeculationStats:
    verify_count: int = 0  # target passes after prefill, with drafts or without
    proposed: int = 0
    accepted: int = 0
    histogram: list[int] = field(default_factory=list)  # entry j counts the passes that accepted j drafts

    def record(self, proposed: int, accepted: int) -> None:
        self.verify_count += 1
        self.proposed += proposed
        self.accepted += accepted
        self.histogram += [0] * (accepted + 1 - len(self.histogram))
        self.histogram[accepted] += 1


@dataclass(slots=True)
class DecodeTimes:
    """Totals over the steps in which every request decoded."""

    spent_seconds: float = 0.0
    plain_seconds: float = 0.0  # what their tokens would have taken without speculation, by the cost model

    def record(self, spent_seconds: float, plain_seconds: float) -> None:
        self.spent_seconds += spent_seconds
        self.plain_seconds += plain_seconds


@dataclass(slots=True)
class Delta:
    """What one step added to one request. The last one has `finish`.

    `token_ids` includes the token that stopped the request. `pieces` has the text that each token released, which is
    empty while part of a character or of a stop string is held back.
    """

    rid: str
    token_ids: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    drafted: list[bool] = field(default_factory=list)  # per token: whether it was an accepted draft
    logprobs: list[TokenLogprob] = field(default_factory=list)  # per token, if asked for
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)  # all of them, in the first delta
    cached_tokens: int = 0  # of the prompt, at its first admission
    disk_tokens: int = 0  # those of `cached_tokens` that were read from --prompt-cache-dir
    transferred_tokens: int = 0  # of the prompt, after the cached ones: their KV came from a prefill worker
    retractions: int = 0
    queue_seconds: float = 0.0
    dp_rank: int | None = None  # the data-parallel rank that served the request, if there are several
    finish: Finish | None = None
    speculation: SpeculationStats | None = None  # with `finish`
    hand_off: HandOff | None = None  # with `finish`, for `Request.prefill_only`, if the prompt fills a page

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(slots=True)
class Load:
    """The engine's state now, and its totals since the start."""

    running: int
    waiting: int
    free_tokens: int
    evictable_tokens: int
    held_tokens: int
    generated_tokens: int
    evicted_tokens: int
    retractions: int
    verify_count: int
    proposed_drafts: int
    accepted_drafts: int
    waiting_tokens: int = 0  # of the requests that wait
    prefilled_tokens: int = 0  # prompt tokens that were computed; cache hits do not count
    prefill_backlog: int = 0  # prompt tokens that the running requests have yet to compute
    disk_bytes: int = 0  # in --prompt-cache-dir, when this engine last looked
    pending_disk_writes: int = 0  # files that this engine has yet to write or renew there
    dropped_disk_writes: int = 0  # writes that were given up, because the disk was full, failing or too slow
    decode_seconds: float = 0.0  # as in `DecodeTimes`; 0 without speculation
    plain_decode_seconds: float = 0.0
    ranks: "list[Load]" = field(default_factory=list)  # the same for each data-parallel rank, if there are ranks

    def speedup_since(self, earlier: "Load") -> float | None:
        """How many times as fast as plain decoding the steps between the two loads were, if there were any."""
        spent = self.decode_seconds - earlier.decode_seconds
        plain = self.plain_decode_seconds - earlier.plain_decode_seconds
        return plain / spent if min(spent, plain) > 0 else None

    @classmethod
    def total(cls, parts: Sequence[Mapping[str, Any]]) -> "Load":
        names = [entry.name for entry in fields(cls) if entry.name != "ranks"]
        total = cls(**{name: sum(part.get(name, 0) for part in parts) for name in names}, ranks=[])
        total.disk_bytes = max((part.get("disk_bytes", 0) for part in parts), default=0)  # replicas share one folder
        return total
