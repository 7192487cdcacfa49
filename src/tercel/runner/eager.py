"""The eager runner: turns a plan into a target pass, and the pass's result into tokens."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from tercel.backends.base import Floats, Tensor
from tercel.cache.store import CacheStore
from tercel.core.config import EngineConfig
from tercel.core.errors import RequestError
from tercel.core.output import Finish, SpeculationStats
from tercel.core.step import Span, Step
from tercel.drafting.base import Drafter, Outcome
from tercel.drafting.costs import Clock, measure_costs
from tercel.drafting.lookup import GrammarDrafter, LookupDrafter
from tercel.drafting.model_drafter import ModelDrafter
from tercel.drafting.planner import Planner
from tercel.drafting.shape import DraftShape
from tercel.drafting.speculator import Speculator
from tercel.drafting.tree import DraftTree
from tercel.models.base import Model
from tercel.models.executor import Executor
from tercel.runner.base import Processors
from tercel.runner.loading import Executors, Models
from tercel.runner.output_processor import OutputProcessor
from tercel.scheduling.sequence import ScheduledSequence, SequenceState

_SCORED_AT_ONCE = 64  # prompt rows whose logits are in memory together


@dataclass(slots=True)
class Entry:
    """Where one sequence is in a pass."""

    scheduled: ScheduledSequence
    tree: DraftTree | None
    first_row: int
    sampled: range  # in the pass's logits: the root, then the verified nodes; empty inside a prompt
    scored: range = range(0)  # in the pass's hidden states


@dataclass(slots=True)
class Pass:
    entries: list[Entry]
    spans: list[Span]
    logits: Floats
    hidden: Tensor
    features: Tensor | None
    seconds: float
    depth: int = 0  # the kernels take every core, so there is no gain in planning ahead


def build_eager_runner(models: Models, executors: Executors, observer: Drafter | None = None) -> "EagerRunner":
    """An `observer` is a drafter that only watches, as training does to collect hidden states."""
    config = models.config
    clock = time.perf_counter
    drafter = observer
    if models.draft and executors.draft:
        drafter = models.draft.make_drafter(executors.draft, DraftShape.from_config(config), clock)
    speculator = build_speculator(config, executors.target, models.target.weight_bytes, drafter, clock)
    return EagerRunner(config, executors, speculator, clock)


def build_speculator(
    config: EngineConfig, target: Executor[Model], weight_bytes: int, drafter: Drafter | None, clock: Clock
) -> Speculator:
    shape = DraftShape.from_config(config)
    drafters: Sequence[Drafter] = [drafter] if drafter else []
    planner = None
    if config.speculative_algorithm != "NONE":
        # With a fixed shape, a draft model is measured alone.
        if config.speculative_adaptive or drafter is None:
            drafters = [GrammarDrafter(), LookupDrafter(), *drafters]
        if config.speculative_adaptive:
            planner = Planner(shape, measure_costs(target, weight_bytes, clock))
    return Speculator(drafters, shape, planner, clock)


class EagerRunner:
    def __init__(self, config: EngineConfig, executors: Executors, speculator: Speculator, clock: Clock) -> None:
        self.target = executors.target
        self.stores: Sequence[CacheStore] = executors.stores
        self.speculator = speculator
        self.draft_slots = 0 if config.speculative_algorithm == "NONE" else speculator.draft_slots
        self.totals = SpeculationStats()
        self._clock = clock

    def launch(self, plan: Sequence[ScheduledSequence], processors: Processors) -> Pass:
        trees = self.speculator.draft(plan)
        started = self._clock()
        entries = []
        spans = []
        output_rows = list[int]()
        row = 0
        for scheduled in plan:
            seq = scheduled.seq
            tree = trees.get(scheduled.seq)
            tokens = seq.tokens[seq.computed : seq.computed + scheduled.run]
            if tree and tree.verified:
                tokens += [tree.tokens[node] for node in tree.verified]
            spans.append(seq.span(seq.computed, scheduled.run, tokens, tree.verified_parents() if tree else ()))
            first_output = len(output_rows)
            if scheduled.run == seq.pending and seq.remaining:
                output_rows += range(row + scheduled.run - 1, row + len(tokens))
            entries.append(Entry(scheduled, tree, row, range(first_output, len(output_rows))))
            row += len(tokens)
        sampled = len(output_rows)
        for entry in entries:
            rows = _rows_to_score(entry)
            entry.scored = range(len(output_rows), len(output_rows) + len(rows))
            output_rows += rows
        hidden, features = self.target.forward(Step(spans, output_rows, self.speculator.needs.taps))
        logits = self.target.model.logits(self.target.model.backend.take(hidden, range(sampled)))
        return Pass(entries, spans, logits, hidden, features, self._clock() - started)

    def settle(self, result: Pass, processors: Processors) -> None:
        outcomes = []
        paths = []
        for entry in result.entries:
            seq = entry.scheduled.seq
            run = entry.scheduled.run
            accepted: list[int] = []
            try:
                self._score(result, entry, processors[seq])
                self._verify(result.logits, entry, processors[seq], accepted)
            except RequestError as error:
                processors[seq].fail(error)
            root = entry.first_row + run - 1
            rows = [*range(entry.first_row, root + 1), *(root + 1 + index for index in accepted)]
            path = [entry.tree.verified[index] for index in accepted] if entry.tree else ()
            outcomes.append(Outcome(seq, seq.computed, rows, entry.tree, path))
            paths.append(accepted)
            seq.computed += len(rows)
        self.target.commit(result.spans, paths)
        self.speculator.observe(outcomes, result.features, result.seconds)

    def catch_up(self, seq: SequenceState) -> None:
        for drafter in self.speculator.drafters:
            if isinstance(drafter, ModelDrafter):
                drafter.catch_up(seq)

    def release(self, seq: SequenceState) -> None:
        self.speculator.release(seq)

    def _verify(self, logits: Floats, entry: Entry, processor: OutputProcessor, accepted: list[int]) -> None:
        """Verification is sampling: sample as plain decoding would, and go on while the token is a verified child."""
        seq = processor.seq
        tree = entry.tree
        if not entry.sampled:
            if entry.scheduled.run == seq.pending:  # it asked for no tokens
                processor.finish = Finish("length")
            return
        after_prefill = seq.generated > 0
        verified = tree.verified if tree else []
        node = 0
        row = 0
        while True:
            token = processor.emit(logits[entry.sampled[row]])
            child = tree.children[node].get(token) if tree else None
            if processor.finish or child is None or child not in verified:
                break
            processor.mark_drafted()
            accepted.append(verified.index(child))
            node = child
            row = accepted[-1] + 1
        if after_prefill:
            processor.stats.record(len(verified), len(accepted))
            self.totals.record(len(verified), len(accepted))
        if processor.sampler.grammar and not processor.finish and self.speculator.drafters:
            seq.forced = processor.sampler.grammar.forced_tokens()

    def _score(self, result: Pass, entry: Entry, processor: OutputProcessor) -> None:
        for first in range(0, len(entry.scored), _SCORED_AT_ONCE):
            hidden = self.target.model.backend.take(result.hidden, entry.scored[first : first + _SCORED_AT_ONCE])
            processor.score_prompt(self.target.model.logits(hidden))


def _rows_to_score(entry: Entry) -> range:
    seq = entry.scheduled.seq
    if seq.score_from is None:
        return range(0)
    end = min(seq.computed + entry.scheduled.run, len(seq.request.prompt) - 1)
    offset = entry.first_row - seq.computed
    return range(seq.score_from + offset, end + offset)
