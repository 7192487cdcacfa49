"""One request's output: its tokens, text and logprobs, and when it stops."""

import time
from collections.abc import Callable, Iterable

from tercel.backends.base import Backend, Floats
from tercel.core.errors import RequestError
from tercel.core.info import EngineInfo
from tercel.core.output import Delta, Finish, SpeculationStats, TokenLogprob
from tercel.sampling.logprobs import describe
from tercel.sampling.sampler import Sampler
from tercel.scheduling.sequence import SequenceState
from tercel.text.stream import TextStream
from tercel.text.tokenizer import Tokenizer


def positions_to_score(seq: SequenceState, run: int) -> range:
    """The positions in the sequence's next `run` whose logits a prompt logprob needs. Position i scores token i + 1."""
    if seq.score_from is None:
        return range(0)
    return range(seq.score_from, min(seq.computed + run, len(seq.request.prompt) - 1))


class OutputProcessor:
    """Collects what a runner produces for one request, until the loop takes that as a `Delta`."""

    def __init__(self, seq: SequenceState, info: EngineInfo, backend: Backend, tokenizer: Tokenizer) -> None:
        request = seq.request
        params = request.sampling
        self.seq = seq
        self.finish: Finish | None = None
        self.stats = SpeculationStats()
        self.after_tokens: Callable[[OutputProcessor], None] | None = None  # called if a step leaves the request open
        # A complete grammar allows nothing but an end token, so with a grammar `ignore_eos` has no effect.
        ends = info.eos_token_ids if params.grammar or not params.ignore_eos else ()
        self.end_tokens = {*ends, *params.stop_token_ids}
        original_logprobs = info.config.return_original_logprob
        self.sampler = Sampler(backend, request, seq.seed, self.end_tokens, original_logprobs, info.suppressed_tokens)
        self._backend = backend
        self._text = TextStream(tokenizer, params, request.prompt)
        self._delta = Delta(request.rid)
        self._arrived = time.monotonic()
        self._queue_seconds: float | None = None
        start = request.logprobs.prompt_start if request.logprobs else None
        if start is not None and start < len(request.prompt):
            self._delta.prompt_logprobs.append(TokenLogprob(request.prompt[start], None))
            self._score_from(start)

    def note_scheduled(self) -> None:
        if self._queue_seconds is None:
            self._queue_seconds = time.monotonic() - self._arrived

    def score_prompt(self, logits: Floats) -> None:
        """Add the prompt logprobs that these logits give. Their first row is that of `seq.score_from`."""
        first = self.seq.score_from
        options = self.seq.request.logprobs
        assert first is not None
        assert options is not None
        tokens = self.seq.tokens
        self.add_prompt_logprobs(
            [describe(self._backend, row, tokens[index], options) for index, row in enumerate(logits, first + 1)]
        )

    def add_prompt_logprobs(self, entries: list[TokenLogprob]) -> None:
        assert self.seq.score_from is not None
        self._delta.prompt_logprobs += entries
        self._score_from(self.seq.score_from + len(entries))

    def accept_path(
        self, path: Iterable[tuple[int, TokenLogprob | None]], proposed: int, totals: SpeculationStats
    ) -> None:
        """Take the tokens that were sampled along an accepted path, up to the first that ends the request."""
        accepted = 0
        for accepted, (token, logprob) in enumerate(path):
            self.accept(token, logprob, accepted > 0)
            if self.finish:
                break
        self.end_path(proposed, accepted, totals)

    def accept(self, token: int, logprob: TokenLogprob | None, follows_draft: bool) -> None:
        """Take the next token, and see whether it ends the request. `follows_draft` marks the one before as drafted."""
        seq = self.seq
        delta = self._delta
        if follows_draft:
            delta.drafted[-1] = True
        seq.tokens.append(token)
        is_end = token in self.end_tokens
        piece = "" if is_end and not seq.request.sampling.no_stop_trim else self._text.push(token)
        if self._text.matched is not None:
            self.finish = Finish("stop", self._text.matched)
        elif is_end or seq.remaining == 0:
            piece += self._text.flush()
            matched = token if is_end else self._text.matched
            self.finish = Finish("length") if matched is None else Finish("stop", matched)
        delta.token_ids.append(token)
        delta.pieces.append(piece)
        delta.drafted.append(False)
        if logprob:
            delta.logprobs.append(logprob)

    def end_path(self, proposed: int, accepted: int, totals: SpeculationStats) -> None:
        """Count a finished path, which had `accepted` of the `proposed` drafts and then one more token."""
        after_prefill = self.seq.generated > accepted + 1
        if after_prefill:
            self.stats.record(proposed, accepted)
            totals.record(proposed, accepted)
        if self.after_tokens and not self.finish:
            self.after_tokens(self)

    def finish_without_tokens(self) -> None:
        """End a request that asked for no tokens, once its prompt has been computed."""
        self.finish = self.finish or Finish("length")

    def fail(self, error: RequestError) -> None:
        self.finish = Finish("error", message=str(error))

    def take_delta(self) -> Delta | None:
        """Return the output since the last call, if there is any."""
        delta = self._delta
        seq = self.seq
        if not delta.token_ids and not self.finish:
            return None
        self._delta = Delta(delta.rid)
        delta.cached_tokens = seq.cached_tokens or 0
        delta.disk_tokens = seq.disk_tokens
        delta.retractions = seq.retractions
        delta.transferred_tokens = seq.transferred_tokens
        delta.queue_seconds = self._queue_seconds or 0.0
        if self.finish:
            delta.finish = self.finish
            delta.speculation = self.stats
        return delta

    def _score_from(self, row: int) -> None:
        self.seq.score_from = row if row < len(self.seq.request.prompt) - 1 else None
