"""Joins a runner to its page pool, its scheduler and its connections to other processes."""

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from tercel.cache.keys import KeyScheme
from tercel.cache.pool import PagePool
from tercel.core.config import EngineConfig
from tercel.core.info import EngineInfo
from tercel.engine.loop import EngineLoop
from tercel.runner.base import AnyLaunch, Runner
from tercel.scheduling.prompt_cache import PromptCache
from tercel.scheduling.scheduler import Scheduler
from tercel.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tercel.cache.publisher import EventPublisher


def build_loop(
    info: EngineInfo, tokenizer: Tokenizer, runner: Runner[AnyLaunch], dp_rank: int = 0
) -> EngineLoop[AnyLaunch]:
    config = info.config
    keys = KeyScheme(info.key_lookahead)
    with ExitStack() as on_failure:
        publisher = _open_publisher(config, keys, dp_rank)
        if publisher:
            on_failure.callback(publisher.close)
            info = replace(info, kv_events=publisher.describe())
        journal = publisher.journal if publisher else None
        pool = PagePool(runner.target.store.shape, keys, reuse=not config.disable_radix_cache, journal=journal)
        hand_offs = None
        if config.disaggregation_mode != "null":
            from tercel.disaggregation.hand_offs import HandOffs

            hand_offs = HandOffs(info, pool, runner.stores, runner.catch_up)
            on_failure.callback(hand_offs.close)
        prompt_cache = PromptCache(info, pool, runner.stores) if config.prompt_cache_dir else None
        on_failure.pop_all()
    connectors = [connector for connector in (hand_offs, prompt_cache) if connector]
    scheduler = Scheduler(config, pool, runner.draft_slots, runner.time_budget, connectors)
    return EngineLoop(info, tokenizer, scheduler, runner, publisher, hand_offs, prompt_cache)


def _open_publisher(config: EngineConfig, keys: KeyScheme, dp_rank: int) -> "EventPublisher | None":
    if config.kv_events_config is None:
        return None
    # Imported here, so that an engine that publishes nothing runs without msgspec and ZeroMQ.
    from tercel.cache.publisher import EventPublisher
    from tercel.core.events_config import read_events_config

    events = read_events_config(config.kv_events_config)
    return EventPublisher(events.for_rank(dp_rank), keys, config.page_size, dp_rank) if events else None
