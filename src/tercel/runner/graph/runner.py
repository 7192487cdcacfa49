"""Turns a plan into one upload, one graph and one read-back, and what comes back into tokens.

While a round runs, the host may launch the next. The device then takes each request's length and root from its lane,
and the lease has room for the longest path (`SequenceState.in_flight`). An ended request runs one round in vain.
That round writes only past its committed KV, and before any later owner of those pages does: there is one stream.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tercel.backends.cuda.device import Download, Region
from tercel.cache.store import CacheStore
from tercel.core.config import EngineConfig
from tercel.core.errors import RequestError
from tercel.core.output import Finish, SpeculationStats
from tercel.drafting import planner
from tercel.drafting.buckets import Bucket, BucketPlanner
from tercel.drafting.calibration import Calibration
from tercel.drafting.lookup import GrammarDrafter, LookupDrafter
from tercel.drafting.shape import DraftShape
from tercel.drafting.tree import DraftTree
from tercel.runner.graph.logprobs import Logprobs
from tercel.runner.graph.packing import Lanes, Root
from tercel.runner.graph.prefill import Chunk, launch_prefill, settle_prefill
from tercel.runner.graph.round import Round
from tercel.runner.output_processor import OutputProcessor
from tercel.sampling.sampler import NO_TOKEN
from tercel.scheduling.sequence import ScheduledSequence, SequenceState

_MOST_LOOKUPS = 8  # requests in a step; with more, the device would wait longer for the host than lookup saves
_LEAST_REACH = 0.015


@dataclass(slots=True)
class Verifying:
    """A round on the device."""

    bucket: Bucket
    seconds: Callable[[], float]
    outbox: Download
    logprobs: Logprobs | None = None
    first_logprobs: dict[int, int] = field(default_factory=dict)  # the row of each request that has some


@dataclass(slots=True)
class Launch:
    chunks: list[Chunk]
    roots: list[Root]
    verifying: Verifying | None
    depth: int


class GraphRunner:
    def __init__(
        self,
        config: EngineConfig,
        round_: Round,
        graphs: Mapping[Bucket, Region],
        seconds: Mapping[Bucket, float],
    ) -> None:
        self.target = round_.executors.target
        self.stores: Sequence[CacheStore] = round_.executors.stores
        self.draft_slots = max(bucket.size.draft_slots for bucket in graphs)
        self.round = round_
        self.graphs = graphs
        self.planner = BucketPlanner(seconds, config.speculative_adaptive)
        self.totals = SpeculationStats()
        self.device_seconds = 0.0  # spent in rounds
        self._config = config
        self._shape = DraftShape.from_config(config)
        self._lanes = Lanes(round_)
        self._lookup = LookupDrafter()
        self._calibration = Calibration()

    def launch(self, plan: Sequence[ScheduledSequence], processors: Mapping[SequenceState, OutputProcessor]) -> Launch:
        chunks = []
        roots = []
        for scheduled in plan:
            seq = scheduled.seq
            samples = scheduled.run == seq.pending and seq.remaining > 0
            if scheduled.run > samples:
                chunks.append(Chunk(processors[seq], scheduled.run - samples))
            if samples:
                roots.append(Root(processors[seq], scheduled.draft_slots))
        if chunks:
            launch_prefill(self.round, chunks)
        seqs = [root.processor.seq for root in roots]
        looked_up = [] if self.round.draft or len(roots) > _MOST_LOOKUPS else seqs
        on_host = [root for root, seq in zip(roots, seqs, strict=True) if seq.request.sampling.grammar or looked_up]
        # The next plan must wait for a prompt's progress, for a grammar's place, and for the tokens to look up.
        waits = any(not scheduled.seq.decoding for scheduled in plan) or any(
            root.draft_slots or root.processor.sampler.grammar for root in on_host
        )
        verifying = self._launch_round(roots, on_host) if roots else None
        return Launch(chunks, roots, verifying, depth=int(not (waits or self._config.disable_overlap_schedule)))

    def settle(self, launch: Launch, processors: Mapping[SequenceState, OutputProcessor]) -> None:
        for chunk in launch.chunks:
            try:
                settle_prefill(chunk)
            except RequestError as error:
                chunk.processor.fail(error)
            if chunk.processor.seq.pending == 0 and not chunk.processor.finish:  # it asked for no tokens
                chunk.processor.finish = Finish("length")
        if launch.verifying:
            self._settle_round(launch.roots, launch.verifying)

    def catch_up(self, seq: SequenceState) -> None:
        """Nothing is missing: every round writes the draft's KV."""

    def release(self, seq: SequenceState) -> None:
        self._lookup.release(seq)

    def _launch_round(self, roots: list[Root], on_host: list[Root]) -> Verifying:
        bucket = self._plan_trees(roots, on_host)
        device = self.round.backend.device
        self._lanes.pack(roots, bucket.requests).send(device, self.round.inbox)
        verifying = Verifying(bucket, device.timed(self.graphs[bucket]), device.download(self.round.outbox(bucket)))
        for root in roots:
            root.processor.seq.in_flight += root.ahead
        self._launch_logprobs(roots, verifying)
        return verifying

    def _plan_trees(self, roots: list[Root], on_host: list[Root]) -> Bucket:
        trees = []
        for root in on_host:
            if root.draft_slots and not (seq := root.processor.seq).in_flight:
                root.tree = DraftTree(
                    seq, root.draft_slots, min(self._shape.depth, seq.remaining - 1), self._calibration
                )
                trees.append(root.tree)
        proposals = planner.Round(trees, self._shape)
        proposals.least_reach = _LEAST_REACH
        GrammarDrafter().propose(proposals)
        self._lookup.propose(proposals)
        ranked = {tree: tree.best(tree.draft_slots) for tree in trees}
        # A head has no state for a request until a round has read its root.
        drafting = [
            root
            for root in (roots if self.round.draft else ())
            if root.draft_slots and not root.processor.sampler.grammar and root.processor.seq.lease in self._lanes
        ]
        reaches = [[tree.reach[node] for node in nodes] for tree, nodes in ranked.items()]
        bucket = self.planner.choose(len(roots), max(root.draft_slots for root in roots), len(drafting), reaches)
        size = bucket.size
        for tree, nodes in ranked.items():
            tree.verified = sorted([node for node in nodes if tree.depths[node] <= size.depth][: size.rows - 1])
        for root in drafting:
            root.drafts = size.passes > 0 and root.draft_slots >= size.draft_slots
        for root in roots:
            root.ahead += size.depth if root.drafts or root.tree else 0
        return bucket

    def _launch_logprobs(self, roots: list[Root], verifying: Verifying) -> None:
        """For the accepted paths, before the next round overwrites the logits."""
        bucket = verifying.bucket
        device = self.round.backend.device
        longest = bucket.size.depth + 1
        options = []
        temperatures = list[float]()
        for index, root in enumerate(roots):
            request = root.processor.seq.request
            if request.logprobs:
                verifying.first_logprobs[index] = len(temperatures)
                original = self._config.return_original_logprob
                temperatures += [1.0 if original else request.sampling.temperature or 1.0] * longest
                options += [request.logprobs] * longest
        if options:
            wanting = device.upload(np.array(list(verifying.first_logprobs), np.int64))
            tokens, nodes = self.round.outbox(bucket).index_select(0, wanting)[:, 1:].chunk(2, 1)
            rows = wanting[:, None] * bucket.size.rows + nodes.clamp(min=0)
            logits = self.round.reported.index_select(0, rows.flatten())
            verifying.logprobs = Logprobs(device, logits, tokens.flatten(), options, temperatures)

    def _settle_round(self, roots: list[Root], verifying: Verifying) -> None:
        longest = verifying.bucket.size.depth + 1
        drafted_paths = []
        for index, (root, (proposed, *rest)) in enumerate(zip(roots, verifying.outbox().tolist(), strict=False)):
            processor = root.processor
            seq = root.processor.seq
            seq.in_flight -= root.ahead
            path = [node for node in rest[longest:] if node >= 0]
            if root.drafts:
                drafted_paths.append(path[1:])
            if processor.finish:
                continue
            after_prefill = seq.generated > 0
            length = len(seq.tokens)
            try:
                self._emit(processor, rest[: len(path)], verifying, index)
            except RequestError as error:
                processor.fail(error)
            emitted = seq.tokens[length:]
            seq.computed += len(emitted)
            if root.tree:
                root.tree.learn(emitted)
            if after_prefill and emitted:
                processor.stats.record(proposed, len(emitted) - 1)
                self.totals.record(proposed, len(emitted) - 1)
        seconds = verifying.seconds()
        self.device_seconds += seconds
        self.planner.observe(verifying.bucket, seconds, drafted_paths)

    def _emit(self, processor: OutputProcessor, tokens: list[int], verifying: Verifying, index: int) -> None:
        """Take the path's tokens, up to the first that ends the request."""
        grammar = processor.sampler.grammar
        first = verifying.first_logprobs.get(index)
        for depth, token in enumerate(tokens):
            if depth:
                processor.mark_drafted()
            if token < 0:
                if grammar:
                    grammar.allowed(0)  # raises, if the grammar is the cause
                raise RequestError(NO_TOKEN)
            if grammar:
                grammar.accept(token)
            logprobs = verifying.logprobs
            processor.append(token, logprobs.entry(first + depth, token) if logprobs and first is not None else None)
            if processor.finish:
                return
        if grammar and self._config.speculative_algorithm != "NONE":
            processor.seq.forced = grammar.forced_tokens()
