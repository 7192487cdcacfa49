"""Publishes KV events over ZeroMQ in SGLang's format, and answers requests for a replay or a snapshot.

Live:      topic, sequence number, batch.
Replay:    to (empty, first sequence number): (empty, topic, sequence number, batch) for each, then `END_OF_REPLAY`.
Snapshot:  to (empty, `SNAPSHOT`): (empty, boot id, the next sequence number, one batch that rebuilds the whole cache).
"""

import contextlib
import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterable
from typing import Any

import msgspec
import zmq

from tercel.cache.events import CLEARED, Block, Change, Journal
from tercel.cache.keys import KeyScheme
from tercel.core.errors import LoadError
from tercel.core.events_config import LOOPBACK_HOSTS, EventsConfig, tcp_address

logger = logging.getLogger("tercel")

SNAPSHOT = b"snapshot"  # eight bytes, which SGLang would read as a sequence number in the far future
END_OF_REPLAY = [b"", b"", b"\xff" * 8, b""]


class EventPublisher:
    """Publishes what its `journal` collects. Only the engine loop's thread calls `publish`, which never blocks."""

    def __init__(self, config: EventsConfig, keys: KeyScheme, page_size: int, dp_rank: int = 0) -> None:
        self._dp_rank = dp_rank
        self.boot_id = uuid.uuid4().hex
        self._config = config
        self._topic = config.topic.encode()
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._socket, self.endpoint = self._open(zmq.PUB, config.endpoint, bool(config.bind), config.hwm)
        self._lock = threading.Lock()  # guards the next three fields, which the replay thread reads
        self._sequence = 0
        self._batches: deque[tuple[int, bytes]] = deque(maxlen=config.buffer_steps)
        self._blocks: dict[int, Block] = {}  # as of the last batch; parents come before their children
        self.journal = Journal(keys, page_size, namespaced=config.format == "dynamo")
        self.replay_endpoint: str | None = None
        if config.replay_endpoint is not None:
            # Room for one whole replay. A peer that asks again and again without reading loses the rest.
            room = min(2 * config.buffer_steps + 2, 2**31 - 1)
            socket, self.replay_endpoint = self._open(zmq.ROUTER, config.replay_endpoint, True, room)
            threading.Thread(target=self._answer, args=(socket,), name="kv-replay", daemon=True).start()
        self.publish()

    def publish(self) -> None:
        if not (changes := self.journal.take()):
            return
        sequence = self._sequence
        batch = self._encode(changes)
        with self._lock:
            for kind, block in changes:
                if block is None:
                    self._blocks.clear()
                elif kind == "stored":
                    self._blocks[block.hash] = block
                else:
                    del self._blocks[block.hash]
            self._batches.append((sequence, batch))
            self._sequence += 1
        self._socket.send_multipart([self._topic, sequence.to_bytes(8), batch])

    def describe(self) -> dict[str, Any] | None:
        """Where a router finds this publisher, for /server_info. None unless the publisher listens on TCP."""
        if not self._config.bind or not (address := tcp_address(self.endpoint)):
            return None
        description = {"publisher": "zmq", "endpoint_host": address[0], "endpoint_port_base": address[1]}
        description |= {"topic": self._config.topic, "block_size": self.journal.page_size, "dp_size": 1}
        if replay := tcp_address(self.replay_endpoint or ""):
            description["replay_endpoint_port_base"] = replay[1]
        return description | {"boot_id": self.boot_id}

    def close(self) -> None:
        self._socket.close()
        self._context.term()

    def _open(self, kind: int, endpoint: str, bind: bool, room: int) -> "tuple[zmq.Socket[bytes], str]":
        socket = self._context.socket(kind)
        socket.sndhwm = room
        socket.maxmsgsize = 1024
        socket.ipv6 = "[" in endpoint
        try:
            if address := tcp_address(endpoint):
                endpoint = f"tcp://{address[0]}:{address[1]}"
            (socket.bind if bind else socket.connect)(endpoint)
        except (zmq.ZMQError, ValueError) as error:
            self._context.destroy()
            raise LoadError(f"--kv-events-config: cannot {'bind' if bind else 'reach'} {endpoint}: {error}") from None
        if bind and address and address[0] not in LOOPBACK_HOSTS:
            logger.warning("KV events on %s hold the prompts' tokens, and no API key guards them", endpoint)
        return socket, socket.getsockopt_string(zmq.LAST_ENDPOINT) if bind else endpoint

    def _encode(self, changes: Iterable[Change]) -> bytes:
        return msgspec.msgpack.encode([time.time(), self.journal.as_events(changes), self._dp_rank])

    def _answer(self, socket: "zmq.Socket[bytes]") -> None:
        with socket, contextlib.suppress(zmq.ContextTerminated):
            while True:
                peer, *request = socket.recv_multipart()
                if len(request) == 2 and len(request[1]) == 8:
                    replies = [self._snapshot()] if request[1] == SNAPSHOT else self._replay(int.from_bytes(request[1]))
                    for reply in replies:
                        socket.send_multipart([peer, *reply])

    def _replay(self, start: int) -> list[list[bytes]]:
        with self._lock:
            batches = [entry for entry in self._batches if entry[0] >= start]
        return [*([b"", self._topic, sequence.to_bytes(8), batch] for sequence, batch in batches), END_OF_REPLAY]

    def _snapshot(self) -> list[bytes]:
        with self._lock:
            sequence = self._sequence
            blocks = list(self._blocks.values())
        changes: list[Change] = [("stored", block) for block in blocks]
        return [b"", self.boot_id.encode(), sequence.to_bytes(8), self._encode([CLEARED, *changes])]
