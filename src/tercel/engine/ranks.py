"""Starting the ranks: rank 0 in the engine's own process, and each other one in a process of its own."""

import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np

from tercel import __version__
from tercel.backends import create_backend
from tercel.backends.threads import thread_count
from tercel.core.config import EngineConfig, as_option
from tercel.core.errors import LoadError, TercelError
from tercel.core.events_config import WILDCARD_HOSTS
from tercel.distributed.group import RankGroup
from tercel.distributed.layout import RankLayout
from tercel.distributed.leader import Leader, Orders
from tercel.distributed.lockstep import DraftInLockstep, Lockstep, Party, Phase, TargetInLockstep
from tercel.distributed.placement import RankPlacement
from tercel.distributed.processes import RankProcesses
from tercel.distributed.rendezvous import Rendezvous
from tercel.engine.loading import Models, load_models
from tercel.engine.startup import choose_device, start_loop
from tercel.models.base import Model

logger = logging.getLogger("tercel")

# Every other flag must be the same on all machines. What the paths lead to is compared after loading.
_LOCAL_FLAGS = {
    *("node_rank", "dist_init_addr", "kv_events_config", "threads", "mem_fraction_static", "max_total_tokens"),
    *("model_path", "revision", "download_dir", "disable_weight_cache"),
    *("speculative_draft_model_path", "speculative_draft_model_revision", "speculative_token_map"),
}


def start_group(config: EngineConfig, progress: bool) -> RankGroup:
    if config.node_rank:
        raise LoadError("only --node-rank 0 takes requests: start the other nodes with `tercel serve`")
    if config.moe_a2a_backend == "deepep":
        logger.warning("--moe-a2a-backend deepep selects Tercel's own all-to-all; DeepEP is not used")
    processes = RankProcesses(config, range(1, config.ranks // config.nnodes))
    try:
        leader = _start_rank(config, 0, processes.address, processes.check_alive, progress)
        assert isinstance(leader, Leader)
        group = RankGroup(leader, processes)
        if config.device != "cuda":  # NCCL meets there at its first exchange
            processes.forget_address()
        return group
    except BaseException:
        processes.close()
        raise


def run_node(config: EngineConfig) -> None:
    """A further machine's ranks. Returns only by raising, when they end."""
    count = config.ranks // config.nnodes
    processes = RankProcesses(
        choose_device(config, progress=True), range(config.node_rank * count, (config.node_rank + 1) * count)
    )
    try:
        while True:
            processes.check_alive()
            time.sleep(0.1)
    finally:
        processes.close()


def run_rank() -> None:
    """The main function of a rank's process."""
    flags, address, rank = sys.argv[1:]
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        part = _start_rank(EngineConfig(**json.loads(flags)), int(rank), address, lambda: None, progress=False)
        if isinstance(part, Lockstep):
            part.follow()
        else:
            while part.turn(Orders()) is not None:
                pass
    except TercelError as error:
        sys.exit(f"error in rank {rank}: {error}")


def _start_rank(
    config: EngineConfig, rank: int, address: str, check_alive: Callable[[], None], progress: bool
) -> Leader | Lockstep:
    layout = RankLayout(rank, config.ranks, config.attn_dp_size)
    neighbours = config.ranks // config.nnodes
    rendezvous = Rendezvous(layout, address, config.dist_timeout, check_alive)
    config = replace(config, threads=config.threads or max(thread_count(None) // neighbours, 1))
    try:
        flags = {as_option(name): value for name, value in asdict(config).items() if name not in _LOCAL_FLAGS}
        _agree(rendezvous, "flags", {"version": __version__} | flags)
        backend = create_backend(config.device, config.threads, cublas=config.cuda_matmul == "fastest")
        placement = RankPlacement(backend, rendezvous, neighbours)
        models = load_models(config, placement, progress)
        info = models.info
        _agree(rendezvous, "models", _traits(models))

        parties = {Phase.TARGET: Party(models.target, placement.target_experts)}
        if draft := models.draft:
            width = draft.state_width
            no_features = None if width is None else draft.model.backend.from_numpy(np.zeros((0, width), np.float32))
            parties[Phase.DRAFT] = parties[Phase.EXTEND] = Party(draft.model, placement.draft_experts, no_features)
        lockstep = Lockstep(placement.leaders, placement.group, parties)
        if placement.leaders is None:
            return lockstep
        models.target = cast(Model, TargetInLockstep(models.target, lockstep))
        if draft:
            draft.model = cast(Model, DraftInLockstep(draft.model, lockstep))
        loop = start_loop(models, dp_rank=layout.group)
    except TercelError as error:
        rendezvous.fail(str(error))
        raise
    lockstep.end_step()  # timing the models ran passes, and not as many on every rank
    if config.node_rank and info.kv_events and info.kv_events["endpoint_host"] in WILDCARD_HOSTS:
        info.kv_events["endpoint_host"] = rendezvous.own_host  # a router would look for it on node 0
    streams = placement.leaders.share(info.kv_events, dict[str, Any] | None)
    info.kv_events = _describe_streams([stream for stream in streams if stream]) if all(streams) else None
    return Leader(loop, placement.leaders, lockstep)


def _traits(models: Models) -> dict[str, Any]:
    """A draft's weights cannot change the answer, but its layers and experts decide which collectives a pass enters."""
    info = models.info
    draft = models.draft
    return {
        "algorithm": info.config.speculative_algorithm,
        "instruction set": info.instruction_set,
        "model configuration": info.numerics_fingerprint,
        "draft's shape": draft and [draft.model.kv_bytes_per_token, draft.model.active_share, draft.state_width],
    }


def _agree(rendezvous: Rendezvous, stage: str, values: dict[str, Any]) -> None:
    first, *others = map(json.loads, rendezvous.meet(stage, json.dumps(values)))
    for rank, theirs in enumerate(others, 1):
        for name, value in first.items():
            if theirs.get(name) != value:
                raise LoadError(f"ranks 0 and {rank} differ in their {name}: {value} and {theirs.get(name)}")


def _describe_streams(streams: list[dict[str, Any]]) -> dict[str, Any]:
    """SGLang's description, where rank r is r ports above the base, and ours, which lists each rank."""
    description = streams[0] | {"dp_size": len(streams), "ranks": streams}
    ports = [stream.get("replay_endpoint_port_base", 0) for stream in streams]
    if ports != list(range(ports[0], ports[0] + len(ports))):
        description.pop("replay_endpoint_port_base", None)
    return description


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)
