"""From flags to a runner on a GPU: load, capture the graphs, check the kernels, and give the pool what is left."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tercel.backends import Unsupported
from tercel.backends.base import as_backend
from tercel.backends.cuda.backend import CudaBackend
from tercel.backends.cuda.device import Gpu, Region, reporting_failures
from tercel.backends.cuda.inputs import MODEL_DRAFTS, Record
from tercel.backends.cuda.round_chains import state_table
from tercel.backends.cuda.self_check import check_kernels
from tercel.backends.cuda.tiles import CANDIDATES
from tercel.cache.groups import CacheGroup
from tercel.cache.lease import Lease
from tercel.cache.shape import PoolShape
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.core.request import LogprobOptions, Request, SamplingParams
from tercel.core.step import MAX_TREE_NODES, StateSlots
from tercel.drafting.base import Outcome
from tercel.drafting.buckets import Bucket, BucketPlanner, measure_bucket_costs
from tercel.drafting.costs import CostCurve
from tercel.loader.memory import size_pool
from tercel.loader.placement import Placement
from tercel.runner.graph.lazy_draft import LazyDraft
from tercel.runner.graph.packing import InputBuffer
from tercel.runner.graph.prefill import SCORED_AT_ONCE, launch_prefill
from tercel.runner.graph.round import DeviceRound
from tercel.runner.graph.runner import GraphRunner
from tercel.runner.graph.self_check import check_rounds, check_same_bits, check_sampling
from tercel.runner.loading import Models, load_models
from tercel.scheduling.sequence import ScheduledSequence, SequenceState

_TIMED_CONTEXT = 4096  # tokens of each request, when the cost of context is measured
_TIMED_RUNS = 3
_TIMED_BACKLOG = 512  # tokens


class _DevicePlacement(Placement):
    def size_pool(self, config: EngineConfig, groups: Sequence[CacheGroup], weight_bytes: int) -> PoolShape:
        """Give the pool a single page and the fewest states, until the graphs have taken their memory."""
        return PoolShape.for_tokens(config.page_size, groups, replace(config, max_mamba_cache_size=None), state_bytes=0)


def start_graph_runner(config: EngineConfig, progress: bool) -> tuple[Models, GraphRunner]:
    backend = CudaBackend(Gpu(), config.threads, config.cuda_matmul == "fastest", config.dtype)
    with reporting_failures(compiling=False):
        models = load_models(config, _DevicePlacement(as_backend(backend)), progress)
    with reporting_failures(compiling=True):
        return models, _build_runner(models, backend)


def check_device(models: Models, backend: CudaBackend) -> None:
    """Raise `Unsupported` if this GPU gets the models wrong. Every kind of pass must have run before."""
    model = models.target.model
    check_kernels(backend)
    check_sampling(backend, model.vocab_size)
    if models.config.cuda_matmul == "same-answer":
        check_same_bits(model, models.config.page_size)


def _build_runner(models: Models, backend: CudaBackend) -> GraphRunner:
    config = models.config
    assert config.context_length
    free_bytes = _rehearse(DeviceRound(models, models.allocate(models.pool_shape), backend), config)
    check_device(models, backend)
    backend.device.release_cache()
    try:
        pool = size_pool(config, models.pool_shape.groups, free_bytes, weight_bytes=0)
    except LoadError as error:  # the host may have more room
        raise Unsupported(str(error)) from None
    round_ = DeviceRound(models, models.allocate(pool), backend)
    graphs = _capture(round_, config)
    if config.cuda_matmul == "same-answer":
        check_rounds(round_, graphs)
    context = min(config.context_length, _TIMED_CONTEXT)
    costs = measure_bucket_costs(round_.buckets, partial(_time_round, round_, graphs), context)
    planner = BucketPlanner(round_.buckets, costs, config.speculative_adaptive)
    lazy_draft = None
    if round_.drafter and round_.draft_is_lazy:
        counts = sorted({1, min(config.chunk_size, _TIMED_BACKLOG)})
        reading = CostCurve({tokens: _time_reading(round_, tokens) for tokens in counts})
        lazy_draft = LazyDraft(round_.drafter, reading, config.chunk_size)
    backend.faults.check()
    return GraphRunner(config, round_, graphs, planner, lazy_draft)


def _rehearse(round_: DeviceRound, config: EngineConfig) -> int:
    """Run every graph and the largest prefill, and return the memory that is then still free for the pool.

    A graph holds the pool's address, so these graphs, over a single page, must be captured again over the real pool.
    """
    graphs = _capture(round_, config)
    for graph in graphs.values():
        graph()
    _warm_up_prefill(round_, config.chunked_prefill_size)
    return round_.device.free_memory()


def _capture(round_: DeviceRound, config: EngineConfig) -> dict[Bucket, Region]:
    padding = InputBuffer(config.max_running_requests)  # so that warming up writes nothing
    padding.upload(round_.device, round_.inputs)
    regions: list[Region] = [partial(round_.run, bucket) for bucket in round_.buckets]
    replays = regions if config.disable_cuda_graph else round_.device.capture(regions)
    return dict(zip(round_.buckets, replays, strict=True))


def _time_round(round_: DeviceRound, graphs: Mapping[Bucket, Region], bucket: Bucket, context: int) -> float:
    """Time a round in which every request has `context` tokens and a full tree. The pool must not be in use yet.

    The requests have different tokens, to reach many experts, and different pages, to keep their KV out of L2.
    """
    inputs = InputBuffer(bucket.requests)
    size = bucket.size
    pool = round_.pool_shape
    leased = context + 2 * MAX_TREE_NODES
    pages_each = -(-leased // pool.page_size)
    nodes = size.rows - 1
    for index in range(bucket.requests):
        pages = np.arange(index * pages_each, (index + 1) * pages_each)
        root, *tokens = [row % round_.target.vocab_size for row in range(index * size.rows, (index + 1) * size.rows)]
        tables = [
            state_table(index % count, index % count, ()) if group.recurrent else (pages % count).tolist()
            for group, count in zip(pool.groups, pool.pages, strict=True)
        ]
        record = Record(
            request_slot=index,
            start=context,
            token=root,
            leased=leased,
            pages=inputs.add_page_tables(tables),
            nodes=MODEL_DRAFTS.value if size.passes else nodes,
            tree=inputs.add_list(tokens + [0] * nodes),
        )
        inputs.add(record)
    inputs.upload(round_.device, round_.inputs)
    return min(round_.device.timed(graphs[bucket])() for _ in range(_TIMED_RUNS))


def _time_reading(round_: DeviceRound, tokens: int) -> float:
    return min(round_.device.timed(partial(_read_dummy_backlog, round_, tokens))() for _ in range(_TIMED_RUNS))


def _read_dummy_backlog(round_: DeviceRound, tokens: int) -> None:
    assert round_.drafter
    round_.drafter.read([Outcome(_dummy_prompt(tokens, round_.pool_shape), 0, range(tokens))], features=None)


def _warm_up_prefill(round_: DeviceRound, chunk_size: int) -> None:
    """Compile and tune now, and let PyTorch's allocator take the memory that the largest pass needs."""
    row_counts = {chunk_size} | {rows for rows in CANDIDATES if rows < chunk_size}
    for rows in sorted(row_counts, reverse=True):
        launch_prefill(round_, [ScheduledSequence(_dummy_prompt(rows + 1, round_.pool_shape), rows)])
        if round_.draft_is_lazy:
            _read_dummy_backlog(round_, rows)


def _dummy_prompt(length: int, pool: PoolShape) -> SequenceState:
    """A sequence whose pages are all page 0, and which asks for as many prompt logprobs as are scored at once."""
    request = Request("warm-up", [0] * length, SamplingParams(), logprobs=LogprobOptions(top=1))
    score_from = max(length - 1 - SCORED_AT_ONCE, 0)
    seq = SequenceState(request, seed=0, max_length=length, tokens=request.prompt, score_from=score_from)
    seq.lease = Lease(len(pool.groups), pool.page_size, salt="")
    seq.lease.length = length
    seq.lease.states = {index: StateSlots(live=0) for index, group in enumerate(pool.groups) if group.recurrent}
    for table in seq.lease.page_tables:
        table += [0] * -(-length // pool.page_size)
    return seq
