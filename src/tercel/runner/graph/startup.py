"""From flags to a runner on a GPU: load, capture the graphs, and give the pool what is left."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tercel.backends.base import as_backend
from tercel.backends.cuda.backend import CudaBackend, on_device
from tercel.backends.cuda.device import Gpu, Region, upload_ints
from tercel.backends.cuda.inbox import DRAFTS, Record
from tercel.backends.cuda.products import CANDIDATES
from tercel.cache.groups import CacheGroup
from tercel.cache.shape import PoolShape
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.core.request import LogprobOptions
from tercel.core.step import MAX_TREE_NODES, Span, Step
from tercel.drafting.buckets import Bucket, list_buckets
from tercel.drafting.shape import DraftShape
from tercel.layers.dispatch import LocalDispatcher
from tercel.loader.memory import size_pool
from tercel.loader.placement import Placement
from tercel.runner.graph.logprobs import Logprobs
from tercel.runner.graph.packing import Inbox
from tercel.runner.graph.prefill import SCORED_AT_ONCE, run_prefill
from tercel.runner.graph.round import Round
from tercel.runner.graph.runner import GraphRunner
from tercel.runner.loading import Models, load_models


class _DeviceDispatcher(LocalDispatcher):
    def run(self, x: Any, choices: Any, total: int, compute: Callable[[Any, Any, Any], Any]) -> Any:
        pairs = torch.arange(choices.numel(), dtype=torch.int32, device=x.device)
        return compute(x, pairs // choices.shape[1], choices.flatten())


class _DevicePlacement(Placement):
    target_experts = draft_experts = _DeviceDispatcher()

    def size_pool(self, config: EngineConfig, groups: Sequence[CacheGroup], weight_bytes: int) -> PoolShape:
        """A single page, until the graphs have taken their memory."""
        return PoolShape.for_tokens(config.page_size, groups, config)


def start_graph_runner(config: EngineConfig, progress: bool) -> tuple[Models, GraphRunner]:
    backend = CudaBackend(Gpu(), config.threads, cublas=config.cuda_matmul == "fastest")
    try:
        models = load_models(config, _DevicePlacement(as_backend(backend)), progress)
        return models, _build_runner(models, backend.device)
    except torch.OutOfMemoryError as error:
        advice = "try --quantization int8, or lower --max-running-requests or --chunked-prefill-size"
        raise LoadError(f"too little GPU memory; {advice}. {str(error).splitlines()[0]}") from None


def _build_runner(models: Models, device: Gpu) -> GraphRunner:
    config = models.config
    shape = DraftShape.from_config(config)
    buckets = list_buckets(shape, config.speculative_algorithm, config.speculative_adaptive)
    seconds, free_bytes = _rehearse(Round(models, models.allocate(models.pool_shape), shape, buckets), buckets, config)
    device.release_cache()
    executors = models.allocate(size_pool(config, models.pool_shape.groups, free_bytes, weight_bytes=0))
    round_ = Round(models, executors, shape, buckets)
    return GraphRunner(config, round_, _capture(round_, buckets, config), seconds)


def _rehearse(round_: Round, buckets: Sequence[Bucket], config: EngineConfig) -> tuple[dict[Bucket, float], int]:
    """Return what each graph costs, and the memory that is free while the graphs and a prefill hold theirs.

    A graph holds the pool's address, so these graphs, over a single page, are captured again over the real pool.
    """
    graphs = _capture(round_, buckets, config)
    seconds = {bucket: _time(round_, bucket, graphs[bucket]) for bucket in buckets}
    _warm_up_prefill(round_, config.chunked_prefill_size)
    return seconds, round_.backend.device.free_memory()


def _capture(round_: Round, buckets: Sequence[Bucket], config: EngineConfig) -> dict[Bucket, Region]:
    padding = Inbox(config.max_running_requests)  # so that warming up writes nothing
    padding.send(round_.backend.device, round_.inbox)
    regions: list[Region] = [partial(round_.run, bucket) for bucket in buckets]
    replays = regions if config.disable_cuda_graph else round_.backend.device.capture(regions)
    return dict(zip(buckets, replays, strict=True))


def _time(round_: Round, bucket: Bucket, graph: Region) -> float:
    """Every request has a full tree, no context, and only page 0. Their tokens differ, so that experts wake."""
    inbox = Inbox(bucket.requests)
    size = bucket.size
    vocabulary = round_.target.vocab_size
    leased = 2 * MAX_TREE_NODES
    nodes = size.rows - 1
    pages = inbox.add_page_tables([[0] * -(-leased // round_.page_size)] * round_.groups)
    for lane in range(bucket.requests):
        root, *tokens = (token % vocabulary for token in range(lane * size.rows, (lane + 1) * size.rows))
        tree = inbox.add_list(tokens + [0] * nodes)
        inbox.add(Record(lane, 0, root, leased, pages, DRAFTS.value if size.passes else nodes, tree))
    inbox.send(round_.backend.device, round_.inbox)
    return min(round_.backend.device.timed(graph)() for _ in range(3))


def _warm_up_prefill(round_: Round, chunk: int) -> None:
    """Compile and tune now, and let PyTorch's allocator take the memory that the largest pass needs."""
    device = round_.backend.device
    for rows in sorted({chunk, *(rows for rows in CANDIDATES if rows < chunk)}, reverse=True):
        span = Span([[0] * -(-rows // round_.page_size)] * round_.groups, rows, 0, rows, [0] * rows)
        scored = min(rows, SCORED_AT_ONCE)
        logits = round_.target.project(run_prefill(round_, Step([span], range(scored)), [[0] * rows]))
        Logprobs(
            device, on_device(logits), upload_ints(device, [0] * scored), [LogprobOptions(1)] * scored, [1.0] * scored
        )
