"""The engine loop: take requests, plan a step, launch it, settle it."""

import secrets
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from tercel.core.errors import RequestError
from tercel.core.info import EngineInfo
from tercel.core.output import Delta, Finish, Load, SpeculationStats
from tercel.core.request import GrammarSpec, Request
from tercel.runner.output_processor import Completion
from tercel.models.base import Model
from tercel.sampling.grammar import Grammar, GrammarCompiler
from tercel.scheduling.sequence import Job, Work
from tercel.scheduling.scheduler import Scheduler
from tercel.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tercel.cache.publisher import EventPublisher
    from tercel.disaggregation.hand_offs import HandOffs

_GRAMMAR_WAIT = 0.01  # seconds that a step with nothing else to do waits for a grammar
_TRANSFER_WAIT = 0.005  # or for a transfer


class Launcher(Protocol):
    """A runner. What `launch` returns has a `depth`: how many steps may be unsettled while the next is planned."""

    totals: SpeculationStats

    @property
    def model(self) -> Model: ...
    def launch(self, plan: Sequence[Work], completions: Mapping[Job, Completion]) -> Any: ...
    def settle(self, launch: Any, completions: Mapping[Job, Completion], /) -> None: ...
    def release(self, job: Job) -> None: ...


class EngineLoop:
    """Not thread-safe: one caller at a time."""

    def __init__(self, info: EngineInfo, tokenizer: Tokenizer, scheduler: Scheduler, runner: Launcher) -> None:
        self.info, self.tokenizer, self.scheduler, self.runner = info, tokenizer, scheduler, runner
        self.publisher: EventPublisher | None = None
        self.hand_offs: HandOffs | None = None  # in a prefill or decode worker
        self._jobs: dict[str, Job] = {}
        self._completions: dict[Job, Completion] = {}
        self._compiling: dict[Job, Future[Grammar]] = {}
        self._grammar_thread = ThreadPoolExecutor(1, "grammar")
        self._launched: deque[tuple[list[Work], Any]] = deque()
        self._deltas: list[Delta] = []
        self._generated = 0

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._launched or self._deltas or self.scheduler.parked)

    def add(self, request: Request) -> None:
        self.info.check(request)
        if request.rid in self._jobs:
            raise RequestError(f"a request with the id {request.rid!r} is already running")
        params = request.sampling
        job = Job(
            request,
            seed=secrets.randbits(64) if params.sampling_seed is None else params.sampling_seed,
            max_length=self.info.room if params.max_new_tokens is None else len(request.prompt) + params.max_new_tokens,
            tokens=list(request.prompt),
        )
        self._completions[job] = Completion(job, self.info, self.runner.model.backend, self.tokenizer)
        self._jobs[request.rid] = job
        if params.grammar:
            self._compiling[job] = self._grammar_thread.submit(self._compile, params.grammar)
        else:
            self.scheduler.waiting.append(job)

    def abort(self, rid: str) -> None:
        if job := self._jobs.get(rid):
            self._completions[job].finish = Finish("abort")
            self._report(job)

    def step(self) -> list[Delta]:
        self._collect_grammars()
        if self.hand_offs:
            self.hand_offs.collect()
        if plan := self.scheduler.plan():
            for work in plan:
                self._completions[work.job].note_scheduled()
            launch = self.runner.launch(plan, self._completions)
            self._launched.append((plan, launch))
            self._settle(leave=launch.depth)
        elif self._launched:
            self._settle(leave=0)
        elif self._compiling:
            wait(self._compiling.values(), _GRAMMAR_WAIT, FIRST_COMPLETED)
        elif self.hand_offs and self.hand_offs.busy and not self._deltas:
            self.hand_offs.transport.wait(_TRANSFER_WAIT)
        if self.publisher:  # before the deltas, so that a router knows of the pages by the time of a follow-up
            self.publisher.publish()
        deltas, self._deltas = self._deltas, []
        return deltas

    def flush_cache(self) -> bool:
        if self._jobs or self.scheduler.parked:
            return False
        self.scheduler.pool.flush()
        if self.publisher:
            self.publisher.publish()
        return True

    def close(self) -> None:
        """Release the ports."""
        if self.hand_offs:
            self.hand_offs.transport.close()
        if self.publisher:
            self.publisher.close()

    def load(self) -> Load:
        scheduler, pool, totals = self.scheduler, self.scheduler.pool, self.runner.totals
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._compiling),
            free_tokens=pool.free * pool.page_size,
            evictable_tokens=pool.evictable * pool.page_size,
            held_tokens=(pool.size - pool.available) * pool.page_size,
            generated_tokens=self._generated,
            evicted_tokens=pool.evictions * pool.page_size,
            retractions=scheduler.retractions,
            verify_count=totals.verify_count,
            proposed_drafts=totals.proposed,
            accepted_drafts=totals.accepted,
        )

    def _settle(self, leave: int) -> None:
        while len(self._launched) > leave:
            plan, launch = self._launched.popleft()
            self.runner.settle(launch, self._completions)
            for work in plan:
                if work.job in self._completions:  # else it ended after this step was launched
                    self._report(work.job)

    def _report(self, job: Job) -> None:
        completion = self._completions[job]
        if delta := completion.take_delta():
            self._deltas.append(delta)
            self._generated += len(delta.token_ids)
            if self.hand_offs and delta.finish:
                delta.hand_off = self.hand_offs.conclude(job, completed=delta.finish.reason == "length")
        if completion.finish:
            del self._jobs[job.request.rid], self._completions[job]
            if compiling := self._compiling.pop(job, None):
                compiling.cancel()
            else:
                self.scheduler.remove(job)
            self.runner.release(job)

    def _collect_grammars(self) -> None:
        for job, future in [entry for entry in self._compiling.items() if entry[1].done()]:
            try:
                self._completions[job].sampler.grammar = future.result()
            except RequestError as error:
                self._completions[job].fail(error)
                self._report(job)
            else:
                del self._compiling[job]
                self.scheduler.waiting.append(job)

    def _compile(self, spec: GrammarSpec) -> Grammar:
        return self._compiler.compile(spec)

    @cached_property
    def _compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer.to_json(), self.info.vocab_size, self.info.eos_token_ids)
