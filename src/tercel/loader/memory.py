"""How much memory there really is, and how many KV pages it holds."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from tercel.core.cgroups import cgroup_folders
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError

_LEAST_TOKENS = 512  # an automatic pool below this would serve almost nothing
# By cgroup version: the limit's file, the usage's file, and the prefix of the page cache's lines in memory.stat.
_CGROUP_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}


def available_memory(root: Path = Path("/")) -> int:
    """The least of what the machine and every control group above this process still allow."""
    return min([int(psutil.virtual_memory().available), *_cgroup_headroom(root)])


def pool_pages(
    config: EngineConfig, context_length: int, available: int, weight_bytes: int, kv_bytes_per_token: int
) -> int:
    """`weight_bytes` have yet to be taken from what is `available`."""
    left = available - weight_bytes
    tokens = config.max_total_tokens
    if tokens is None:
        affordable = int(config.mem_fraction_static * left) // kv_bytes_per_token
        useful = config.max_running_requests * (context_length + config.page_size)
        tokens = max(min(affordable, useful), _LEAST_TOKENS, config.page_size)
    if tokens < config.page_size:
        raise LoadError(f"--max-total-tokens {tokens} is less than one page of {config.page_size}")
    if tokens * kv_bytes_per_token > left:
        advice = "lower --max-total-tokens" if left > 0 and config.max_total_tokens else "try --quantization"
        weights = f"the weights need {_gb(weight_bytes)} and " if weight_bytes else ""
        raise LoadError(
            f"too little memory: {weights}{tokens} tokens of KV need "
            f"{_gb(tokens * kv_bytes_per_token)}, but {_gb(available)} is available; {advice}"
        )
    return tokens // config.page_size


def _cgroup_headroom(root: Path) -> Iterator[int]:
    for folder, version in cgroup_folders("memory", root):
        limit_file, usage_file, prefix = _CGROUP_FILES[version]
        if (folder / limit_file).exists() and (limit := (folder / limit_file).read_text().strip()) != "max":
            stats = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
            reclaimable = sum(int(stats.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
            yield int(limit) - int((folder / usage_file).read_text()) + reclaimable


def _gb(size: int) -> str:
    return f"{size / 1e9:.2f} GB"
