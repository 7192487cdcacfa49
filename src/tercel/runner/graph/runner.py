"""The graph runner: turns a plan into one upload, one graph and one read-back, and what comes back into tokens.

While a round runs, the host may launch the next. The device then takes each request's length and root from its request
slot, and the lease has room for the longest path (`SequenceState.in_flight`). So a request that has ended may run one
more round. That is harmless: the round writes only past the request's committed KV, and since there is one CUDA stream,
it runs before any work of the pages' next owner.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tercel.backends.cuda.device import Download, Region
from tercel.cache.store import CacheStore
from tercel.core.config import EngineConfig
from tercel.core.errors import RequestError
from tercel.core.output import DecodeTimes, SpeculationStats, TokenLogprob
from tercel.drafting.buckets import Bucket, BucketPlanner, Demand
from tercel.drafting.calibration import Calibration
from tercel.drafting.lookup import GrammarDrafter, LookupDrafter
from tercel.drafting.rounds import LEAST_PROBABILITY, DraftRound
from tercel.drafting.shape import DraftShape
from tercel.drafting.tree import DraftTree
from tercel.runner.base import Processors
from tercel.runner.graph.lazy_draft import LazyDraft
from tercel.runner.graph.logprobs import Logprobs
from tercel.runner.graph.packing import RequestSlots, RoundEntry
from tercel.runner.graph.prefill import LaunchedChunk, launch_prefill
from tercel.runner.graph.round import DeviceRound
from tercel.sampling.grammar_state import GrammarState
from tercel.sampling.sampler import NO_TOKEN
from tercel.scheduling.sequence import ScheduledSequence, SequenceState

_MOST_LOOKUPS = 8  # requests in a step; with more, the device would wait longer for the host than lookup saves


@dataclass(slots=True)
class PathLogprobs:
    """Where the logprobs along one request's accepted path will be."""

    logprobs: Logprobs
    first_row: int


@dataclass(slots=True)
class LaunchedRound:
    entries: list[RoundEntry]
    bucket: Bucket
    context: int  # the tokens of all its requests
    seconds: Callable[[], float]
    outputs: Download
    logprobs: dict[int, PathLogprobs]  # by entry, for those that asked
    read_by_lazy_draft: set[SequenceState]


@dataclass(slots=True)
class LaunchedStep:
    chunks: list[LaunchedChunk]
    round: LaunchedRound | None
    check_faults: Callable[[], None]
    depth: int


