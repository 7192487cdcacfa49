"""From the speculation flags to the host's speculator."""

from collections.abc import Sequence

from tercel.core.config import EngineConfig
from tercel.drafting.algorithms.base import Draft, LoadedDraft
from tercel.drafting.algorithms.dflash import BlockDraft
from tercel.drafting.base import Drafter
from tercel.drafting.block_drafter import BlockDrafter, measure_block_costs
from tercel.drafting.copy_drafter import CopyDrafter
from tercel.drafting.costs import Clock, measure_costs
from tercel.drafting.lookup import GrammarDrafter
from tercel.drafting.model_drafter import ModelDrafter
from tercel.drafting.planner import Planner
from tercel.drafting.recycling import RecyclingDrafter
from tercel.drafting.shape import DraftShape
from tercel.drafting.speculator import Speculator
from tercel.loader.int4_copy import Int4Copy
from tercel.models.base import Model
from tercel.models.executor import Executor


def build_drafter(config: EngineConfig, draft: LoadedDraft, executor: Executor[Model], clock: Clock) -> Drafter:
    """Time the draft model, and return its drafter."""
    shape = DraftShape.from_config(config)
    if isinstance(draft, BlockDraft):
        return BlockDrafter(draft, executor, shape, measure_block_costs(draft, executor.store, clock), clock)
    assert isinstance(draft, Draft)
    costs = measure_costs(executor, draft.weight_bytes, clock, draft.state_width)
    return ModelDrafter(draft, executor, shape, costs, clock)


def build_speculator(
    config: EngineConfig,
    target: Executor[Model],
    weight_bytes: int,
    drafters: Sequence[Drafter],
    clock: Clock,
    copy: Int4Copy | None = None,
) -> Speculator:
    """Time the target, and order the drafters: those without a model, then `drafters`, then the int4 `copy`."""
    shape = DraftShape.from_config(config)
    costs = measure_costs(target, weight_bytes, clock)
    if copy:  # after the timing, which the thread that makes the copy would disturb
        drafters = [*drafters, CopyDrafter(copy, target, shape, clock)]
    planner = None
    if config.algorithm.speculates:
        # With a fixed shape, a draft model drafts alone, so that its acceptance can be measured.
        if config.speculative_adaptive or not config.algorithm.has_model:
            drafters = [GrammarDrafter(), RecyclingDrafter(target.model.backend, config.shares_drafts), *drafters]
        if config.speculative_adaptive:
            planner = Planner(shape, costs)
    return Speculator(drafters, shape, costs, planner, clock)
