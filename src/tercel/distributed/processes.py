"""The ranks that this process has started on this machine. Each ends when its standard input closes."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from tercel.backends import gpu_environment
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError

_ENTRY_MODULE = "tercel.cli.rank"


class RankProcesses:
    def __init__(self, config: EngineConfig, ranks: Iterable[int]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="tercel-")
        self.address = config.dist_init_addr or str(Path(self._folder.name, "rendezvous"))
        command = [sys.executable, "-P", "-m", _ENTRY_MODULE, json.dumps(asdict(config)), self.address]
        # In their own process groups, so that a signal to the server leaves it time to drain. Not in their own
        # sessions: the system then would not end a rank that is suspended when this process dies.
        start = partial(subprocess.Popen, stdin=subprocess.PIPE, process_group=0)
        here = config.ranks // config.nnodes
        self.children = {
            rank: start([*command, str(rank)], env=gpu_environment(0, here, rank % here)) for rank in ranks
        }

    def check_alive(self) -> None:
        for rank, child in self.children.items():
            if child.poll() is not None:
                raise LoadError(f"rank {rank} ended with status {child.returncode}")

    def forget_address(self) -> None:
        """Once all have met. Later there may be no chance: a server ends its engine process by killing it."""
        self._folder.cleanup()

    def close(self) -> None:
        """Ranks keep nothing that is worth saving, and a hung one would not listen."""
        while self.children:
            _, child = self.children.popitem()
            child.kill()
            child.communicate()
        self._folder.cleanup()
