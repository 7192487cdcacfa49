"""Starting the ranks: rank 0 in the engine's own process, and each other one in a process of its own."""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from tercel.backends import create_backend
from tercel.backends.threads import thread_count
from tercel.backends.topology import on_own_cores
from tercel.core.children import exit_with_parent
from tercel.core.config import EngineConfig, as_option
from tercel.core.errors import LoadError, TercelError
from tercel.core.events_config import WILDCARD_HOSTS
from tercel.core.info import EngineInfo
from tercel.core.messages import Command
from tercel.core.version import __version__
from tercel.distributed.group import RankGroup
from tercel.distributed.layout import RankLayout
from tercel.distributed.leader import Leader
from tercel.distributed.lockstep import DraftInLockstep, Lockstep, Phase, PhaseModel, TargetInLockstep
from tercel.distributed.placement import RankPlacement
from tercel.distributed.processes import RankProcesses
from tercel.distributed.rendezvous import Rendezvous
from tercel.engine.assembly import build_loop
from tercel.loader.memory import reporting_memory_errors
from tercel.runner.device import choose_device
from tercel.runner.eager import build_eager_runner
from tercel.runner.loading import Executors, Models, load_models
from tercel.text.tokenizer import Tokenizer

logger = logging.getLogger("tercel")

_MAIN_MODULE = __name__  # of a rank's process, unless the caller names another
# The flags that may differ between machines. The models that the paths name are compared after loading.
_LOCAL_FLAGS = {
    "node_rank",
    "dist_init_addr",
    "kv_events_config",
    "threads",
    "mem_fraction_static",
    "max_total_tokens",
    "model_path",
    "revision",
    "download_dir",
    "disable_weight_cache",
    "speculative_draft_model_path",
    "speculative_draft_model_revision",
    "speculative_token_map",
}


class _LeadingRank(NamedTuple):
    leader: Leader
    info: EngineInfo  # of the whole group
    tokenizer: Tokenizer


def start_ranks(config: EngineConfig, progress: bool, rank_module: str | None) -> RankGroup:
    """Start this machine's ranks, with rank 0 in this process, and wait until all ranks have loaded."""
    if config.node_rank:
        raise LoadError("only --node-rank 0 takes requests: start the other nodes with `tercel serve`")
    if config.moe_a2a_backend == "deepep":
        logger.warning("--moe-a2a-backend deepep selects Tercel's own all-to-all; DeepEP is not used")
    processes = RankProcesses(config, range(1, config.ranks_per_node), rank_module or _MAIN_MODULE)
    try:
        # The caller may be a user's thread, so it is pinned only while loading. Threads started here stay pinned.
        with _share_of_machine(config, 0) as own:
            first = _start_rank(own, 0, processes.address, processes.check_alive, progress)
        assert isinstance(first, _LeadingRank)
        group = RankGroup(first.info, first.tokenizer, first.leader, processes)
        if config.device != "cuda":  # NCCL still needs the address, for its first collective
            processes.forget_address()
        return group
    except BaseException:
        processes.close()
        raise


def run_node(config: EngineConfig, rank_module: str) -> None:
    """Run the ranks of a machine other than node 0. This never returns, but raises when one of the ranks ends."""
    count = config.ranks_per_node
    ranks = range(config.node_rank * count, (config.node_rank + 1) * count)
    processes = RankProcesses(choose_device(config, progress=True), ranks, rank_module)
    try:
        while True:
            processes.check_alive()
            time.sleep(0.1)
    finally:
        processes.close()


def run_rank() -> None:
    """The main function of a rank's process."""
    flags, address, rank = sys.argv[1:]
    exit_with_parent()
    try:
        with _share_of_machine(EngineConfig(**json.loads(flags)), int(rank)) as config:
            started = _start_rank(config, int(rank), address, lambda: None, progress=False)
            if isinstance(started, Lockstep):
                started.follow()
            else:
                while started.leader.turn(Command()) is not None:
                    pass
    except TercelError as error:
        sys.exit(f"error in rank {rank}: {error}")


