"""How ranks find each other, and wait for one another while they load."""

import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed

from tercel.core.errors import LoadError
from tercel.distributed.collective import Collective
from tercel.distributed.layout import RankLayout

dist: Any = torch.distributed  # its stores and groups have no public types
_PATIENCE = timedelta(minutes=30)  # another machine may still be downloading the model
_POLL_SECONDS = 0.02


class Rendezvous:
    """The store through which ranks meet. `address` is HOST:PORT of the first machine, or a file on a single one."""

    def __init__(self, layout: RankLayout, address: str, timeout: float, check_alive: Callable[[], None]) -> None:
        self.layout = layout
        self._timeout = timedelta(seconds=timeout)
        self._check_alive = check_alive
        try:
            self._store, self.own_host = _open_store(address, layout)
        except (OSError, ValueError, RuntimeError) as error:
            raise LoadError(f"cannot meet the other ranks at {address}: {error}") from error

    def meet(self, stage: str, value: str = "") -> list[str]:
        """Wait for all ranks to reach this stage, and return their values. Raises as soon as any rank has failed."""
        keys = [f"{stage}/{rank}" for rank in range(self.layout.ranks)]
        deadline = time.monotonic() + _PATIENCE.total_seconds()
        try:
            self._store.set(keys[self.layout.rank], value)
            while not self._store.check(keys):
                if self._store.check(["failed"]):
                    raise LoadError(self._store.get("failed").decode())
                if time.monotonic() > deadline:
                    raise LoadError(f"not all {self.layout.ranks} ranks arrived within {_PATIENCE}")
                self._check_alive()
                time.sleep(_POLL_SECONDS)
            return [self._store.get(key).decode() for key in keys]
        except RuntimeError as error:
            raise LoadError("rank 0 ended while this rank was starting") from error

    def fail(self, message: str) -> None:
        """Tell the ranks that are waiting why this one will not come. Only the first failure is recorded."""
        try:
            self._store.compare_set("failed", "", f"rank {self.layout.rank}: {message}")
        except RuntimeError:
            return  # rank 0 has ended, and it held the store

    def collective(self, name: str, rank: int, size: int, nccl: bool = False) -> Collective:
        """Join the named group of ranks. With `nccl`, GPU tensors travel by NCCL; everything else goes by gloo."""
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()
        interface = os.environ.get("GLOO_SOCKET_IFNAME")
        device = gloo.create_device(interface=interface) if interface else gloo.create_device(hostname=self.own_host)
        options._devices = [device]
        options._timeout = self._timeout
        options._threads = 1
        on_host = gloo(dist.PrefixStore(name, self._store), rank, size, options)
        if not nccl or size == 1:
            return Collective(on_host)
        if not interface and self.own_host == "127.0.0.1":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = self._timeout
        store = dist.PrefixStore(f"{name}/nccl", self._store)
        return Collective(on_host, dist.ProcessGroupNCCL(store, rank, size, options))


def _open_store(address: str, layout: RankLayout) -> tuple[Any, str]:
    """Return the store, and the address at which the others reach this machine."""
    if os.path.isabs(address):
        return dist.FileStore(address), "127.0.0.1"
    host, _, port = address.rpartition(":")
    family, _, _, _, target = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(target)  # sends nothing, but picks our interface
        own_host = route.getsockname()[0]
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server(target, family=family).detach() if layout.rank == 0 else None
    store = dist.TCPStore(
        str(target[0]),
        int(port),
        is_master=layout.rank == 0,
        timeout=_PATIENCE,
        wait_for_workers=False,
        master_listen_fd=listener,
    )
    return store, own_host
