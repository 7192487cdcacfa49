"""How much memory there really is, and how many KV pages it holds."""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil

from tercel.cache.groups import CacheGroup
from tercel.cache.shape import PoolShape
from tercel.core.cgroups import cgroup_folders, read_setting
from tercel.core.config import EngineConfig, as_option
from tercel.core.errors import LoadError

LOOKUP_BYTES_PER_TOKEN = 36  # of an index's capacity
LOOKUP_BYTES_LIMIT = 256 << 20  # for the indexes of all requests
RECYCLING_BYTES = 32 << 20  # for lookup's table of the target's earlier predictions
_LEAST_TOKENS = 512  # an automatic pool below this would serve almost nothing
# The share of its tokens that a window group keeps. Short requests need as many as in a full group, long ones fewer.
_WINDOWS_KEEP = 0.75
_STATES_SHARE = 0.5  # the most of the pool's memory that recurrent states take
# By cgroup version: the limit's file, the usage's file, and the prefix of the page cache's lines in memory.stat.
_CGROUP_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}


def available_memory(root: Path = Path("/")) -> int:
    """The least of what the machine and every control group above this process still allow."""
    return min([int(psutil.virtual_memory().available), *_cgroup_headroom(root)])


def size_pool(config: EngineConfig, groups: Sequence[CacheGroup], available: int, weight_bytes: int) -> PoolShape:
    """Size the pool that the flags ask for, or that memory allows. `available` still includes `weight_bytes`."""
    if config.max_mamba_cache_size and not any(group.recurrent for group in groups):
        raise LoadError("--max-mamba-cache-size is for models with recurrent layers, and this one has none")
    index_bytes = 0 if config.device == "cuda" else lookup_bytes(config)  # they are never in a GPU's memory
    left = available - weight_bytes - index_bytes
    if config.max_total_tokens is None:
        budget = config.mem_fraction_static * left
        shape = _largest_pool(config, groups, budget)
        if config.max_mamba_cache_size and budget < shape.bytes <= left:
            raise LoadError(
                f"--max-mamba-cache-size {shape.states} leaves no room for KV in a pool of {gigabytes(int(budget))}: "
                "lower it, or raise --mem-fraction-static"
            )
    elif config.max_total_tokens < config.page_size:
        raise LoadError(f"--max-total-tokens {config.max_total_tokens} is less than one page of {config.page_size}")
    else:
        smallest = PoolShape.for_tokens(config.max_total_tokens, groups, config, state_bytes=0)
        state_bytes = _STATES_SHARE * config.mem_fraction_static * (left - smallest.bytes)
        shape = PoolShape.for_tokens(config.max_total_tokens, groups, config, state_bytes=state_bytes)
    if shape.bytes > left:
        lowerable = [as_option(name) for name in ("max_total_tokens", "max_mamba_cache_size") if getattr(config, name)]
        advice = f"lower {' or '.join(lowerable)}" if left > 0 and lowerable else "try --quantization"
        weights = f"the weights need {gigabytes(weight_bytes)} and " if weight_bytes else ""
        lookup = f"lookup needs {gigabytes(index_bytes)} and " if index_bytes else ""
        states = f" and {shape.states} recurrent states" if shape.states else ""
        raise LoadError(
            f"too little memory: {weights}{lookup}{shape.tokens} tokens of KV{states} need "
            f"{gigabytes(shape.bytes)}, but {gigabytes(available)} is available; {advice}"
        )
    return shape


def lookup_bytes(config: EngineConfig) -> int:
    """The most that lookup takes: its table of rows, and indexes of each running request's text and prediction."""
    assert config.context_length
    tokens = 2 * config.max_running_requests * config.context_length
    indexes = min(tokens * LOOKUP_BYTES_PER_TOKEN, LOOKUP_BYTES_LIMIT)
    return indexes + RECYCLING_BYTES if config.algorithm.speculates else 0


def _largest_pool(config: EngineConfig, groups: Sequence[CacheGroup], budget: float) -> PoolShape:
    """Size the largest useful pool within `budget` bytes.

    Every group starts with the same number of tokens. Window groups then give some up, if the full groups can use them.
    """
    assert config.context_length
    useful = config.max_running_requests * (config.context_length + config.page_size)

    def shape(tokens: int, window_tokens: int) -> PoolShape:
        return PoolShape.for_tokens(tokens, groups, config, window_tokens, _STATES_SHARE * budget)

    def most(shape_for: Callable[[int], PoolShape]) -> int:
        affordable = bisect(range(1, useful + 1), budget, key=lambda count: shape_for(count).bytes)
        return max(affordable, _LEAST_TOKENS, config.page_size)

    even = most(lambda count: shape(count, count))
    tokens = most(lambda count: shape(count, int(_WINDOWS_KEEP * even)))
    return shape(tokens, most(lambda count: shape(tokens, count)))


@contextmanager
def reporting_memory_errors() -> Iterator[None]:
    """Turn a failed allocation into a `LoadError`. `available_memory` cannot see a limit such as `ulimit -v`."""
    try:
        yield
    except MemoryError:
        raise LoadError(
            "too little memory: the system gave no more; lower --max-total-tokens, or try --quantization"
        ) from None


def _cgroup_headroom(root: Path) -> Iterator[int]:
    for folder, version in cgroup_folders("memory", root):
        limit_file, usage_file, prefix = _CGROUP_FILES[version]
        limit = read_setting(folder / limit_file)
        if limit.isdigit():  # otherwise there is none, or it is "max"
            # A sandbox such as gVisor gives a limit without the other files.
            stats = dict(entry.split() for entry in read_setting(folder / "memory.stat").splitlines())
            reclaimable = sum(int(stats.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
            yield int(limit) - int(read_setting(folder / usage_file) or 0) + reclaimable


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB"
