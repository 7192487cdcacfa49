"""The engine loop: take requests, plan a step, launch it, settle it."""

import secrets
from collections import deque
from typing import TYPE_CHECKING, Generic

from tercel.core.errors import RequestError
from tercel.core.info import EngineInfo
from tercel.core.output import Delta, Finish, Load
from tercel.core.request import Request
from tercel.engine.grammar_queue import GrammarQueue
from tercel.runner.base import AnyLaunch, Runner
from tercel.runner.output_processor import OutputProcessor
from tercel.scheduling.prompt_cache import PromptCache
from tercel.scheduling.scheduler import Scheduler
from tercel.scheduling.sequence import ScheduledSequence, SequenceState
from tercel.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # most engines need neither, and they are slow to import
    from tercel.cache.publisher import EventPublisher
    from tercel.disaggregation.hand_offs import HandOffs

# Seconds that a step with nothing else to do waits for a KV transfer.
_TRANSFER_WAIT = 0.005


class EngineLoop(Generic[AnyLaunch]):
    """Serves requests, one `step` at a time. It is not thread-safe."""

    def __init__(
        self,
        info: EngineInfo,
        tokenizer: Tokenizer,
        scheduler: Scheduler,
        runner: Runner[AnyLaunch],
        publisher: "EventPublisher | None",
        hand_offs: "HandOffs | None",
        prompt_cache: PromptCache | None,
    ) -> None:
        self.info = info
        self.tokenizer = tokenizer
        self.scheduler = scheduler
        self.runner = runner
        self.publisher = publisher
        self.hand_offs = hand_offs  # in a prefill or decode worker
        self.prompt_cache = prompt_cache
        self._seqs: dict[str, SequenceState] = {}
        self._processors: dict[SequenceState, OutputProcessor] = {}
        self._grammars = GrammarQueue(info, tokenizer)
        self._launched: deque[tuple[list[ScheduledSequence], AnyLaunch]] = deque()
        self._deltas: list[Delta] = []
        self._generated = 0
        self._prefilled = 0

    @property
    def busy(self) -> bool:
        return bool(self._seqs or self._launched or self._deltas or self.scheduler.leases)

    def add(self, request: Request) -> None:
        self.info.check(request)
        if request.rid in self._seqs:
            raise RequestError(f"a request with the id {request.rid!r} is already running")
        params = request.sampling
        seq = SequenceState(
            request,
            seed=secrets.randbits(64) if params.sampling_seed is None else params.sampling_seed,
            max_length=self.info.room if params.max_new_tokens is None else len(request.prompt) + params.max_new_tokens,
            tokens=list(request.prompt),
        )
        self._processors[seq] = OutputProcessor(seq, self.info, self.runner.target.model.backend, self.tokenizer)
        self._seqs[request.rid] = seq
        if params.grammar:
            self._grammars.add(self._processors[seq])
        else:
            self.scheduler.add(seq)

    def abort(self, rid: str) -> None:
        if seq := self._seqs.get(rid):
            self._processors[seq].finish = Finish("abort")
            self._report(seq)
        elif self.hand_offs:
            self.hand_offs.withdraw(rid)

    def step(self) -> list[Delta]:
        """Launch the next step, if there is work for one, and return the output of the steps that have settled."""
        self._collect_grammars()
        for connector in self.scheduler.connectors:
            connector.collect()
        if plan := self.scheduler.plan():
            for scheduled in plan:
                self._processors[scheduled.seq].note_scheduled()
                self._prefilled += 0 if scheduled.seq.decoding else scheduled.run
            launch = self.runner.launch(plan, self._processors)
            self._launched.append((plan, launch))
            self._settle(leave=launch.depth)
        elif self._launched:
            self._settle(leave=0)
        elif self._grammars.busy:
            self._grammars.wait()
        elif not self._deltas:
            for connector in self.scheduler.connectors:
                if connector.busy:
                    connector.wait(_TRANSFER_WAIT)
        if self.publisher:  # before the deltas, so that a router knows the pages when the next turn comes
            self.publisher.publish()
        deltas = self._deltas
        self._deltas = []
        return deltas

    def flush_cache(self) -> bool:
        """Empty the prefix cache, its files and lookup's history. Returns False if a request or hand-off is open."""
        if self._seqs or self.scheduler.leases:
            return False
        if self.prompt_cache:  # first, or the evictions below would save their pages
            self.prompt_cache.writer.clear()
        self.scheduler.pool.cache.flush()
        self.runner.flush_cache()
        if self.publisher:
            self.publisher.publish()
        return True

    def close(self) -> None:
        """Release the ports, and finish the writes to disk."""
        self.runner.close()
        self._grammars.close()
        for connector in self.scheduler.connectors:
            connector.close()
        if self.publisher:
            self.publisher.close()

    def load(self) -> Load:
        scheduler = self.scheduler
        pool = scheduler.pool
        usage = pool.usage()
        totals = self.runner.totals
        load = Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._grammars.waiting),
            free_tokens=usage.free,
            evictable_tokens=usage.evictable,
            held_tokens=usage.held,
            generated_tokens=self._generated,
            evicted_tokens=pool.cache.evictions * pool.page_size,
            retractions=scheduler.retractions,
            verify_count=totals.verify_count,
            proposed_drafts=totals.proposed,
            accepted_drafts=totals.accepted,
            waiting_tokens=scheduler.waiting_tokens + sum(len(seq.tokens) for seq in self._grammars.waiting),
            prefilled_tokens=self._prefilled,
            prefill_backlog=sum(seq.pending for seq in scheduler.running if not seq.decoding),
        )
        if self.info.config.algorithm.speculates:
            load.decode_seconds = self.runner.decode_times.spent_seconds
            load.plain_decode_seconds = self.runner.decode_times.plain_seconds
        if self.prompt_cache:
            load.disk_bytes = self.prompt_cache.folder.used
            load.pending_disk_writes = self.prompt_cache.writer.pending
            load.dropped_disk_writes = self.prompt_cache.writer.dropped
        return load

    def _settle(self, leave: int) -> None:
        """Settle the oldest launched steps, until only `leave` are left."""
        while len(self._launched) > leave:
            plan, launch = self._launched.popleft()
            self.runner.settle(launch, self._processors)
            for scheduled in plan:
                seq = scheduled.seq
                if seq in self._processors:  # else the sequence ended after this step was launched
                    self.scheduler.pool.commit(seq.lease, seq.tokens, seq.computed, trim=not seq.in_flight)
                    self._report(seq)

    def _report(self, seq: SequenceState) -> None:
        """Queue the sequence's new output, and forget the sequence if it has ended."""
        processor = self._processors[seq]
        if delta := processor.take_delta():
            self._deltas.append(delta)
            self._generated += len(delta.token_ids)
            if self.hand_offs and delta.finish:
                delta.hand_off = self.hand_offs.conclude(seq, completed=delta.finish.reason == "length")
        if processor.finish:
            del self._seqs[seq.request.rid]
            del self._processors[seq]
            if seq in self._grammars.waiting:
                self._grammars.remove(seq)
            else:
                self.scheduler.remove(seq)
            self.runner.release(seq)

    def _collect_grammars(self) -> None:
        """Schedule the sequences whose grammars have compiled, and report those whose grammars have failed."""
        for processor in self._grammars.collect():
            if processor.finish:
                self._report(processor.seq)
            else:
                self.scheduler.add(processor.seq)
