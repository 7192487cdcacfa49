"""From flags to a running engine loop."""

import logging
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

from tercel.backends import Unsupported, create_backend, cuda_installed, gpu_likely
from tercel.cache.pool import PagePool
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.core.info import EngineInfo
from tercel.drafting.base import Drafter
from tercel.drafting.costs import Clock, measure_costs
from tercel.drafting.lookup import GrammarDrafter, LookupDrafter
from tercel.drafting.model_drafter import ModelDrafter
from tercel.drafting.planner import Planner
from tercel.drafting.shape import DraftShape
from tercel.drafting.speculator import Speculator
from tercel.engine.loading import Models, load_models
from tercel.engine.loop import EngineLoop, Launcher
from tercel.engine.messages import Loop
from tercel.loader.placement import Placement
from tercel.models.base import Model
from tercel.runner.eager import Runner
from tercel.scheduling.scheduler import Scheduler
from tercel.text.tokenizer import Tokenizer


def start_engine(config: EngineConfig, progress: bool = False) -> Loop:
    if config.dp_size > 1:
        raise LoadError("--dp-size is not supported here: only `tercel serve` starts replicas")
    DraftShape.from_config(config)  # a bad flag should not wait for the weights
    if config.kv_events_config is not None:
        from tercel.core.events_config import read_events_config

        read_events_config(config.kv_events_config)
    config = choose_device(config, progress)
    if config.ranks == 1 and config.device == "cuda":
        from tercel.runner.graph.startup import start_cuda

        return start_cuda(config, progress)
    if config.ranks == 1:
        return start_loop(load_models(config, Placement(create_backend(config.device, config.threads)), progress))
    try:
        from tercel.engine.ranks import start_group
    except ModuleNotFoundError as error:
        raise LoadError("several ranks need PyTorch: install Tercel with its `torch` extra") from error
    return start_group(config, progress)


def choose_device(config: EngineConfig, progress: bool) -> EngineConfig:
    if config.device == "cuda" or (config.device == "auto" and gpu_likely()):
        if not cuda_installed():
            raise LoadError("--device cuda needs PyTorch and Triton: install Tercel with its `cuda` extra")
        from tercel.runner.graph.support import check_support

        try:
            check_support(config, progress)
            return replace(config, device="cuda")
        except Unsupported as error:
            if config.device == "cuda":
                raise
            logging.getLogger("tercel").warning("Running on the CPU, because %s", error)
    return replace(config, device="cpu") if config.device == "auto" else config


def start_loop(models: Models, observer: Drafter | None = None, dp_rank: int = 0) -> EngineLoop:
    """An `observer` is a drafter that only watches, as training does to collect hidden states."""
    config = models.info.config
    clock = time.perf_counter
    shape = DraftShape.from_config(config)
    drafter = models.draft.make_drafter(shape, config.page_size, clock) if models.draft else observer
    return assemble(models.info, models.tokenizer, models.target, models.weight_bytes, drafter, shape, clock, dp_rank)


def assemble(
    info: EngineInfo,
    tokenizer: Tokenizer,
    model: Model,
    weight_bytes: int,
    drafter: Drafter | None,
    shape: DraftShape,
    clock: Clock,
    dp_rank: int = 0,
) -> EngineLoop:
    """Join loaded models into a loop."""
    config = info.config
    drafters: Sequence[Drafter] = [drafter] if drafter else []
    planner = None
    if config.speculative_algorithm != "NONE":
        # With a fixed shape, a draft model is measured alone.
        if config.speculative_adaptive or drafter is None:
            drafters = [GrammarDrafter(), LookupDrafter(), *drafters]
        if config.speculative_adaptive:
            planner = Planner(shape, measure_costs(model, config.page_size, weight_bytes, clock))
    speculator = Speculator(drafters, shape, planner, clock)
    pages = info.max_total_tokens // config.page_size
    pool = PagePool(pages, config.page_size, speculator.needs.keys, reuse=not config.disable_radix_cache)
    draft_slots = 0 if config.speculative_algorithm == "NONE" else speculator.draft_slots
    runner = Runner(model, speculator, pool, clock)
    modelled = drafter if isinstance(drafter, ModelDrafter) else None
    models = [model, modelled.model] if modelled else [model]
    return make_loop(info, tokenizer, pool, runner, draft_slots, models, modelled, dp_rank)


def make_loop(
    info: EngineInfo,
    tokenizer: Tokenizer,
    pool: PagePool,
    runner: Launcher,
    draft_slots: int,
    models: Sequence[Model],
    drafter: ModelDrafter | None = None,
    dp_rank: int = 0,
) -> EngineLoop:
    """`models` have KV in the pool's pages. A `drafter` may have fallen behind in writing its part."""
    config = info.config
    info.key_lookahead = pool.keys.lookahead
    scheduler = Scheduler(
        pool,
        config.max_running_requests,
        chunk_size=config.chunked_prefill_size if config.chunked_prefill_size > 0 else sys.maxsize,
        conservativeness=config.schedule_conservativeness,
        draft_slots=draft_slots,
    )
    loop = EngineLoop(info, tokenizer, scheduler, runner)
    if config.kv_events_config is not None:
        from tercel.cache.publisher import EventPublisher
        from tercel.core.events_config import read_events_config

        if events := read_events_config(config.kv_events_config):
            loop.publisher = EventPublisher(events.for_rank(dp_rank), pool, dp_rank)
            info.kv_events = loop.publisher.describe()
    if config.disaggregation_mode != "null":
        from tercel.disaggregation.hand_offs import HandOffs

        loop.hand_offs = HandOffs(info, scheduler, models, drafter)
    return loop
