"""The router's own Prometheus series."""

from collections.abc import Callable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from tercel.fleet.members import Fleet
from tercel.fleet.policy import Rank

_PREFIX = "tercel:router_"
_PER_CACHE: dict[str, tuple[str, Callable[[Rank], float]]] = {
    "open_requests": ("Sequences sent here that have not ended.", lambda rank: rank.requests),
    "indexed_blocks": ("Blocks in the index.", lambda rank: len(rank.mirror.index.hashes)),
    "index_degraded": ("1 if the index may lack cached blocks.", lambda rank: rank.mirror.state != "synced"),
    "overlap_drifting": ("1 while predictions keep differing from cached_tokens.", lambda rank: rank.mirror.drifting),
    "resyncs_total": ("Times that the index was rebuilt.", lambda rank: rank.mirror.resyncs),
    "predicted_tokens_total": ("Overlap that the router predicted.", lambda rank: rank.mirror.predicted_tokens),
    "cached_tokens_total": ("Overlap that the worker reported.", lambda rank: rank.mirror.reported_tokens),
}


class FleetMetrics:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        workers = self._fleet.workers
        ranks = [([url, str(rank.number)], rank) for url, worker in workers.items() for rank in worker.ranks]
        ready = GaugeMetricFamily(_PREFIX + "worker_ready", "1 if the worker gets requests.", labels=["worker"])
        for url, worker in workers.items():
            ready.add_metric([url], self._fleet.problem(worker) is None)
        retries = CounterMetricFamily(_PREFIX + "failovers", "What followed a worker's failure.", labels=["outcome"])
        for outcome in ("retried", "continued", "failed"):
            retries.add_metric([outcome], self._fleet.retries[outcome])
        contradictions = CounterMetricFamily(
            _PREFIX + "contradictions", "Events at odds with the card or the index.", labels=["worker", "rank", "kind"]
        )
        for labels, rank in ranks:
            for kind in ("layout", "unknown_parent", "unreadable"):
                contradictions.add_metric([*labels, kind], rank.mirror.contradictions[kind])
        yield from (ready, retries, contradictions)
        for name, (description, read) in _PER_CACHE.items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            metric = family(_PREFIX + name, description, labels=["worker", "rank"])
            for labels, rank in ranks:
                metric.add_metric(labels, read(rank))
            yield metric
