"""From flags to a loop on a GPU: load, capture the graphs, and give the pool what is left."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tercel.backends.cuda.backend import CudaBackend
from tercel.backends.cuda.device import Gpu, Region, upload_ints
from tercel.backends.cuda.inbox import DRAFTS, Record
from tercel.backends.cuda.products import CANDIDATES
from tercel.cache.pool import PagePool
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.core.request import LogprobOptions
from tercel.core.step import MAX_TREE_NODES, Span, Step
from tercel.drafting.buckets import Bucket, list_buckets
from tercel.drafting.shape import DraftShape
from tercel.engine.loading import Models, load_models
from tercel.engine.loop import EngineLoop
from tercel.engine.startup import make_loop
from tercel.loader.memory import pool_pages
from tercel.loader.placement import Placement
from tercel.models.experts import LocalDispatcher
from tercel.runner.graph.logprobs import Logprobs
from tercel.runner.graph.packing import Inbox
from tercel.runner.graph.prefill import SCORED_AT_ONCE, run_prefill
from tercel.runner.graph.round import Round
from tercel.runner.graph.runner import CudaRunner


class _DeviceDispatcher(LocalDispatcher):
    def run(self, x: Any, choices: Any, total: int, compute: Callable[[Any, Any, Any], Any]) -> Any:
        pairs = torch.arange(choices.numel(), dtype=torch.int32, device=x.device)
        return compute(x, pairs // choices.shape[1], choices.flatten())


class _DevicePlacement(Placement):
    target_experts = draft_experts = _DeviceDispatcher()

    def pool_pages(self, config: EngineConfig, context_length: int, weight_bytes: int, kv_bytes_per_token: int) -> int:
        return 1  # until the graphs have taken their memory


def start_cuda(config: EngineConfig, progress: bool) -> EngineLoop:
    backend = CudaBackend(Gpu(), config.threads, cublas=config.cuda_matmul == "fastest")
    try:
        return _start(load_models(config, _DevicePlacement(backend), progress), config.max_total_tokens)
    except torch.OutOfMemoryError as error:
        advice = "try --quantization int8, or lower --max-running-requests or --chunked-prefill-size"
        raise LoadError(f"too little GPU memory; {advice}. {str(error).splitlines()[0]}") from None


def _start(models: Models, asked_tokens: int | None) -> EngineLoop:
    info = models.info
    config = replace(models.info.config, max_total_tokens=asked_tokens)
    shape = DraftShape.from_config(config)
    buckets = list_buckets(shape, config.speculative_algorithm, config.speculative_adaptive)
    round_ = Round(models, shape, buckets)
    device = round_.backend.device
    stores = [model for model in (round_.target, round_.draft) if model]

    # A graph holds the pool's address, so a first capture, over a single page, only shows what memory it leaves.
    graphs = _capture(round_, buckets, config)
    seconds = {bucket: _time(round_, bucket, graphs[bucket]) for bucket in buckets}
    _warm_up_prefill(round_, config.chunked_prefill_size)
    kv_bytes = sum(model.kv_bytes_per_token for model in stores)
    pages = pool_pages(config, info.context_length, device.free_memory(), 0, kv_bytes)
    del graphs
    device.release_cache()
    for model in stores:
        model.allocate_kv(pages, config.page_size)
    graphs = _capture(round_, buckets, config)

    info.max_total_tokens = pages * config.page_size
    info.config = replace(config, max_total_tokens=info.max_total_tokens)
    pool = PagePool(pages, config.page_size, round_.needs.keys, reuse=not config.disable_radix_cache)
    draft_slots = max(bucket.size.draft_slots for bucket in buckets)
    runner = CudaRunner(info.config, round_, graphs, seconds, pool)
    return make_loop(info, models.tokenizer, pool, runner, draft_slots, stores)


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
    pages = inbox.add_list([0] * -(-leased // round_.page_size))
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
        span = Span([0] * -(-rows // round_.page_size), rows, 0, rows, [0] * rows)
        scored = min(rows, SCORED_AT_ONCE)
        logits = round_.target.project(run_prefill(round_, Step([span], range(scored)), [[0] * rows]))
        Logprobs(device, logits, upload_ints(device, [0] * scored), [LogprobOptions(1)] * scored, [1.0] * scored)
