"""Sizes a step's prefill in time, so that a long prompt pauses no stream and keeps no newcomer waiting for long."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tercel.scheduling.sequence import ScheduledSequence, SequenceState

# How long a step may take, in plain steps (one token of one request, with no drafts). A new request waits for the step
# in progress and a stream pauses for a whole one, so steps are shorter when they hold up someone else.
STEPS_ALONE = 7.5
STEPS_SHARED = 4.0
SHORTEST_PLAIN_STEP = 0.025  # seconds; shorter pauses go unnoticed, and would cost more host time than they are worth
# A step may always take this many sweeps, where a sweep is the time to read every weight once. A chunk reads nearly
# every expert, so shorter steps would be wasteful.
_LEAST_SWEEPS = 2.0
_LEAST_RUN = 8  # prompt tokens that a step may always read
_LONG_PROMPT_STEPS = 4  # a prompt that needs more steps than this does not join the last step of earlier prompts
_MANY_CALLS = 4  # this many waiting calls gain more from efficient steps than the first of them does from a short one
_TYPICAL_RUN = 256
# Gives attention a lowest price, since its start-up timing can drown in noise. In models from 100M to 10B, a row's
# attention over this many tokens costs at least as much as its weights do.
_LONGEST_CHEAP_CONTEXT = 32768
_LEARNING_RATE = 0.5


class Costs(Protocol):
    def seconds(self, rows: int, context: int = 0, pairs: float = 0) -> float:
        """What the target's pass costs with so many rows, tokens of context, and pairs of the two."""


class StepEstimate(NamedTuple):
    """The seconds that a step should take, in three parts, and the most that its prompts were allowed."""

    decoding: float  # with no prompt
    weights: float  # for the prompts' rows
    attention: float
    allowed: float


class TimeBudget:
    """Predicts how long a step will take, and so how many prompt tokens it has time for.

    `costs` price decoding. The price of a prompt's row starts from them and is then learned from whole steps, since
    such a row needs no logits, but may need a draft head's pass or logprobs. `active_share` is the share of the
    target's weights that one row reads.
    """

    def __init__(self, costs: Costs, active_share: float) -> None:
        self._costs = costs
        self._active_share = active_share
        self._row_seconds = costs.seconds(_TYPICAL_RUN) / _TYPICAL_RUN
        self._pair_seconds = max(
            costs.seconds(0, pairs=1) - costs.seconds(0), self._row_seconds / _LONGEST_CHEAP_CONTEXT
        )

    def runs(self, decoding: Sequence[SequenceState], prompts: Sequence[SequenceState]) -> list[int]:
        """How many tokens of each prompt the next step has time for. The earlier prompts are served first."""
        runs: list[int] = []
        allowed = self._prompt_seconds(decoding, prompts)
        seconds = allowed
        for seq in prompts:
            price = self._row_seconds + self._pair_seconds * seq.computed
            if runs and seq.pending * price > _LONG_PROMPT_STEPS * allowed:
                break  # the earlier prompts end in this step, and their first tokens should not wait for this one
            most = max(int(seconds / price), _LEAST_RUN - sum(runs), 0)
            if len(prompts) == 1:  # in equal parts, since a last step of a few rows would cost a whole plain step
                most = math.ceil(seq.pending / math.ceil(seq.pending / most))
            runs.append(min(seq.pending, most))
            if runs[-1] < seq.pending:
                break
            seconds -= runs[-1] * price
        return runs

    def is_worth_making_way(
        self, crowd: Sequence[SequenceState], few: Sequence[SequenceState], prompt: SequenceState
    ) -> bool:
        """Whether only `few` of the decoding `crowd` should run beside a prompt.

        The others then sit out a step. That is worth it only if they are what makes the step long, and the prompt is
        within two steps of its end.
        """
        half_step = STEPS_SHARED / 2 * max(self._costs.seconds(1), SHORTEST_PLAIN_STEP)
        crowded = self._decoding_seconds(few) <= half_step < self._decoding_seconds(crowd)
        return crowded and prompt.pending <= 2 * self.runs(few, [prompt])[0]

    def estimate(self, plan: Sequence[ScheduledSequence]) -> StepEstimate | None:
        """What the step should cost, if it reads any prompt."""
        chunks = [scheduled for scheduled in plan if not scheduled.seq.decoding]
        if not chunks:
            return None
        decoding = [scheduled.seq for scheduled in plan if scheduled.seq.decoding]
        return StepEstimate(
            self._decoding_seconds(decoding),
            self._row_seconds * sum(chunk.run for chunk in chunks),
            self._pair_seconds * sum(chunk.run * chunk.seq.computed for chunk in chunks),
            self._prompt_seconds(decoding, [chunk.seq for chunk in chunks]),
        )

    def observe(self, estimate: StepEstimate, seconds: float) -> None:
        """Correct each price by its share of the error. The error is capped, since other processes cause outliers."""
        expected = estimate.decoding + estimate.weights + estimate.attention
        if max(seconds, expected) - estimate.decoding < estimate.allowed / 2:
            return  # a few prompt rows are almost free, which says nothing about their price in a full step
        surprise = min(max(seconds / expected, 0.5), 2.0)
        self._row_seconds *= surprise ** (_LEARNING_RATE * estimate.weights / expected)
        self._pair_seconds *= surprise ** (_LEARNING_RATE * estimate.attention / expected)

    def _prompt_seconds(self, decoding: Sequence[SequenceState], prompts: Sequence[SequenceState]) -> float:
        """The time that the step may spend on prompts."""
        plain = self._costs.seconds(1)
        sweep = plain / self._active_share
        # Every chunk reads its whole context again, which can take longer than the weights.
        context = self._costs.seconds(1, prompts[0].computed) - plain
        unit = max(plain, context, SHORTEST_PLAIN_STEP)
        if decoding or 1 < len({seq.call for seq in prompts}) < _MANY_CALLS:
            limit = max(STEPS_SHARED * unit, _LEAST_SWEEPS * sweep)
        else:
            limit = STEPS_ALONE * max(unit, sweep)
        taken = self._decoding_seconds(decoding)
        return max(limit - taken, taken / 2)  # however large the batch, prompts get a third of the time

    def _decoding_seconds(self, decoding: Sequence[SequenceState]) -> float:
        context = sum(seq.computed for seq in decoding)
        return self._costs.seconds(max(len(decoding), 1), context, context)
