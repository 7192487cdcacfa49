"""Decides who runs in the next step, on plain integers."""

from collections import deque
from collections.abc import Callable

from tercel.cache.pool import Lease, PagePool
from tercel.core.errors import InvariantError
from tercel.scheduling.sequence import Job, Work

RESERVED_SHARE = 0.5  # of a request's remaining output, since most stop well before their limit
LONGEST_RESERVATION = 4096


class Scheduler:
    """First come, first served. Under pressure the cache is evicted, then trees shrink, then the newest retracts."""

    def __init__(
        self, pool: PagePool, max_running: int, chunk_size: int, conservativeness: float, draft_window: int
    ) -> None:
        self.pool = pool
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.parked: set[Lease] = set()  # of jobs that have ended; each is released within a deadline
        self.on_first_admission: Callable[[Job], None] = lambda job: None  # may set `job.fetch`
        self.retractions = 0
        self._max_running = max_running
        self._chunk_size = chunk_size
        self._share = min(RESERVED_SHARE * conservativeness, 1.0)
        self._draft_window = draft_window

    def plan(self) -> list[Work]:
        """An empty plan may only mean that the step in flight has to be settled first."""
        plan, budget = [], self._chunk_size
        for job in self.running:
            if job.decoding:
                if job.remaining > 1 or not job.ahead:  # else the step in flight ends it
                    plan.append(Work(job, run=1))
            elif budget and not job.fetch:
                plan.append(Work(job, run=min(job.pending, budget)))
                budget -= plan[-1].run
        while budget and (admitted := self._admit_next()):
            if not admitted.fetch:
                plan.append(Work(admitted, run=min(admitted.pending, budget)))
                budget -= plan[-1].run
        while not self._lease(plan):
            if any(job.ahead for job in self.running):
                return []
            victim = self._retract()
            plan = [work for work in plan if work.job is not victim]
        return plan

    def remove(self, job: Job) -> None:
        if job in self.running:
            self.running.remove(job)
            self._release(job)
        else:
            self.waiting.remove(job)

    def park(self, job: Job) -> Lease:
        """Take over the job's pages, so that they outlive it."""
        lease, job.lease = job.lease, Lease(job.lease.page_size, job.lease.salt)
        self.parked.add(lease)
        return lease

    def unpark(self, lease: Lease) -> None:
        self.parked.remove(lease)
        self.pool.close(lease)

    def _release(self, job: Job) -> None:
        if job.fetch:
            job.fetch.end()
        self.pool.close(job.lease)

    def _lease(self, plan: list[Work]) -> bool:
        """Lease the runs, with the largest windows that fit."""
        window = self._draft_window
        while True:
            for work in plan:
                work.window = self._window_of(work.job, window)
            if self.pool.extend([(work.job.lease, work.end) for work in plan]):
                return True
            if window == 0:
                return False
            window //= 2

    @staticmethod
    def _window_of(job: Job, window: int) -> int:
        return window if job.decoding and job.request.speculate and job.remaining > 1 else 0

    def _retract(self) -> Job:
        """Its whole pages stay in the cache, so it may resume with little to recompute."""
        if len(self.running) == 1 and not self.parked:
            raise InvariantError("a request that was accepted does not fit in the KV pool alone")
        job = self.running.pop()
        self._release(job)
        job.computed = 0
        job.retractions += 1
        self.retractions += 1
        self.waiting.appendleft(job)
        return job

    def _admit_next(self) -> Job | None:
        if not self.waiting or len(self.running) >= self._max_running:
            return None
        job = self.waiting[0]
        job.lease = self.pool.open(job.tokens, job.reusable, job.request.cache_salt)
        reserved = sum(self._reservation(other) for other in (*self.running, job))
        if (self.running or self.parked) and (reserved > self.pool.available or self._about_to_be_cached(job)):
            self.pool.close(job.lease)
            return None
        job.computed = job.lease.length
        if job.cached_tokens is None:
            job.cached_tokens = job.computed
            self.on_first_admission(job)
        self.running.append(self.waiting.popleft())
        return job

    def _reservation(self, job: Job) -> int:
        expected = len(job.tokens) + int(self._share * min(job.remaining, LONGEST_RESERVATION))
        return self.pool.pages_for(expected) - len(job.lease.pages)

    def _about_to_be_cached(self, job: Job) -> bool:
        """Waiting for a twin's prefill beats repeating it, as the choices of one request would."""
        pool, page = self.pool, len(job.lease.pages)
        if not pool.reuse or page >= pool.keys.whole_pages(job.reusable, pool.page_size):
            return False
        prefix = pool.keys.page_key(job.tokens, 0, (page + 1) * pool.page_size)
        return any(
            not other.decoding
            and other.request.cache_salt == job.request.cache_salt
            and tuple(other.tokens[: len(prefix)]) == prefix
            for other in self.running
        )
