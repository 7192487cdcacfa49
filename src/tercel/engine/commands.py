"""Drives a loop by commands. This is the same on a thread and in a process."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from tercel.core.errors import RequestError
from tercel.core.info import EngineInfo
from tercel.core.messages import Command, Update
from tercel.core.output import Delta, Finish, Load
from tercel.core.request import Request

if TYPE_CHECKING:  # the server starts its engine process before it imports anything heavy
    from tercel.text.tokenizer import Tokenizer


class Loop(Protocol):
    """An `EngineLoop`, or a group of ranks that acts as one."""

    info: EngineInfo
    tokenizer: "Tokenizer"

    @property
    def busy(self) -> bool: ...
    def add(self, request: Request) -> None: ...
    def abort(self, rid: str) -> None: ...
    def step(self) -> list[Delta]: ...
    def flush_cache(self) -> bool: ...
    def load(self) -> Load: ...
    def close(self) -> None: ...


def serve_commands(loop: Loop, receive: Callable[[bool], Command | None], send: Callable[[Update], None]) -> None:
    """Run the loop until told to stop. `receive(block)` returns None if it may not block and no command waits."""
    while True:
        deltas: list[Delta] = []
        flushed: list[bool] = []
        command = receive(not loop.busy)
        while command is not None:
            if command.stop:
                return
            for request in command.add:
                try:
                    loop.add(request)
                except RequestError as error:
                    deltas.append(Delta(request.rid, finish=Finish("error", message=str(error))))
            for rid in command.abort:
                loop.abort(rid)
            if command.flush_cache:
                flushed.append(loop.flush_cache())
            command = receive(False)
        deltas += loop.step()
        send(Update(loop.load(), deltas, flushed))
