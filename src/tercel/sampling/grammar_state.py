"""One request's position in its grammar, and the mask of the tokens that may come next.

llguidance can take any length of time to compute a mask. Most masks take less time than a hand-over to another thread,
so the engine's thread computes them while they stay quick. Slow masks go to other threads, and the engine leaves that
request out of its steps until the mask is ready.
"""

import copy
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from tercel.backends.base import Floats
from tercel.core.deadline import Deadline
from tercel.core.errors import RequestError
from tercel.core.request import GrammarSpec
from tercel.sampling.mask_timing import LONGEST_PAUSE, Allowance, Watchdog
from tercel.sampling.matcher import Matcher

MASK_SECONDS = 3.0  # the limit for one mask. It also bounds memory: long forced text takes about 500 MB a second
_THREADS_PER_GRAMMAR = 2
_WORK = "finding the tokens that the grammar allows"
_watchdog = Watchdog()
# For each value of a bitmask's byte, upper bounds for eight logits: -inf bans a token, and `np.fmin` ignores NaN.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_BITS, np.nan, -np.inf).astype(np.float32)


@dataclass(frozen=True, slots=True)
class Position:
    """A matcher, and what it allows next."""

    matcher: Matcher
    forced: list[int]
    bitmask: NDArray[np.uint32]

    @classmethod
    def of(cls, matcher: Matcher) -> "Position":
        return cls(matcher, matcher.forced_tokens(), matcher.bitmask())


@dataclass(slots=True)
class CompiledGrammar:
    """What the requests with one grammar share."""

    start: Position
    vocab_size: int
    eos_token_ids: list[int]
    seconds: float  # the processor time that compiling took
    allowance: Allowance = field(default_factory=Allowance)
    threads: Executor = field(default_factory=lambda: ThreadPoolExecutor(_THREADS_PER_GRAMMAR, "mask"))


