"""Rank 0's face: the methods of an engine loop, carried out by all ranks."""

import threading
from dataclasses import asdict, replace

from tercel.core.errors import RankLost, RequestError
from tercel.core.output import Delta, Load
from tercel.core.request import Request
from tercel.distributed.leader import Leader, Orders, Report
from tercel.distributed.processes import RankProcesses


class RankGroup:
    def __init__(self, leader: Leader, processes: RankProcesses) -> None:
        self.info = leader.loop.info
        self.tokenizer = leader.loop.tokenizer
        self._leader = leader
        self._processes = processes
        self._orders = Orders()
        self._open: set[str] = set()
        self._loads: list[Load] = []
        self._failure: str | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._turn(Orders())
        threading.Thread(target=self._beat, name="rank-heartbeat", daemon=True).start()

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def add(self, request: Request) -> None:
        self.info.check(request)
        if request.rid in self._open:
            raise RequestError(f"a request with the id {request.rid!r} is already running")
        self._open.add(request.rid)
        self._orders.add.append(request)

    def abort(self, rid: str) -> None:
        if rid in self._open:
            self._orders.abort.append(rid)

    def step(self) -> list[Delta]:
        orders = self._orders
        self._orders = Orders()
        orders.step = self.busy
        deltas = [delta for report in self._turn(orders) for delta in report.deltas]
        self._open -= {delta.rid for delta in deltas if delta.finish}
        return deltas

    def flush_cache(self) -> bool:
        if not self.busy:
            self._turn(Orders(flush_cache=True))
        return not self.busy

    def load(self) -> Load:
        return replace(Load.total([asdict(load) for load in self._loads]), ranks=self._loads)

    def close(self) -> None:
        self._closed.set()
        try:
            self._turn(Orders(stop=True))
        except RankLost:
            pass  # it has already ended
        finally:
            self._failure = self._failure or "the engine was shut down"
            self._processes.close()
            self._leader.loop.close()

    def _turn(self, orders: Orders) -> list[Report]:
        with self._lock:
            if self._failure:
                raise RankLost(self._failure)
            try:
                reports = self._leader.turn(orders) or []
            except BaseException as error:  # a turn that was left half done cannot be taken up again
                self._failure = f"the group of ranks has stopped: {error}"
                self._processes.close()
                raise
            self._loads = [report.load for report in reports] or self._loads
            return reports

    def _beat(self) -> None:
        """Idle ranks sleep in a collective. This keeps it from timing out, and finds a rank that died meanwhile."""
        while not self._closed.wait(min(self.info.config.dist_timeout / 4, 5.0)):
            try:
                self._turn(Orders())
            except RankLost:
                return  # the next call reports it
