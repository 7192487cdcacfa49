"""The loop on a thread of this process. A caller's Ctrl-C then never lands in the middle of a step."""

import threading
from collections.abc import Generator
from queue import SimpleQueue

from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError, TercelError
from tercel.core.messages import Command
from tercel.core.output import Delta
from tercel.core.request import Request
from tercel.engine.commands import Loop, serve_commands
from tercel.engine.tracker import RequestTracker


def refuse_role(config: EngineConfig) -> None:
    """Raise for a prefill or decode role, which needs a router in front of the engine."""
    if config.disaggregation_mode != "null":
        raise LoadError("--disaggregation-mode is for a worker: `tercel serve` or `tercel dynamo`")


class EngineThread:
    """The client of an engine in this process."""

    def __init__(self, loop: Loop) -> None:
        self.info = loop.info
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self.tracker = RequestTracker(self._commands.put, loop.load())
        self._thread = threading.Thread(target=self._run, args=(loop,), name="tercel-engine", daemon=True)
        self._thread.start()

    def deltas(self, requests: list[Request]) -> Generator[Delta, None, None]:
        """Run the requests to their end. Closing the iterator aborts them."""
        inbox: SimpleQueue[Delta | TercelError] = SimpleQueue()
        self.tracker.submit(requests, inbox.put)
        try:
            unfinished = len(requests)
            while unfinished:
                event = inbox.get()
                if isinstance(event, TercelError):
                    raise event
                unfinished -= event.finish is not None
                yield event
        finally:
            self.tracker.cancel(requests, inbox.put)

    def stop(self) -> None:
        self._commands.put(Command(stop=True))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, loop: Loop) -> None:
        try:
            serve_commands(loop, self._receive, self.tracker.deliver)
        except BaseException as error:
            self.tracker.fail(f"the engine failed: {type(error).__name__}: {error}", error)
        else:
            self.tracker.fail("the engine was shut down")
        finally:
            loop.close()

    def _receive(self, block: bool) -> Command | None:
        return self._commands.get() if block or not self._commands.empty() else None