class GrammarState:
    """Follows one request's tokens through its grammar.

    Until `ready` returns True, `mask`, `allowed`, `forced_tokens` and `fork` may block. They raise `RequestError` if
    the mask could not be computed.
    """

    def __init__(self, grammar: CompiledGrammar, spec: GrammarSpec) -> None:
        self._grammar = grammar
        self._position = grammar.start  # the latest position whose mask has been computed
        self._owns_matcher = False  # a shared matcher must be copied before it advances
        self.pending: Future[Position] | None = None  # the next position from another thread, or its failure
        self._unread: list[int] = []  # accepted, but not yet given to the matcher
        self._read: list[list[int]] = []  # all tokens given to the matcher, in one list for each mask, for a replay
        self._seconds_spent = 0.0  # by the engine's thread, on the masks after those tokens
        self._was_interrupted = False  # a mask overran on the engine's thread, so later ones go to other threads
        self._deadline: Deadline | None = None  # of the latest mask on another thread
        self._after_token = spec.after_token
        self._reasoning_token = spec.reasoning_token  # may come first, in place of the grammar's own tokens
        self._in_reasoning = spec.after_token is not None and spec.reasoning_token is None

    def accept(self, token: int) -> None:
        """Advance past a sampled token."""
        starts_reasoning = token == self._reasoning_token
        self._reasoning_token = None
        if starts_reasoning or self._in_reasoning:
            self._in_reasoning = token != self._after_token
        else:
            self._unread.append(token)

    def ready(self) -> bool:
        """Start on the next mask, wait for it within the grammar's time allowance, and return whether it is done."""
        if self._unread:
            allowance = self._grammar.allowance
            allowance.earn()
            is_quick = allowance.seconds > LONGEST_PAUSE / 2 and not self._was_interrupted
            if is_quick and not self.pending:
                self._advance_here()
            else:
                wait([self._advance_elsewhere([self._unread], MASK_SECONDS)], allowance.seconds)
            self._seconds_spent += allowance.spend()
            self._read.append(self._unread)
            self._unread = []
        return not self.pending or self.pending.done()

    def close(self) -> None:
        """Stop any work on the next mask."""
        if self._deadline:
            self._deadline.expire()

    def mask(self, logits: Floats) -> None:
        """Set the logits of the tokens that may not come next to -inf. A complete output allows only EOS."""
        if self._in_reasoning:
            logits[self._grammar.eos_token_ids] = -np.inf  # ending here would dodge the constraint
            return
        ceilings = _CEILINGS.take(self._bitmask().view(np.uint8), axis=0).ravel()
        np.fmin(logits, ceilings[: len(logits)], out=logits)

    def allowed(self, words: int) -> NDArray[np.uint32]:
        """Return the tokens that `mask` would leave, as a bitmask of `words` 32-bit words."""
        if self._in_reasoning:
            bits = np.ones(32 * words, np.bool_)
            bits[self._grammar.eos_token_ids] = False
            return np.packbits(bits, bitorder="little").view(np.uint32)
        return self._bitmask()[:words]

    def forced_tokens(self) -> list[int]:
        """Return the text that must come next, as the tokenizer would encode it. The state does not advance."""
        if self._in_reasoning or self._reasoning_token is not None:
            return []
        return list(takewhile(lambda token: token < self._grammar.vocab_size, self._reached().forced))

    def fork(self) -> "GrammarState":
        """Return a copy that advances on its own."""
        self._reached()
        self._owns_matcher = False
        forked = copy.copy(self)
        forked._read = list(self._read)
        forked._unread = []
        return forked

    def _bitmask(self) -> NDArray[np.uint32]:
        allowed = self._reached().bitmask
        if self._reasoning_token is not None:
            word, bit = divmod(self._reasoning_token, 32)
            allowed = allowed.copy()
            allowed[word : word + 1] |= np.uint32(1 << bit)  # a slice, so an id beyond the vocabulary allows nothing
        return allowed

    def _reached(self) -> Position:
        """Return the position after all accepted tokens, waiting for another thread if need be."""
        self.ready()
        if self.pending:
            self._position = self.pending.result()
            self.pending = None
        return self._position

    def _advance_here(self) -> None:
        """Compute the next mask on the calling thread, and move the work to another if it takes too long."""
        deadline = Deadline(LONGEST_PAUSE, _WORK)
        try:
            self._position = _advance(self._position, self._owns_matcher, [self._unread], deadline)
            self._owns_matcher = True
        except RequestError as error:
            if deadline.expired:
                self._start_again_elsewhere()
            else:
                self.pending = Future()
                self.pending.set_exception(error)

    def _start_again_elsewhere(self) -> None:
        """Replay all tokens from the grammar's start on another thread, since a cancelled matcher cannot be reused."""
        self._was_interrupted = True
        self._position = self._grammar.start
        self._owns_matcher = False
        self._advance_elsewhere([*self._read, self._unread], MASK_SECONDS + round(2 * self._seconds_spent))

    def _advance_elsewhere(self, runs: list[list[int]], seconds: float) -> Future[Position]:
        self._deadline = Deadline(seconds, _WORK)
        earlier = self.pending or self._position
        self.pending = self._grammar.threads.submit(_advance, earlier, self._owns_matcher, runs, self._deadline)
        self._owns_matcher = True
        return self.pending


def first_position(matcher: Matcher) -> Position:
    with Deadline(MASK_SECONDS, _WORK) as deadline:
        deadline.on_expiry(matcher.cancel)
        return Position.of(matcher)


def _advance(start: Position | Future[Position], in_place: bool, runs: list[list[int]], deadline: Deadline) -> Position:
    position = start.result() if isinstance(start, Future) else start
    matcher = position.matcher if in_place else position.matcher.copy()
    deadline.on_expiry(matcher.cancel)
    _watchdog.watch(deadline)
    try:
        for run in runs:  # a replay computes every mask again, since llguidance counts its work limits per mask
            for token in run:
                matcher.consume(token)
            position = Position.of(matcher)
    finally:
        _watchdog.meet(deadline)
    return position
