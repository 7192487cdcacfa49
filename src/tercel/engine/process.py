"""The loop in a child process, so that HTTP work never holds the GIL against it.

Messages are the core dataclasses as msgpack, over ZeroMQ sockets in a folder that only this user can enter, and which
is removed once they are connected. The child sends one `Started`, and then `Update`s.
"""

import json
import logging
import shutil
import signal
import sys
import threading
from dataclasses import asdict, dataclass

import msgspec
import zmq

from tercel.core.children import exit_with_parent, start_child
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError, RankLost
from tercel.core.info import EngineInfo
from tercel.core.messages import Command
from tercel.core.output import Load
from tercel.core.run_folder import RunFolder
from tercel.engine.commands import serve_commands

logger = logging.getLogger("tercel")


@dataclass(slots=True)
class Started:
    engine: tuple[EngineInfo, Load] | None
    error: str = ""


class EngineProcess:
    """Starts the child, and holds the parent's sockets. The child runs `entry_module`, which calls `run_child`."""

    def __init__(self, config: EngineConfig, entry_module: str) -> None:
        self._folder = RunFolder()
        folder = str(self._folder.path)
        self._context = zmq.Context()
        try:
            self.updates, self._commands = _open_sockets(self._context, folder, "updates", "commands")
        except zmq.ZMQError as error:
            self._folder.close()
            raise LoadError(f"cannot open the engine's sockets; try another TMPDIR: {error}") from None
        self.child = start_child(entry_module, folder, json.dumps(asdict(config)), str(logger.getEffectiveLevel()))
        self.send(Command())  # shows the child that we are connected

    def send(self, command: Command) -> None:
        self._commands.send(msgspec.msgpack.encode(command))

    def close(self) -> None:
        """Kill the child, which may be too stuck to obey a stop command, and remove the sockets."""
        self.child.kill()
        self.child.communicate()
        self._context.destroy(linger=0)
        self._folder.close()


def run_child(rank_module: str) -> None:
    """The main function of the child. `rank_module` is as in `build_engine`."""
    folder, config, log_level = sys.argv[1:]
    logger.setLevel(int(log_level))
    for number in (signal.SIGINT, signal.SIGTERM):  # these reach the whole process group, and the parent drains first
        signal.signal(number, signal.SIG_IGN)
    exit_with_parent()
    context = zmq.Context()
    context.setsockopt(zmq.IMMEDIATE, True)  # so that `updates` is writable only once it is connected
    commands, updates = _open_sockets(context, folder, "commands", "updates")
    commands.recv()
    updates.poll(flags=zmq.POLLOUT)
    shutil.rmtree(folder, ignore_errors=True)  # not at exit, since both processes may be killed
    encode = msgspec.msgpack.Encoder().encode
    decode = msgspec.msgpack.Decoder(Command).decode

    def receive(block: bool) -> Command | None:
        return decode(commands.recv()) if block or commands.poll(0) else None

    from tercel.engine.build import build_engine  # not above: the parent has no use for NumPy and the kernels

    try:
        loop = build_engine(EngineConfig(**json.loads(config)), progress=True, rank_module=rank_module)
    except LoadError as error:
        updates.send(encode(Started(None, str(error))))
        threading.Event().wait()  # until the parent kills us; exiting now could lose the message
        return
    updates.send(encode(Started((loop.info, loop.load()))))
    try:
        serve_commands(loop, receive, lambda update: updates.send(encode(update)))
    except RankLost as error:
        sys.exit(f"error: {error}")


def _open_sockets(
    context: "zmq.Context[zmq.Socket[bytes]]", folder: str, incoming: str, outgoing: str
) -> "tuple[zmq.Socket[bytes], zmq.Socket[bytes]]":
    """Open the receiving and the sending socket. Sending never blocks: the limit on open requests bounds the queue."""
    context.setsockopt(zmq.SNDHWM, 0)
    context.setsockopt(zmq.LINGER, 0)
    context.setsockopt(zmq.RECONNECT_IVL, 20)
    receiver = context.socket(zmq.PULL)
    sender = context.socket(zmq.PUSH)
    receiver.bind(f"ipc://{folder}/{incoming}")
    sender.connect(f"ipc://{folder}/{outgoing}")
    return receiver, sender
