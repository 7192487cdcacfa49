"""A router's client for a worker's /generate: turns an engine request into a body, and chunks into deltas."""

from dataclasses import fields
from itertools import zip_longest

from tercel.core.output import LOWEST_LOGPROB, Delta, Finish, SpeculationStats, TokenLogprob
from tercel.core.request import Request, SamplingParams
from tercel.protocol.call import Failure
from tercel.protocol.fields import Object


def can_express(request: Request) -> bool:
    """Whether /generate can carry the request. It has no field for a tool grammar, or one that follows reasoning."""
    grammar = request.sampling.grammar
    return grammar is None or (grammar.kind != "lark" and grammar.after_token is None)


def generate_body(request: Request) -> Object:
    """The body for a request whose seed is set."""
    sampling = {entry.name: getattr(request.sampling, entry.name) for entry in fields(SamplingParams)}
    sampling.pop("stop_after", None)  # /generate has no such field
    grammar = sampling.pop("grammar")
    if grammar is not None:
        sampling[grammar.kind] = grammar.source
    # Add the choice to the seed, since the worker sees each choice as a separate request. SGLang's seeds are signed.
    sampling["sampling_seed"] = (sampling["sampling_seed"] + request.choice) % 2**63
    sampling = {name: value for name, value in sampling.items() if value not in ([], {})}
    body = {"rid": request.rid, "input_ids": request.prompt, "sampling_params": sampling, "stream": True}
    if request.cache_salt:
        body["cache_salt"] = request.cache_salt
    if request.dp_rank is not None:
        body["routed_dp_rank"] = request.dp_rank
    if options := request.logprobs:
        body |= {
            "return_logprob": True,
            "top_logprobs_num": options.top,
            "token_ids_logprob": options.token_ids or None,
            "logprob_start_len": -1 if options.prompt_start is None else options.prompt_start,
        }
    return body


class GenerateStream:
    """Turns the chunks of /generate, which are cumulative unless `incremental`, into deltas."""

    def __init__(self, incremental: bool) -> None:
        self._incremental = incremental
        self._tokens_seen = 0
        self._characters_seen = 0
        self._has_prompt_logprobs = False

    def read(self, chunk: Object) -> Delta | Failure:
        meta = chunk["meta_info"]
        reason = meta["finish_reason"]
        if reason and reason.get("status_code"):
            return Failure(reason["status_code"], reason["message"])
        tokens = chunk["output_ids"][self._tokens_seen :]
        text = chunk["text"][self._characters_seen :]
        delta = Delta(
            rid="",
            token_ids=tokens,
            pieces=[""] * (len(tokens) - 1) + [text],
            drafted=[False] * len(tokens),
            logprobs=_logprobs(meta, "output", self._tokens_seen),
            prompt_logprobs=[] if self._has_prompt_logprobs else _logprobs(meta, "input", 0),
            cached_tokens=int(meta.get("cached_tokens", 0)),
            retractions=meta.get("num_retractions", 0),
            queue_seconds=meta.get("queue_time") or 0.0,
            finish=Finish(reason["type"], reason.get("matched"), reason.get("message") or "") if reason else None,
            speculation=_speculation(meta) if reason else None,
        )
        self._has_prompt_logprobs |= bool(delta.prompt_logprobs)
        if not self._incremental:
            self._tokens_seen += len(tokens)
            self._characters_seen += len(text)
        return delta


def _speculation(meta: Object) -> SpeculationStats:
    return SpeculationStats(
        verify_count=meta.get("spec_verify_ct", 0),
        proposed=meta.get("spec_num_proposed_drafts", 0),
        accepted=meta.get("spec_num_correct_drafts", 0),
        histogram=meta.get("spec_correct_drafts_histogram", []),
    )


def _logprobs(meta: Object, side: str, start: int) -> list[TokenLogprob]:
    columns = [(meta.get(f"{side}_{name}_logprobs") or [])[start:] for name in ("token", "top", "token_ids")]
    return [TokenLogprob(own[1], own[0], _pairs(top), _pairs(listed)) for own, top, listed in zip_longest(*columns)]


def _pairs(entries: list[tuple[float | None, int, str | None]] | None) -> list[tuple[int, float]]:
    return [(token, LOWEST_LOGPROB if logprob is None else logprob) for logprob, token, _ in entries or ()]
