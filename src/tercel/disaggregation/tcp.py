"""The transport over TCP, on one thread of its own.

The fetcher sends `_QUESTION`. The answer is one byte, `_YES` or `_NO`, and then chunks of pages, each followed by its
checksum. Both sides work out every size from their own page size, so a peer cannot choose how much is allocated.
"""

import asyncio
import contextlib
import socket
import struct
import threading
from collections.abc import Coroutine, Iterator, Sequence

import numpy as np
import xxhash

from tercel.backends.base import KV_BYTES, Halves
from tercel.cache.page_bytes import Page, Pages
from tercel.core.hand_off import TRANSFER_VERSION
from tercel.disaggregation.transport import KEY_BYTES, Address

_MAGIC = b"tercelk%d" % TRANSFER_VERSION
_QUESTION = struct.Struct(f"<8s{KEY_BYTES}sII")  # the magic, the key, the first page, the number of pages
_YES = b"\1"
_NO = b"\0"
_CHECKSUM_BYTES = 8
_CHUNK_BYTES = 2**20  # or one page, if that is more
_SILENT_SECONDS = 10.0  # after which a peer counts as dead
_MOST_STRANGERS = 256  # connections that have sent no key yet; beyond this many, the oldest is closed


class _Transfer:
    def __init__(self, pages: Sequence[Page]) -> None:
        self.pages = list(pages)
        self.moved = 0
        self.done = False
        self.stopped = False
        self.failure: str | None = None
        self.copying = threading.Lock()  # held for one chunk's copy, never while waiting for the peer

    def stop(self) -> int:
        with self.copying:
            self.stopped = True
            return self.moved


