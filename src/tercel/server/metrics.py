"""Prometheus series under SGLang's names and labels."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from tercel.core.info import EngineInfo
from tercel.core.output import Delta, Load
from tercel.core.request import Request
from tercel.server.rates import Rates

_SECONDS = [round(scale * 10.0**power, 3) for power in range(-3, 3) for scale in (1, 2, 4, 6, 8)]
_TOKENS = [2**power for power in range(3, 19)]
_STREAMING = {False: "false", True: "true"}  # the values of the label is_streaming
_DISK_SOURCE = "storage_file"  # SGLang's cache_source for KV that was read from files

M = TypeVar("M", Counter, Histogram)


class Metrics:
    def __init__(self, info: EngineInfo, load: Load, model_name: str, is_router: bool = False) -> None:
        self.http_active = 0
        self._info = info
        role = info.config.disaggregation_mode
        self._labels = {"model_name": model_name, "engine_type": "unified" if role == "null" else role}
        self._whole = Rates(load)
        self._ranks = [Rates(rank) for rank in load.ranks]
        self._prompt_total = 0
        self._cached_total = 0
        self._transferred_total = 0
        self._registry = CollectorRegistry()
        self._http_requests = self._counter_family("http_requests", "HTTP requests.", "endpoint", "method")
        self._http_responses = self._counter_family(
            "http_responses", "HTTP responses.", "endpoint", "method", "status_code"
        )
        self._finished = self._counters("num_requests", "Requests that ended.")
        self._aborted = self._counter("num_aborted_requests", "Requests that were aborted.")
        self._prompt_tokens = self._counters("prompt_tokens", "Prompt tokens of requests that ended.")
        # A router reports its workers' output tokens instead (see `collect`), without `is_streaming`.
        self._output_tokens = None if is_router else self._counters("generation_tokens", "Output tokens.")
        cached = self._counter_family("cached_tokens", "Prompt tokens that were cached.", *self._labels, "cache_source")
        self._cached_in_memory = cached.labels(**self._labels, cache_source="device")
        self._cached_on_disk = cached.labels(**self._labels, cache_source=_DISK_SOURCE)
        self._first_token = self._histograms("time_to_first_token_seconds", "From arrival to the first token.")
        self._inter_token = self._histogram("inter_token_latency_seconds", "A step's time, shared among its tokens.")
        self._per_token = self._histogram("request_time_per_output_token_seconds", "A request's mean time per token.")
        self._latency = self._histograms("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queue_time = self._histogram("queue_time_seconds", "Waiting for admission.")
        self._prompt_length = self._histogram("prompt_tokens_histogram", "Prompt lengths.", _TOKENS)
        self._output_length = self._histogram("generation_tokens_histogram", "Output lengths.", _TOKENS)
        self._registry.register(self)

    @property
    def ranks(self) -> list[Rates]:
        """The rates of each data-parallel rank."""
        return self._ranks or [self._whole]

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def observe_http(self, endpoint: str, method: str, status: int) -> None:
        self._http_requests.labels(endpoint, method).inc()
        self._http_responses.labels(endpoint, method, status).inc()

    def observe_load(self, load: Load) -> None:
        self._whole.observe(load)
        for rates, rank in zip(self._ranks, load.ranks, strict=False):
            rates.observe(rank)

    def observer(self, requests: list[Request], streaming: bool) -> Callable[[Delta], None]:
        """A function to call with each delta of these requests, which arrive now."""
        arrived = time.monotonic()
        prompt_lengths = {request.rid: len(request.prompt) for request in requests}
        progress: dict[str, tuple[int, float, float]] = {}  # tokens so far, and the times of the first and the last

        def observe(delta: Delta) -> None:
            now = time.monotonic()
            new = len(delta.token_ids)
            count, first, last = progress.get(delta.rid, (0, now, now))
            if new and count:
                for _ in range(new):
                    self._inter_token.observe((now - last) / new)
            elif new:
                self._first_token[streaming].observe(now - arrived)
                self._queue_time.observe(delta.queue_seconds)
            if new:
                progress[delta.rid] = (count + new, first, now)
            if self._output_tokens is not None:
                self._output_tokens[streaming].inc(new)
            if delta.finish is not None:
                self._observe_finish(delta, prompt_lengths[delta.rid], count + new, streaming)
                self._latency[streaming].observe(now - arrived)
                if count + new > 1:
                    self._per_token.observe((now - first) / (count + new - 1))

        return observe

    def gauges(self, rates: Rates) -> dict[str, tuple[float, str]]:
        """Each gauge's value and description, for the whole engine or for one data-parallel rank."""
        info = self._info
        load = rates.load
        config = info.config
        tokens = info.max_total_tokens * max(len(load.ranks), 1)
        return {
            "num_running_reqs": (load.running, "Requests that hold KV."),
            "num_queue_reqs": (load.waiting, "Requests that wait."),
            "gen_throughput": (rates.throughput, "Recent output tokens per second."),
            "cache_hit_rate": (self._cached_total / max(self._prompt_total, 1), "Share of prompt tokens cached."),
            "token_usage": (load.held_tokens / tokens, "Share of the KV pool that requests hold."),
            "num_used_tokens": (load.held_tokens, "KV slots that requests hold."),
            "kv_used_tokens": (load.held_tokens, "KV slots that requests hold."),
            "kv_available_tokens": (load.free_tokens, "Free KV slots."),
            "kv_evictable_tokens": (load.evictable_tokens, "Cached KV slots that no request holds."),
            "max_total_num_tokens": (tokens, "Slots in the KV pool."),
            "page_size": (config.page_size, "Slots in a page."),
            "num_pages": (tokens // config.page_size, "Pages in the KV pool."),
            "context_len": (info.context_length, "The most tokens in one request."),
            "spec_accept_length": (rates.accept_length, "Recent tokens per target pass."),
            "spec_accept_rate": (rates.accept_rate, "Recent share of drafts accepted."),
            "spec_estimated_speedup": (rates.speedup, "Recent decoding speed over the estimate for plain decoding."),
            "spec_num_steps": (config.speculative_num_steps or 0, "The most draft passes in a round."),
            "spec_num_draft_tokens": (config.speculative_num_draft_tokens or 0, "The most rows verified per request."),
            "prompt_cache_disk_bytes": (load.disk_bytes, "The size of --prompt-cache-dir."),
            "prompt_cache_pending_writes": (load.pending_disk_writes, "Files yet to be written there."),
            "http_requests_active": (self.http_active, "HTTP requests in progress."),
        }

    def collect(self) -> Iterator[Metric]:
        """The gauges and running totals. Prometheus's registry calls this on each scrape."""
        load = self._whole.load
        totals = {
            "transferred_tokens": (self._transferred_total, "Prompt tokens whose KV came from a prefill worker."),
            "evicted_tokens": (load.evicted_tokens, "Cached KV slots evicted."),
            "num_retracted_requests": (load.retractions, "Retractions."),
            "spec_verify_calls": (load.verify_count, "Target passes after prefill, per request."),
            "spec_proposed_drafts": (load.proposed_drafts, "Draft tokens verified."),
            "spec_accepted_drafts": (load.accepted_drafts, "Draft tokens accepted."),
            "prompt_cache_dropped_writes": (load.dropped_disk_writes, "Files that a full or slow disk did not take."),
        }
        if self._output_tokens is None:
            totals["generation_tokens"] = (load.generated_tokens, "Output tokens.")
        scheduler_labels = self._labels | {"tp_rank": "0", "pp_rank": "0", "moe_ep_rank": "0"}
        for family, values in ((GaugeMetricFamily, self.gauges(self._whole)), (CounterMetricFamily, totals)):
            for name, (value, description) in values.items():
                labels = self._labels if name in ("generation_tokens", "spec_verify_calls") else scheduler_labels
                metric = family(f"sglang:{name}", description, labels=list(labels))
                metric.add_metric(list(labels.values()), value)
                yield metric

    def _observe_finish(self, delta: Delta, prompt: int, output: int, streaming: bool) -> None:
        self._finished[streaming].inc()
        if delta.finish is not None and delta.finish.reason == "abort":
            self._aborted.inc()
        self._prompt_total += prompt
        self._cached_total += delta.cached_tokens
        self._transferred_total += delta.transferred_tokens
        self._prompt_tokens[streaming].inc(prompt)
        disk_tokens = min(delta.disk_tokens, delta.cached_tokens)  # a counter raises on a negative increment
        self._cached_in_memory.inc(delta.cached_tokens - disk_tokens)
        self._cached_on_disk.inc(disk_tokens)
        self._prompt_length.observe(prompt)
        self._output_length.observe(output)

    def _counter_family(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"sglang:{name}", description, labels, registry=self._registry)

    def _counter(self, name: str, description: str) -> Counter:
        return self._counter_family(name, description, *self._labels).labels(**self._labels)

    def _histogram(self, name: str, description: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
        family = Histogram(f"sglang:{name}", description, self._labels, registry=self._registry, buckets=buckets)
        return family.labels(**self._labels)

    def _histograms(self, name: str, description: str) -> dict[bool, Histogram]:
        """A histogram of seconds for each value of `is_streaming`."""
        labels = [*self._labels, "is_streaming"]
        family = Histogram(f"sglang:{name}", description, labels, registry=self._registry, buckets=_SECONDS)
        return self._by_streaming(family)

    def _counters(self, name: str, description: str) -> dict[bool, Counter]:
        """A counter for each value of `is_streaming`."""
        return self._by_streaming(self._counter_family(name, description, *self._labels, "is_streaming"))

    def _by_streaming(self, family: M) -> dict[bool, M]:
        """The family's series for calls that stream, and for those that do not."""
        return {flag: family.labels(**self._labels, is_streaming=label) for flag, label in _STREAMING.items()}
