"""The router's own Prometheus series."""

from collections.abc import Callable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from tercel.fleet.members import Fleet
from tercel.fleet.policy import WorkerCache

_PREFIX = "tercel:router_"
_PER_CACHE: dict[str, tuple[str, Callable[[WorkerCache], float]]] = {
    "open_requests": ("Sequences sent here that have not ended.", lambda cache: cache.requests),
    "indexed_blocks": ("Blocks in the index.", lambda cache: len(cache.indexer.index.hashes)),
    "index_degraded": ("1 if the index may lack cached blocks.", lambda cache: cache.indexer.state != "synced"),
    "overlap_drifting": (
        "1 while predictions keep differing from cached_tokens.",
        lambda cache: cache.indexer.drifting,
    ),
    "resyncs_total": ("Times that the index was rebuilt.", lambda cache: cache.indexer.resyncs),
    "predicted_tokens_total": ("Overlap that the router predicted.", lambda cache: cache.indexer.predicted_tokens),
    "cached_tokens_total": ("Overlap that the worker reported.", lambda cache: cache.indexer.reported_tokens),
}


class FleetMetrics:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        workers = self._fleet.workers
        caches = [([url, str(cache.dp_rank)], cache) for url, worker in workers.items() for cache in worker.caches]
        ready = GaugeMetricFamily(_PREFIX + "worker_ready", "1 if the worker gets requests.", labels=["worker"])
        for url, worker in workers.items():
            ready.add_metric([url], self._fleet.problem(worker) is None)
        retries = CounterMetricFamily(_PREFIX + "failovers", "What followed a worker's failure.", labels=["outcome"])
        for outcome in ("retried", "continued", "failed"):
            retries.add_metric([outcome], self._fleet.retries[outcome])
        contradictions = CounterMetricFamily(
            _PREFIX + "contradictions", "Events at odds with the card or the index.", labels=["worker", "rank", "kind"]
        )
        for labels, cache in caches:
            for kind in ("layout", "unknown_parent", "unreadable"):
                contradictions.add_metric([*labels, kind], cache.indexer.contradictions[kind])
        yield from (ready, retries, contradictions)
        for name, (description, read) in _PER_CACHE.items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            metric = family(_PREFIX + name, description, labels=["worker", "rank"])
            for labels, cache in caches:
                metric.add_metric(labels, read(cache))
            yield metric
