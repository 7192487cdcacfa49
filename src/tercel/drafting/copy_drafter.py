"""The drafter of the target's int4 copy, which joins a running engine once the copy is made."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress

from tercel.backends.base import Tensor
from tercel.drafting.algorithms.self_draft import SelfDraft
from tercel.drafting.base import Drafter, DraftNeeds, Outcome
from tercel.drafting.choice import OWN_COPY, skip_on_failure
from tercel.drafting.costs import Clock, measure_costs
from tercel.drafting.model_drafter import ModelDrafter
from tercel.drafting.rounds import DraftRound
from tercel.drafting.shape import DraftShape
from tercel.drafting.spare_time import SpareTime, Stopped
from tercel.loader.int4_copy import Int4Copy
from tercel.models.base import Model
from tercel.models.executor import Executor

logger = logging.getLogger("tercel")


class CopyDrafter(Drafter):
    """Drafts with the int4 copy once that is made, and proposes nothing until then.

    Start-up waits while matrices come from the packed cache. A thread quantises the missing ones in spare time.
    """

    def __init__(self, copy: Int4Copy, target: Executor[Model], shape: DraftShape, clock: Clock) -> None:
        self.needs = DraftNeeds(shape.scratch_slots)
        self.drafter: ModelDrafter | None = None  # set once the copy is made and timed
        self._store = target.store
        self._shape = shape
        self._clock = clock
        self._made: SelfDraft | None = None  # until it is timed
        self._timing = threading.Lock()
        self._spare_time = SpareTime()
        self._start_may_go_on = threading.Event()
        self._thread = threading.Thread(target=self._make, args=(copy,), name="tercel-int4-copy", daemon=True)
        self._thread.start()
        try:
            self._start_may_go_on.wait()
            with self._timing:
                self._start_drafting()
        except BaseException:
            self.close()
            raise

    def begin_step(self) -> None:
        self._spare_time.begin_step()  # before the lock, so that the thread cannot start timing during the step
        with self._timing:
            self._start_drafting()

    def propose(self, round_: DraftRound) -> None:
        if self.drafter:
            self.drafter.propose(round_)

    def observe(self, outcomes: Sequence[Outcome], features: Tensor | None) -> None:
        self._spare_time.end_step()
        if self.drafter:
            self.drafter.observe(outcomes, features)

    def close(self) -> None:
        """Stop after the current matrix. The finished ones are in the packed cache, so the next start resumes."""
        self._spare_time.stop()
        self._thread.join()

    def _make(self, copy: Int4Copy) -> None:
        with skip_on_failure(OWN_COPY), suppress(Stopped):
            self._made = SelfDraft(copy.make(self._before_quantising), copy.weight_bytes)
            if self._start_may_go_on.is_set():
                logger.info("The model's int4 copy is made")
                with self._timing:
                    if self._spare_time.is_idle():  # otherwise the next `begin_step` does this
                        self._start_drafting()
        self._start_may_go_on.set()

    def _before_quantising(self) -> None:
        self._start_may_go_on.set()
        self._spare_time.wait()

    def _start_drafting(self) -> None:
        """If the copy has just been made, time it and build its drafter. Timing uses its own store, not the pool."""
        if draft := self._made:
            self._made = None
            with skip_on_failure(OWN_COPY):
                alone = Executor.alone(draft.model, pages=1, page_size=self._store.shape.page_size)
                costs = measure_costs(alone, draft.weight_bytes, self._clock)
                self.drafter = ModelDrafter(draft, Executor(draft.model, self._store), self._shape, costs, self._clock)