@contextmanager
def _share_of_machine(config: EngineConfig, rank: int) -> Iterator[EngineConfig]:
    """Run on this rank's own cores, and yield the config with its thread count."""
    neighbours = config.ranks_per_node
    threads = config.threads or max(thread_count(None) // neighbours, 1)
    with nullcontext() if config.device == "cuda" else on_own_cores(rank % neighbours, neighbours, threads):
        yield replace(config, threads=threads)


def _start_rank(
    config: EngineConfig, rank: int, address: str, check_alive: Callable[[], None], progress: bool
) -> _LeadingRank | Lockstep:
    """Load this rank's share of the models. A group's leader gets an engine loop, and a follower only a `Lockstep`."""
    layout = RankLayout(rank, config.ranks, config.attn_dp_size)
    rendezvous = Rendezvous(layout, address, config.dist_timeout, check_alive)
    try:
        flags = {as_option(name): value for name, value in asdict(config).items() if name not in _LOCAL_FLAGS}
        _agree(rendezvous, "flags", {"version": __version__} | flags)
        backend = create_backend(config.device, config.threads, config.cuda_matmul == "fastest", config.dtype)
        placement = RankPlacement(backend, rendezvous, config.ranks_per_node)
        rendezvous.meet("connected")  # or a rank that fails to load could hang up on one that is still connecting
        with reporting_memory_errors():
            models = load_models(config, placement, progress)
            local = models.allocate(models.pool_shape)
        _agree(rendezvous, "models", _traits(models))
        lockstep = Lockstep(placement.leaders, placement.group, _phase_models(models, local, placement))
        if placement.leaders is None:
            _check_gpu(config, backend)  # a follower has run no pass yet, so this checks only the small kernels
            return lockstep
        draft = DraftInLockstep(local.draft, lockstep) if local.draft else None
        runner = build_eager_runner(models, Executors(TargetInLockstep(local.target, lockstep), draft))
        _check_gpu(config, backend)  # timing the models has shown the backend their shapes
        loop = build_loop(models.describe(models.pool_shape), models.tokenizer, runner, dp_rank=layout.group)
    except TercelError as error:
        rendezvous.fail(str(error))
        raise
    lockstep.end_step()  # timing the models ran passes, and not as many on every rank
    own = loop.info.kv_events
    if config.node_rank and own and own["endpoint_host"] in WILDCARD_HOSTS:
        own = own | {"endpoint_host": rendezvous.own_host}  # a router would look for the publisher on node 0
    streams = placement.leaders.share(own, dict[str, Any] | None)
    kv_events = _describe_streams([stream for stream in streams if stream]) if all(streams) else None
    leader = Leader(loop, placement.leaders, lockstep)
    return _LeadingRank(leader, replace(loop.info, kv_events=kv_events), models.tokenizer)


def _check_gpu(config: EngineConfig, backend: object) -> None:
    if config.device != "cuda":
        return
    from tercel.backends.cuda.backend import CudaBackend
    from tercel.backends.cuda.device import reporting_failures
    from tercel.backends.cuda.self_check import check_kernels

    assert isinstance(backend, CudaBackend)
    with reporting_failures(compiling=True):
        check_kernels(backend)


def _phase_models(models: Models, local: Executors, placement: RankPlacement) -> dict[Phase, PhaseModel]:
    phases = {Phase.TARGET: PhaseModel(local.target, placement.target_experts)}
    if models.draft and local.draft:
        width = models.draft.state_width
        no_features = None if width is None else placement.backend.from_numpy(np.zeros((0, width), np.float32))
        draft = PhaseModel(local.draft, placement.draft_experts, no_features)
        phases |= {Phase.DRAFT: draft, Phase.EXTEND: draft}
    return phases


def _traits(models: Models) -> dict[str, Any]:
    """What all ranks must have in common.

    A draft's weights cannot change the answer, but its layers and experts decide which collectives a pass enters.
    """
    draft_shape = None
    if draft := models.draft:
        draft_shape = [draft.model.cache_layout.bytes_per_token, draft.model.active_share, draft.state_width]
    return {
        "algorithm": models.config.speculative_algorithm,
        "instruction set": models.target.model.backend.instruction_set,
        "model configuration": models.target.fingerprint,
        "draft's shape": draft_shape,
    }


def _agree(rendezvous: Rendezvous, stage: str, values: dict[str, Any]) -> None:
    """Raise, on every rank, unless all ranks have the same values."""
    first, *others = map(json.loads, rendezvous.meet(stage, json.dumps(values)))
    for rank, theirs in enumerate(others, 1):
        for name, value in first.items():
            if theirs.get(name) != value:
                raise LoadError(f"ranks 0 and {rank} differ in their {name}: {value} and {theirs.get(name)}")


def _describe_streams(streams: list[dict[str, Any]]) -> dict[str, Any]:
    """Describe all ranks' KV event streams: in SGLang's form (rank r is at the base port + r), and as a list."""
    description = streams[0] | {"dp_size": len(streams), "ranks": streams}
    ports = [stream.get("replay_endpoint_port_base", 0) for stream in streams]
    if ports != list(range(ports[0], ports[0] + len(ports))):
        description.pop("replay_endpoint_port_base", None)
    return description


if __name__ == "__main__":
    run_rank()
