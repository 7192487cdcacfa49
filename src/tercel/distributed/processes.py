"""The ranks that this process has started on this machine. Each ends when its standard input closes."""

import json
from collections.abc import Iterable
from dataclasses import asdict

from tercel.backends import gpu_environment
from tercel.core.children import start_child
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.core.run_folder import RunFolder


class RankProcesses:
    """Starts a process for each of `ranks`, with `module` as its main module."""

    def __init__(self, config: EngineConfig, ranks: Iterable[int], module: str) -> None:
        self._folder = RunFolder()
        self.address = config.dist_init_addr or str(self._folder.path / "rendezvous")
        flags = json.dumps(asdict(config))
        here = config.ranks_per_node
        # Each rank has its own process group, so that a signal to the server's group leaves the server time to drain.
        self.children = {
            rank: start_child(
                module, flags, self.address, str(rank), env=gpu_environment(0, here, rank % here), process_group=0
            )
            for rank in ranks
        }

    def check_alive(self) -> None:
        for rank, child in self.children.items():
            if child.poll() is not None:
                raise LoadError(f"rank {rank} ended with status {child.returncode}")

    def forget_address(self) -> None:
        """Delete the rendezvous file once all ranks have met. `close` may never run: a server kills its engine."""
        self._folder.close()

    def close(self) -> None:
        """Kill the ranks. They keep nothing that is worth saving, and a hung one would not listen."""
        while self.children:
            _, child = self.children.popitem()
            child.kill()
            child.communicate()
        self._folder.close()
