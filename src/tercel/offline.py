"""`tercel.Engine`: the engine inside your own program, in the shape of `sglang.Engine`."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Iterator
from queue import SimpleQueue
from typing import Any, Self

from tercel.core.errors import RequestError, TercelError
from tercel.core.output import Delta
from tercel.engine.build import build_engine
from tercel.engine.thread import EngineThread, refuse_role
from tercel.protocol import status
from tercel.protocol.fields import Fields, Object
from tercel.protocol.flags import engine_config
from tercel.protocol.replies import GenerateCall
from tercel.protocol.requests import GENERATE_OPTIONS, RequestReader


class Engine:
    """Takes the flags of `tercel serve` as keywords, and raises `LoadError` if it cannot start.

    Calls from several threads or tasks are batched together.
    """

    def __init__(self, model_path: Any = None, *, incremental_streaming_output: bool = False, **flags: Any) -> None:
        refuse_role(config := engine_config({"model_path": model_path} | flags))
        loop = build_engine(config)
        self._reader = RequestReader(loop.info, loop.tokenizer)
        self._incremental = incremental_streaming_output
        self._thread = EngineThread(loop)
        self._stop = weakref.finalize(self, self._thread.stop)

    def generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: Object | list[Object] | None = None,
        input_ids: list[int] | list[list[int]] | None = None,
        **options: Any,
    ) -> Any:
        """The reply of /generate, whose other fields are the `options`: a dict, or a list for a batch or `n` > 1.

        With `stream=True`, an iterator of chunks; dropping it aborts the requests. Raises `RequestError`.
        """
        call = self._read(prompt, sampling_params, input_ids, options)
        chunks = self._chunks(call)
        if call.stream:
            return chunks
        for _ in chunks:
            pass
        return call.result()

    async def async_generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: Object | list[Object] | None = None,
        input_ids: list[int] | list[list[int]] | None = None,
        **options: Any,
    ) -> Any:
        """`generate` for asyncio. With `stream=True`, the result is an asynchronous iterator."""
        call = self._read(prompt, sampling_params, input_ids, options)
        chunks = self._async_chunks(call)
        if call.stream:
            return chunks
        async for _ in chunks:
            pass
        return call.result()

    def flush_cache(self) -> bool:
        """Empty the prefix cache. Does nothing and returns False while requests are running."""
        outcome: SimpleQueue[bool] = SimpleQueue()
        self._thread.tracker.flush_cache(outcome.put)
        return outcome.get()

    def get_server_info(self) -> Object:
        return status.server_info(self._thread.info, self._thread.tracker.load)

    def get_model_info(self) -> Object:
        return status.model_info(self._thread.info)

    def shutdown(self) -> None:
        """Stop the engine and free its memory. Open calls end with a `TercelError`."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _read(self, prompt: Any, sampling_params: Any, input_ids: Any, options: Object) -> GenerateCall:
        if unknown := options.keys() - GENERATE_OPTIONS:
            raise RequestError(f"generate() has no argument {min(unknown)}")
        fields = Fields({"prompt": prompt, "sampling_params": sampling_params, "input_ids": input_ids} | options)
        return GenerateCall(self._reader, fields, self._incremental, text_field="prompt")

    def _chunks(self, call: GenerateCall) -> Iterator[Object]:
        with contextlib.closing(self._thread.deltas(call.requests)) as deltas:
            for delta in deltas:
                yield from call.push([delta])

    async def _async_chunks(self, call: GenerateCall) -> AsyncIterator[Object]:
        events = asyncio.get_running_loop()
        inbox: asyncio.Queue[Delta | TercelError] = asyncio.Queue()

        def listen(event: Delta | TercelError) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's event loop may have closed
                events.call_soon_threadsafe(inbox.put_nowait, event)

        self._thread.tracker.submit(call.requests, listen)
        try:
            unfinished = len(call.requests)
            while unfinished:
                event = await inbox.get()
                if isinstance(event, TercelError):
                    raise event
                unfinished -= event.finish is not None
                for chunk in call.push([event]):
                    yield chunk
        finally:
            self._thread.tracker.cancel(call.requests, listen)
