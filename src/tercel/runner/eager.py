"""The eager runner: turns a plan into a target pass, and the pass's result into tokens."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from tercel.backends.base import Floats, Tensor
from tercel.cache.store import CacheStore
from tercel.core.config import EngineConfig
from tercel.core.errors import RequestError
from tercel.core.output import SpeculationStats
from tercel.core.step import Span, Step
from tercel.drafting.assembly import build_drafter, build_speculator
from tercel.drafting.base import Drafter, Outcome
from tercel.drafting.costs import Clock
from tercel.drafting.speculator import Speculator
from tercel.drafting.tree import DraftTree
from tercel.runner.base import Processors
from tercel.runner.loading import Executors, Models
from tercel.runner.output_processor import OutputProcessor, positions_to_score
from tercel.runner.verification import PathWalk, walk_paths
from tercel.scheduling.budget import StepEstimate, TimeBudget
from tercel.scheduling.sequence import ScheduledSequence, SequenceState

_SCORED_AT_ONCE = 64  # prompt rows whose logits are in the host's memory together


@dataclass(slots=True)
class Entry:
    """Where one sequence is in a pass."""

    scheduled: ScheduledSequence
    tree: DraftTree | None
    first_row: int
    sampled: range  # in the pass's logits: the root, then the verified nodes; empty inside a prompt
    scored: range  # in the pass's hidden states: the rows that prompt logprobs need


@dataclass(slots=True)
class TargetPass:
    entries: list[Entry]
    spans: list[Span]
    logits: Floats
    hidden: Tensor
    features: Tensor | None
    seconds: float
    step_started: float  # before drafting
    estimate: StepEstimate | None
    depth: int = 0  # as in `Launch`; the kernels take every core, so planning ahead gains nothing


class EagerRunner:
    """A `Runner` that launches every operation from Python, and samples on the host."""

    def __init__(self, config: EngineConfig, executors: Executors, speculator: Speculator, clock: Clock) -> None:
        self.target = executors.target
        self.stores: Sequence[CacheStore] = executors.stores
        self.speculator = speculator
        self.draft_slots = speculator.draft_slots if config.algorithm.speculates else 0
        self.time_budget = TimeBudget(speculator.costs, self.target.model.active_share)
        self.totals = SpeculationStats()
        self.decode_times = speculator.decode_times
        self._clock = clock

    def launch(self, plan: Sequence[ScheduledSequence], processors: Processors) -> TargetPass:
        step_started = self._clock()
        estimate = self.time_budget.estimate(plan)
        trees = self.speculator.draft(plan)
        started = self._clock()
        entries = []
        spans = []
        scored_rows = list[int]()
        sampled_rows = list[int]()
        row = 0
        for scheduled in plan:
            seq = scheduled.seq
            tree = trees.get(seq)
            tokens = seq.tokens[seq.computed : seq.computed + scheduled.run]
            if tree and tree.verified:
                tokens += [tree.tokens[node] for node in tree.verified]
            spans.append(seq.span(seq.computed, scheduled.run, tokens, tree.verified_parents() if tree else ()))
            first_sampled = len(sampled_rows)
            if scheduled.run == seq.pending and seq.remaining:
                sampled_rows += range(row + scheduled.run - 1, row + len(tokens))
            first_scored = len(scored_rows)
            if positions := positions_to_score(seq, scheduled.run):
                scored_rows += [row + position - seq.computed for position in positions]
            sampled = range(first_sampled, len(sampled_rows))
            entries.append(Entry(scheduled, tree, row, sampled, range(first_scored, len(scored_rows))))
            row += len(tokens)
        output_rows = scored_rows + sampled_rows
        hidden, features = self.target.forward(Step(spans, output_rows, self.speculator.needs.taps))
        model = self.target.model
        logits = model.logits(model.backend.take(hidden, range(len(scored_rows), len(output_rows))))
        return TargetPass(entries, spans, logits, hidden, features, self._clock() - started, step_started, estimate)

    def settle(self, result: TargetPass, processors: Processors) -> None:
        walks = self._start_walks(result, processors)
        walk_paths(self.target.model.backend, result.logits, list(walks.values()), self.totals)
        outcomes = []
        paths = []
        for entry in result.entries:
            seq = entry.scheduled.seq
            run = entry.scheduled.run
            verified = entry.tree.verified if entry.tree else []
            accepted = walks[seq].accepted if seq in walks else []
            first_node = entry.first_row + run
            rows = list(range(entry.first_row, first_node))
            nodes = []
            for index in accepted:
                rows.append(first_node + index)
                nodes.append(verified[index])
            logits = result.logits[entry.sampled.start : entry.sampled.stop]
            outcomes.append(Outcome(seq, seq.computed, rows, entry.tree, nodes, logits))
            paths.append(accepted)
            seq.computed += len(rows)
        self.target.commit(result.spans, paths)
        self.speculator.observe(outcomes, result.features, result.seconds)
        if result.estimate:
            self.time_budget.observe(result.estimate, self._clock() - result.step_started)

    def flush_cache(self) -> None:
        self.speculator.flush_cache()

    def catch_up(self, seq: SequenceState) -> None:
        self.speculator.catch_up(seq)

    def release(self, seq: SequenceState) -> None:
        self.speculator.release(seq)

    def close(self) -> None:
        self.speculator.close()

    def _start_walks(self, result: TargetPass, processors: Processors) -> dict[SequenceState, PathWalk]:
        """Score the prompts, and return a walk for each sequence that gets tokens from this pass."""
        walks = {}
        for entry in result.entries:
            seq = entry.scheduled.seq
            processor = processors[seq]
            try:
                self._score_prompt(result.hidden, entry.scored, processor)
            except RequestError as error:
                processor.fail(error)
                continue
            if entry.sampled:
                walks[seq] = PathWalk(processor, entry.tree, entry.sampled)
            elif entry.scheduled.run == seq.pending:
                processor.finish_without_tokens()
        return walks

    def _score_prompt(self, hidden: Tensor, rows: range, processor: OutputProcessor) -> None:
        model = self.target.model
        for first in range(0, len(rows), _SCORED_AT_ONCE):
            processor.score_prompt(model.logits(model.backend.take(hidden, rows[first : first + _SCORED_AT_ONCE])))


def build_eager_runner(models: Models, executors: Executors, observer: Drafter | None = None) -> EagerRunner:
    """Time the models and build their runner. An `observer` proposes nothing, but sees the target's hidden states."""
    config = models.config
    clock = time.perf_counter
    drafters = [observer] if observer else []
    if models.draft and executors.draft:
        drafters.append(build_drafter(config, models.draft, executors.draft, clock))
    speculator = build_speculator(config, executors.target, models.target.weight_bytes, drafters, clock, models.copy)
    return EagerRunner(config, executors, speculator, clock)
