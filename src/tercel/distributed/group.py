"""All ranks as one engine loop. It lives in rank 0, and passes each call on to the attention groups' leaders."""

import threading
from dataclasses import asdict, replace

from tercel.core.errors import RankLost, RequestError
from tercel.core.info import EngineInfo
from tercel.core.messages import Command, Update
from tercel.core.output import Delta, Load
from tercel.core.request import Request
from tercel.distributed.leader import Leader
from tercel.distributed.processes import RankProcesses
from tercel.text.tokenizer import Tokenizer


class RankGroup:
    def __init__(self, info: EngineInfo, tokenizer: Tokenizer, leader: Leader, processes: RankProcesses) -> None:
        self.info = info
        self.tokenizer = tokenizer
        self._leader = leader
        self._processes = processes
        self._command = Command()  # for the next step
        self._open: set[str] = set()
        self._loads: list[Load] = []
        self._failure: str | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._turn(Command())
        threading.Thread(target=self._beat, name="rank-heartbeat", daemon=True).start()

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def add(self, request: Request) -> None:
        self.info.check(request)
        if request.rid in self._open:
            raise RequestError(f"a request with the id {request.rid!r} is already running")
        self._open.add(request.rid)
        self._command.add.append(request)

    def abort(self, rid: str) -> None:
        if rid in self._open:
            self._command.abort.append(rid)

    def step(self) -> list[Delta]:
        command = self._command
        self._command = Command()
        deltas = [delta for update in self._turn(command, step=self.busy) for delta in update.deltas]
        self._open -= {delta.rid for delta in deltas if delta.finish}
        return deltas

    def flush_cache(self) -> bool:
        if not self.busy:
            self._turn(Command(flush_cache=True))
        return not self.busy

    def load(self) -> Load:
        return replace(Load.total([asdict(load) for load in self._loads]), ranks=self._loads)

    def close(self) -> None:
        self._closed.set()
        try:
            self._turn(Command(stop=True))
        except RankLost:
            pass  # the group has already ended
        finally:
            self._failure = self._failure or "the engine was shut down"
            self._processes.close()
            self._leader.loop.close()

    def _turn(self, command: Command, step: bool = False) -> list[Update]:
        with self._lock:
            if self._failure:
                raise RankLost(self._failure)
            try:
                updates = self._leader.turn(command, step) or []
            except BaseException as error:  # a turn that was left half done cannot be taken up again
                self._failure = f"the group of ranks has stopped: {error}"
                self._processes.close()
                raise
            self._loads = [update.load for update in updates] or self._loads
            return updates

    def _beat(self) -> None:
        """Take empty turns, so that idle ranks do not time out in their collective, and a dead rank is noticed."""
        while not self._closed.wait(min(self.info.config.dist_timeout / 4, 5.0)):
            try:
                self._turn(Command())
            except RankLost:
                return  # the next call reports the loss
