"""Keeps a KV indexer up to date from a publisher, through gaps and restarts."""

import asyncio
import time

import zmq
import zmq.asyncio

from tercel.cache.publisher import END_OF_REPLAY, SNAPSHOT
from tercel.fleet.card import EventSource
from tercel.fleet.indexer import KvIndexer
from tercel.fleet.os_errors import is_lack_of_files

_ANSWER_MILLISECONDS = 5000
_RETRY_SECONDS = 30.0  # after the replay socket failed to answer; live events go on meanwhile


class KvSubscriber:
    """Subscribes to one cache's KV events, and passes them to its indexer in order.

    A publisher sends no heartbeat, and a new subscriber misses the first batches. So the subscriber also asks for a
    replay at every `interval`, starting at the last batch that it has. If that batch has changed, the worker restarted.
    """

    def __init__(self, source: EventSource, indexer: KvIndexer, interval: float) -> None:
        self._source = source
        self._indexer = indexer
        self._interval = interval
        self._next_batch = 0
        self._last_batch: bytes | None = None
        # Whether the indexer has all batches before `_next_batch`, or is known never to get them.
        self._complete = False
        self._ask_after = 0.0  # when to try a replay socket again that did not answer
        self._replay_socket: zmq.asyncio.Socket | None = None

    async def run(self) -> None:
        while True:
            try:
                with _connect(zmq.SUB, self._source.endpoint) as live:
                    live.subscribe(self._source.topic)
                    await self._follow(live)
            except zmq.ZMQError as error:
                if not is_lack_of_files(error):
                    self._indexer.degrade(f"cannot follow {self._source.endpoint!r}: {error}")
                    return
            finally:
                self._close_replay_socket()
            await asyncio.sleep(self._interval)

    async def _follow(self, live: zmq.asyncio.Socket) -> None:
        last_live = -1
        due = 0.0
        while True:
            await asyncio.sleep(0)  # a socket that is always ready would never yield
            if time.monotonic() >= due:
                await self._catch_up()
                due = time.monotonic() + self._interval
            if not await live.poll(int(1000 * self._interval)):
                continue
            frames = await live.recv_multipart()
            if len(frames) != 3:
                continue
            sequence = int.from_bytes(frames[1])
            if sequence <= last_live:
                self._start_over()
            last_live = sequence
            if sequence == self._next_batch == 0:  # nothing came before it
                self._indexer.state = "synced"
                self._complete = True
            if sequence > self._next_batch or not self._complete:
                await self._catch_up()
            if sequence >= self._next_batch:
                self._take(sequence, frames[2])

    async def _catch_up(self) -> None:
        """Fetch the batches that were missed, or else rebuild the index."""
        if self._source.replay_endpoint is None or time.monotonic() < self._ask_after:
            self._accept_loss("there is no replay socket to ask for earlier events")
            return
        try:
            if self._complete and await self._replay():
                return
            self._start_over()
            self._indexer.resyncs += 1
            if self._source.boot_id is None:
                await self._replay_all()
            else:
                await self._snapshot()
        except zmq.Again:
            self._close_replay_socket()  # a late answer must not pass for the next one
            self._ask_after = time.monotonic() + _RETRY_SECONDS
            self._accept_loss(f"{self._source.replay_endpoint} does not answer")

    async def _replay(self) -> bool:
        """Fetch the batches after the last one received. Returns False if the index has to be rebuilt instead."""
        was_silent = self._ask_after > 0
        self._ask_after = 0.0
        if self._indexer.state == "degraded" and (was_silent or self._source.boot_id is not None):
            return False
        start = max(self._next_batch - 1, 0)
        batches = await self._ask_for_batches(start)
        if self._next_batch:
            if not batches or batches[0][0] != start or self._last_batch not in (None, batches[0][1]):
                return False
            self._last_batch = batches.pop(0)[1]
        for sequence, batch in batches:
            self._take(sequence, batch)
        return self._complete

    async def _replay_all(self) -> None:
        batches = await self._ask_for_batches(0)
        self._indexer.state = "synced"
        for sequence, batch in batches:
            self._take(sequence, batch)
        self._complete = True

    async def _snapshot(self) -> None:
        socket = await self._ask(SNAPSHOT)
        *_, boot_id, sequence, batch = await socket.recv_multipart()
        if boot_id.decode(errors="replace") != self._source.boot_id:
            self._indexer.degrade("its publisher is not the one on its card")  # until the card is read again
        elif not self._indexer.apply(batch):
            self._indexer.degrade("its snapshot cannot be read")
        self._next_batch = int.from_bytes(sequence)
        self._complete = True

    def _take(self, sequence: int, batch: bytes) -> None:
        if sequence != self._next_batch:
            self._indexer.degrade(f"batches {self._next_batch} to {sequence - 1} are lost")
        if not self._indexer.apply(batch):
            self._indexer.degrade("its events do not add up")
        self._next_batch = sequence + 1
        self._last_batch = batch

    def _start_over(self) -> None:
        self._indexer.index.clear()
        self._indexer.state = "syncing"
        self._next_batch = 0
        self._last_batch = None
        self._complete = False

    def _accept_loss(self, reason: str) -> None:
        if not self._complete:
            self._indexer.degrade(reason)
            self._complete = True

    async def _ask_for_batches(self, start: int) -> list[tuple[int, bytes]]:
        socket = await self._ask(start.to_bytes(8))
        batches = []
        while True:
            frames = await socket.recv_multipart()
            if frames[-2:] == END_OF_REPLAY[-2:]:  # older releases of SGLang send no topic
                break
            if len(frames) >= 3:
                batches.append((int.from_bytes(frames[-2]), frames[-1]))
        return batches

    async def _ask(self, request: bytes) -> zmq.asyncio.Socket:
        self._replay_socket = self._replay_socket or _connect(zmq.DEALER, str(self._source.replay_endpoint))
        await self._replay_socket.send_multipart([b"", request])
        return self._replay_socket

    def _close_replay_socket(self) -> None:
        if self._replay_socket is not None:
            self._replay_socket.close()
        self._replay_socket = None


def _connect(kind: int, endpoint: str) -> zmq.asyncio.Socket:
    socket = zmq.asyncio.Context.instance().socket(kind)
    socket.linger = 0
    socket.ipv6 = "[" in endpoint
    socket.rcvtimeo = _ANSWER_MILLISECONDS
    socket.sndtimeo = _ANSWER_MILLISECONDS
    socket.connect(endpoint)
    return socket
