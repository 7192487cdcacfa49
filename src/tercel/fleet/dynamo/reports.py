"""What the router hears from each data-parallel rank: the changes of its cache, and its load."""

from collections.abc import Callable

from dynamo.llm import KvEventPublisher, WorkerMetricsPublisher
from dynamo.runtime import Endpoint

from tercel.core.events_config import read_events_config
from tercel.core.info import EngineInfo
from tercel.core.output import Load
from tercel.fleet.card import read_sources
from tercel.server.service import Service


def forward_events(endpoint: Endpoint, info: EngineInfo) -> list[KvEventPublisher]:
    """Start a publisher for each data-parallel rank, which passes the engine's KV events on to Dynamo.

    A publisher recognises bigram blocks by their pairs of tokens. Its local indexer lets a restarted frontend catch up.
    """
    events = read_events_config(info.config.kv_events_config or "")
    if not events:
        return []
    if info.kv_events:  # over TCP, where the ports may have been chosen at start-up
        sources = [source.endpoint for source in read_sources("127.0.0.1", info.kv_events)]
    else:
        sources = [events.for_rank(dp_rank).endpoint for dp_rank in range(info.config.attn_dp_size)]
    return [
        KvEventPublisher(
            endpoint,
            dp_rank=dp_rank,
            zmq_endpoint=source,
            zmq_topic=events.topic,
            kv_block_size=info.config.page_size,
            enable_local_indexer=True,
        )
        for dp_rank, source in enumerate(sources)
    ]


async def load_reporter(endpoint: Endpoint, service: Service) -> Callable[[Load], None]:
    """A function that reports each `Load` to Dynamo and to the metrics.

    Only held blocks count: a cache that is merely full must not make the frontend shed load.
    """
    publishers = [WorkerMetricsPublisher() for _ in range(service.info.config.attn_dp_size)]
    for publisher in publishers:
        await publisher.create_endpoint(endpoint)

    def report(load: Load) -> None:
        service.metrics.observe_load(load)
        for dp_rank, own in enumerate(load.ranks or [load]):
            publishers[dp_rank].publish(dp_rank, kv_used_blocks=own.held_tokens // service.info.config.page_size)

    report(service.engine_client.tracker.load)
    return report