class TcpTransport:
    def __init__(self, pages: Pages, timeout: float) -> None:
        self._pages = pages
        self._timeout = timeout
        self._ended = threading.Event()
        self._event_loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._offers: dict[bytes, asyncio.Future[tuple[socket.socket, int, int]]] = {}
        self._strangers: dict[socket.socket, asyncio.Task[None]] = {}
        self._thread = threading.Thread(target=self._event_loop.run_forever, name="tercel-transfer", daemon=True)
        self._thread.start()

    def listen(self, host: str, port: int) -> Address:
        listener = socket.create_server((host, port), family=_family(host), backlog=_MOST_STRANGERS)
        listener.setblocking(False)
        self._event_loop.call_soon_threadsafe(self._start, self._accept(listener))
        return host, listener.getsockname()[1]

    def offer(self, key: bytes, pages: Sequence[Page]) -> _Transfer:
        transfer = _Transfer(pages)
        claim = self._event_loop.create_future()
        self._offers[key] = claim  # on the caller's thread, since a peer may send the key before `_send` has started
        return self._run(transfer, self._send(transfer, key, claim))

    def fetch(self, peer: Address, key: bytes, first: int, pages: Sequence[Page]) -> _Transfer:
        transfer = _Transfer(pages)
        return self._run(transfer, self._receive(transfer, peer, key, first))

    def wait(self, seconds: float) -> None:
        self._ended.wait(seconds)
        self._ended.clear()

    def close(self) -> None:
        async def cancel_all() -> None:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(cancel_all(), self._event_loop).result()
        self._event_loop.call_soon_threadsafe(self._event_loop.stop)
        self._thread.join()
        self._event_loop.close()

    def _run(self, transfer: _Transfer, work: Coroutine[None, None, None]) -> _Transfer:
        async def until_deadline() -> None:
            try:
                async with asyncio.timeout(self._timeout) as deadline:
                    await work
            except TimeoutError:
                late = f"{self._timeout:g} seconds passed (--disaggregation-timeout)"
                transfer.failure = late if deadline.expired() else "the peer fell silent"
            except OSError as error:
                transfer.failure = str(error)
            finally:
                transfer.done = True
                self._ended.set()

        self._event_loop.call_soon_threadsafe(self._start, until_deadline())
        return transfer

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := self._event_loop.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                try:
                    peer, _ = await self._event_loop.sock_accept(listener)
                except OSError:  # out of file descriptors, say
                    await asyncio.sleep(0.1)
                    continue
                if len(self._strangers) >= _MOST_STRANGERS:
                    self._strangers.pop(next(iter(self._strangers))).cancel()
                self._strangers[peer] = self._start(self._greet(peer))
                await asyncio.sleep(0)  # accepting does not yield while more connections wait

    async def _greet(self, peer: socket.socket) -> None:
        question = bytearray(_QUESTION.size)
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            cleanup.enter_context(peer)
            try:
                await self._fill(peer, memoryview(question))
            finally:
                self._strangers.pop(peer, None)
            magic, key, first, count = _QUESTION.unpack(question)
            claim = self._offers.get(key) if magic == _MAGIC else None
            if claim is None or claim.done():
                await self._event_loop.sock_sendall(peer, _NO)
            else:
                claim.set_result((peer, first, count))
                cleanup.pop_all()

    async def _send(
        self, transfer: _Transfer, key: bytes, claim: asyncio.Future[tuple[socket.socket, int, int]]
    ) -> None:
        try:
            peer, first, count = await claim
        finally:
            del self._offers[key]
        with peer:
            if transfer.stopped:
                await self._event_loop.sock_sendall(peer, _NO)
                return
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            wanted = self._pages.needed(transfer.pages, first, first + count)
            if wanted is None:
                raise ConnectionError("the peer asked for pages that were not offered")
            await self._event_loop.sock_sendall(peer, _YES)
            for pages, data, frame in self._chunks(wanted):
                with transfer.copying:
                    if transfer.stopped:
                        return
                    self._pages.read(pages, data)
                    transfer.moved += len(pages)
                frame[-_CHECKSUM_BYTES:] = xxhash.xxh3_64_digest(data.data)
                await self._event_loop.sock_sendall(peer, frame)
                await asyncio.sleep(0)  # a fast peer must not keep the others waiting

    async def _receive(self, transfer: _Transfer, address: Address, key: bytes, first: int) -> None:
        answer = bytearray(1)
        with socket.socket(_family(address[0])) as peer:
            peer.setblocking(False)
            await asyncio.wait_for(self._event_loop.sock_connect(peer, address), _SILENT_SECONDS)
            await self._event_loop.sock_sendall(peer, _QUESTION.pack(_MAGIC, key, first, len(transfer.pages)))
            await self._fill(peer, memoryview(answer))
            if answer != _YES:
                raise ConnectionError("the hand-off has expired, was collected or withdrawn, or is for another prompt")
            for pages, data, frame in self._chunks(transfer.pages):
                await self._fill(peer, frame)
                if frame[-_CHECKSUM_BYTES:] != xxhash.xxh3_64_digest(data.data):
                    raise ConnectionError("the pages were damaged on their way")
                with transfer.copying:
                    if transfer.stopped:
                        return
                    self._pages.write(pages, data)
                    transfer.moved += len(pages)
                await asyncio.sleep(0)

    def _chunks(self, pages: list[Page]) -> Iterator[tuple[list[Page], Halves, memoryview]]:
        """Yield each chunk's pages, a buffer for their values, and its frame: that buffer's bytes and the checksum."""
        extra = _CHECKSUM_BYTES // KV_BYTES
        step = max(_CHUNK_BYTES // max(self._pages.kv_values * KV_BYTES, 1), 1)
        chunks = [pages[start : start + step] for start in range(0, len(pages), step)]
        buffer = np.empty(max(map(self._pages.values, chunks), default=0) + extra, np.uint16)
        for chunk in chunks:
            values = self._pages.values(chunk)
            yield chunk, buffer[:values], buffer[: values + extra].data.cast("B")

    async def _fill(self, peer: socket.socket, room: memoryview) -> None:
        while room:
            async with asyncio.timeout(_SILENT_SECONDS):
                count = await self._event_loop.sock_recv_into(peer, room)
            if not count:
                raise ConnectionError("the peer closed the connection")
            room = room[count:]


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