class GraphRunner:
    """A `Runner` that replays one captured graph for each round, and samples on the device."""

    time_budget = None  # a GPU reads a whole chunk in the time of a few plain steps

    def __init__(
        self,
        config: EngineConfig,
        round_: DeviceRound,
        graphs: Mapping[Bucket, Region],
        planner: BucketPlanner,
        lazy_draft: LazyDraft | None,
    ) -> None:
        self.target = round_.executors.target
        self.stores: Sequence[CacheStore] = round_.executors.stores
        self.draft_slots = max(bucket.size.draft_slots for bucket in graphs)
        self.round = round_
        self.planner = planner
        self.totals = SpeculationStats()
        self.decode_times = DecodeTimes()  # counts only the device's time
        self._graphs = graphs
        self._lazy_draft = lazy_draft
        self._config = config
        self._shape = DraftShape.from_config(config)
        self._request_slots = RequestSlots(round_)
        self._host_drafters = (GrammarDrafter(), LookupDrafter())
        self._calibration = Calibration()

    def launch(self, plan: Sequence[ScheduledSequence], processors: Processors) -> LaunchedStep:
        chunks = []
        entries = []
        for scheduled in plan:
            seq = scheduled.seq
            prefill_run = scheduled.run
            if scheduled.run == seq.pending and seq.remaining:  # the last token is the root of a round
                entries.append(RoundEntry(processors[seq], scheduled.draft_slots))
                prefill_run -= 1
            if prefill_run:
                chunks.append(ScheduledSequence(seq, prefill_run))
        launched_chunks = launch_prefill(self.round, chunks) if chunks else []
        looks_up = self.round.drafter is None and len(entries) <= _MOST_LOOKUPS
        on_host = [entry for entry in entries if looks_up or entry.processor.sampler.grammar]
        is_catching_up = self._wake_draft(entries)
        launched_round = self._launch_round(entries, on_host) if entries else None
        # The next plan needs a prompt's progress, and the host's drafters and masks need this step's tokens.
        prefills = any(not scheduled.seq.decoding for scheduled in plan)
        needs_tokens = any(entry.draft_slots or entry.processor.sampler.grammar for entry in on_host)
        # A draft that catches up needs each request's exact length, and so does the placing of a hybrid's snapshots.
        needs_lengths = is_catching_up or self.target.store.states is not None
        must_wait = prefills or needs_tokens or needs_lengths or self._config.disable_overlap_schedule
        return LaunchedStep(launched_chunks, launched_round, self.round.faults.watch(), depth=0 if must_wait else 1)

    def settle(self, step: LaunchedStep, processors: Processors) -> None:
        step.check_faults()
        for chunk in step.chunks:
            processor = processors[chunk.seq]
            try:
                chunk.settle(processor)
            except RequestError as error:
                processor.fail(error)
        if step.round:
            self._settle_round(step.round)

    def flush_cache(self) -> None:
        for drafter in self._host_drafters:
            drafter.flush_cache()

    def catch_up(self, seq: SequenceState) -> None:
        while self._lazy_draft and self._lazy_draft.backlog(seq):
            self._lazy_draft.read([seq])

    def release(self, seq: SequenceState) -> None:
        for drafter in self._host_drafters:
            drafter.release(seq)
        if self._lazy_draft:
            self._lazy_draft.lengths.record(seq)

    def close(self) -> None:
        """Nothing runs in the background."""

    def _wake_draft(self, entries: list[RoundEntry]) -> bool:
        """Have a lazy draft read its backlog, if that pays. Return whether it is to read more in the next step."""
        lazy = self._lazy_draft
        if lazy is None:
            return False
        able = [entry.processor.seq for entry in entries if self._model_can_draft(entry)]
        behind = [seq for seq in able if not lazy.is_current(seq)]
        if not behind:
            return False
        if not self.planner.should_read(_demand(entries, len(able) - len(behind)), lazy.price_backlogs(behind)):
            return False
        if not any(seq.in_flight for seq in behind):  # the host does not know the tokens of a round in flight
            seconds = lazy.read(behind)
            self.planner.note_reading(seconds)
            self.decode_times.record(seconds, 0.0)
        return not all(map(lazy.is_current, behind))

    def _launch_round(self, entries: list[RoundEntry], on_host: list[RoundEntry]) -> LaunchedRound:
        bucket = self._plan_trees(entries, self._draft_on_host(on_host))
        device = self.round.device
        self._request_slots.pack(entries, bucket.requests).upload(device, self.round.inputs)
        seconds = device.timed(self._graphs[bucket])
        outputs = device.download(self.round.outputs(bucket))
        seqs = [entry.processor.seq for entry in entries]
        read = self._lazy_draft.start_round(seqs, drafts=bucket.size.passes > 0) if self._lazy_draft else set()
        for entry in entries:
            entry.processor.seq.in_flight += entry.most_tokens
        logprobs = self._launch_logprobs(entries, bucket)
        return LaunchedRound(entries, bucket, _context(entries), seconds, outputs, logprobs, read)

    def _draft_on_host(self, entries: list[RoundEntry]) -> list[DraftTree]:
        """Give a tree to each of these entries that has draft slots, and whose last token the host knows."""
        trees = []
        for entry in entries:
            seq = entry.processor.seq
            if entry.draft_slots and not seq.in_flight:
                entry.host_tree = DraftTree(seq, entry.draft_slots, self._shape.depth, self._calibration)
                trees.append(entry.host_tree)
        draft_round = DraftRound(trees, self._shape, LEAST_PROBABILITY)
        for drafter in self._host_drafters:
            drafter.propose(draft_round)
        return trees

    def _plan_trees(self, entries: list[RoundEntry], host_trees: list[DraftTree]) -> Bucket:
        """Choose the bucket, cut the host's trees to its size, and say which trees the draft model grows."""
        ranked = {tree: tree.best(tree.draft_slots) for tree in host_trees}
        drafting = [entry for entry in entries if self._model_can_draft(entry)]
        if lazy := self._lazy_draft:
            drafting = [entry for entry in drafting if lazy.is_current(entry.processor.seq)]
        probabilities = [[tree.path_probabilities[node] for node in nodes] for tree, nodes in ranked.items()]
        bucket = self.planner.choose(_demand(entries, len(drafting))._replace(host_trees=probabilities))
        size = bucket.size
        for tree, nodes in ranked.items():
            shallow = [node for node in nodes if tree.depths[node] <= size.depth]
            tree.verified = sorted(shallow[: size.rows - 1])
        for entry in drafting:
            entry.model_drafts = size.passes > 0 and entry.draft_slots >= size.draft_slots
        for entry in entries:
            if entry.model_drafts or entry.host_tree:
                entry.most_tokens += size.depth
        return bucket

    def _model_can_draft(self, entry: RoundEntry) -> bool:
        """Whether the draft model could grow the entry's tree. A grammar rules that out: the host makes its masks."""
        if self.round.drafter is None or not entry.draft_slots or entry.processor.sampler.grammar:
            return False
        return entry.processor.seq.lease in self._request_slots  # a request's first round gives the draft its state

    def _launch_logprobs(self, entries: list[RoundEntry], bucket: Bucket) -> dict[int, PathLogprobs]:
        """Launch the logprobs along the accepted paths, before the next round overwrites the logits."""
        device = self.round.device
        longest = bucket.size.depth + 1
        asking = []
        options = []
        temperatures = list[float]()
        for index, entry in enumerate(entries):
            request = entry.processor.seq.request
            if request.logprobs:
                temperature = 1.0 if self._config.return_original_logprob else request.sampling.temperature or 1.0
                asking.append(index)
                options += [request.logprobs] * longest
                temperatures += [temperature] * longest
        if not asking:
            return {}
        indices = device.upload(np.array(asking, np.int64))
        tokens, nodes = self.round.outputs(bucket).index_select(0, indices)[:, 1:].chunk(2, 1)
        rows = indices[:, None] * bucket.size.rows + nodes.clamp(min=0)
        logits = self.round.reported.index_select(0, rows.flatten())
        logprobs = Logprobs(device, logits, tokens.flatten(), options, temperatures)
        return {index: PathLogprobs(logprobs, order * longest) for order, index in enumerate(asking)}

    def _settle_round(self, launched: LaunchedRound) -> None:
        longest = launched.bucket.size.depth + 1
        outputs = launched.outputs().tolist()
        model_paths = []
        tokens = 0
        for index, entry in enumerate(launched.entries):
            proposed, *path = outputs[index]
            nodes = [node for node in path[longest:] if node >= 0]
            seq = entry.processor.seq
            seq.in_flight -= entry.most_tokens
            tokens += len(nodes)
            if entry.model_drafts:
                model_paths.append(nodes[1:])
            if not entry.processor.finish:
                root = seq.computed
                self._settle_entry(entry, path[: len(nodes)], proposed, launched.logprobs.get(index))
                if self._lazy_draft and seq in launched.read_by_lazy_draft:
                    self._lazy_draft.mark_read(seq, root)
        seconds = launched.seconds()
        self.planner.observe(launched.bucket, launched.context, seconds, model_paths)
        plain_rounds = tokens / len(launched.entries)
        self.decode_times.record(seconds, plain_rounds * self.planner.plain_seconds(launched.bucket, launched.context))

    def _settle_entry(self, entry: RoundEntry, tokens: list[int], proposed: int, logprobs: PathLogprobs | None) -> None:
        processor = entry.processor
        seq = processor.seq
        length = len(seq.tokens)
        if states := self.target.store.states:
            states.advance(seq.lease.states[states.group], length - 1, len(tokens))
        try:
            processor.accept_path(_read_path(tokens, processor.sampler.grammar, logprobs), proposed, self.totals)
        except RequestError as error:
            processor.fail(error)
        seq.computed += len(seq.tokens) - length
        if entry.host_tree:
            entry.host_tree.learn(seq.tokens[length:])


def _demand(entries: list[RoundEntry], drafting: int) -> Demand:
    return Demand(len(entries), _context(entries), max(entry.draft_slots for entry in entries), drafting)


def _context(entries: list[RoundEntry]) -> int:
    return sum(len(entry.processor.seq.tokens) for entry in entries)


def _read_path(
    tokens: list[int], grammar: GrammarState | None, logprobs: PathLogprobs | None
) -> Iterator[tuple[int, TokenLogprob | None]]:
    """Yield each token that the device sampled, with its logprob, and advance the grammar past it."""
    for depth, token in enumerate(tokens):
        if token < 0:
            if grammar:
                grammar.allowed(0)  # raises, if the grammar is the cause
            raise RequestError(NO_TOKEN)
        if grammar:
            grammar.accept(token)
        yield token, logprobs.logprobs.entry(logprobs.first_row + depth, token) if logprobs else None
