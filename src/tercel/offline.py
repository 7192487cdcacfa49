"""`tercel.Engine`: the engine inside your own program, in the shape of `sglang.Engine`."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Iterator
from queue import SimpleQueue
from typing import Any, Self

from tercel.core.config import EngineConfig
from tercel.core.errors import RequestError, TercelError
from tercel.core.output import Delta
from tercel.engine.build import build_engine
from tercel.engine.thread import EngineThread, refuse_role
from tercel.protocol.call import HttpCall
from tercel.protocol.chat_config import ChatConfig
from tercel.protocol.fields import Object
from tercel.protocol.flags import read_keywords
from tercel.protocol.model import ServedModel
from tercel.protocol.openai.chat import ChatBody, ChatCall
from tercel.protocol.sglang import status
from tercel.protocol.sglang.body import EngineArguments, PromptFields
from tercel.protocol.sglang.generate import GenerateCall

_GENERATE_OPTIONS = EngineArguments.known_keys() | PromptFields.known_keys()
# OpenAI's fields that the chat route accepts and ignores.
_BOOKKEEPING = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "verbosity"),
    *("prompt_cache_key", "prompt_cache_retention"),
}
_CHAT_OPTIONS = ChatBody.known_keys() | {"max_completion_tokens"} | _BOOKKEEPING


def start_engine(config: EngineConfig, chat: ChatConfig, progress: bool = False) -> tuple[ServedModel, EngineThread]:
    """Load a model, and run its engine on a thread. The caller must stop that thread."""
    refuse_role(config)
    loop = build_engine(config, progress)
    model = ServedModel.from_config(loop.info, loop.tokenizer, chat)
    if chat.chat_template or chat.tool_call_parser or chat.reasoning_parser:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(loop.close)
            _ = model.chat.format  # read now, so that a bad template stops the start
            on_failure.pop_all()
    return model, EngineThread(loop)


class Engine:
    """A model, loaded into this process.

    It takes the flags of `tercel serve` as keywords, and raises `LoadError` if it cannot start.
    Calls from several threads or tasks are batched together.
    """

    def __init__(self, model_path: Any = None, *, incremental_streaming_output: bool = False, **flags: Any) -> None:
        self._model, self._thread = start_engine(*read_keywords({"model_path": model_path} | flags))
        self._model.incremental_streaming = incremental_streaming_output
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
        return self._answer(self._read(prompt, sampling_params, input_ids, options))

    async def async_generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: Object | list[Object] | None = None,
        input_ids: list[int] | list[list[int]] | None = None,
        **options: Any,
    ) -> Any:
        """`generate` for asyncio. With `stream=True`, the result is an asynchronous iterator."""
        return await self._async_answer(self._read(prompt, sampling_params, input_ids, options))

    def chat(self, messages: list[Object], **options: Any) -> Any:
        """The reply of /v1/chat/completions, whose other fields are the `options`, as a dict.

        With `stream=True`, an iterator of chunks; dropping it aborts the requests. Raises `RequestError`.
        """
        return self._answer(self._read_chat(messages, options))

    async def async_chat(self, messages: list[Object], **options: Any) -> Any:
        """`chat` for asyncio. With `stream=True`, the result is an asynchronous iterator."""
        return await self._async_answer(self._read_chat(messages, options))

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

    def _read(self, prompt: object, sampling_params: object, input_ids: object, options: Object) -> GenerateCall:
        if unknown := options.keys() - _GENERATE_OPTIONS:
            raise RequestError(f"generate() has no argument {min(unknown)}")
        values = {"prompt": prompt, "sampling_params": sampling_params, "input_ids": input_ids} | options
        return GenerateCall(self._model, EngineArguments.read(values), values)

    def _read_chat(self, messages: object, options: Object) -> ChatCall:
        if unknown := options.keys() - _CHAT_OPTIONS:  # the route ignores unknown fields; here they are likely typos
            raise RequestError(f"chat() has no argument {min(unknown)}; it takes the fields of /v1/chat/completions")
        return ChatCall.read(self._model, {"messages": messages} | options)

    def _answer(self, call: HttpCall) -> Object | list[Object] | Iterator[Object]:
        """Run a call. Returns its chunks if it streams, and otherwise its whole reply."""
        chunks = self._chunks(call)
        if call.stream:
            return chunks
        for _ in chunks:
            pass
        return call.result()

    async def _async_answer(self, call: HttpCall) -> Object | list[Object] | AsyncIterator[Object]:
        chunks = self._async_chunks(call)
        if call.stream:
            return chunks
        async for _ in chunks:
            pass
        return call.result()

    def _chunks(self, call: HttpCall) -> Iterator[Object]:
        with contextlib.closing(self._thread.deltas(call.requests)) as deltas:
            for delta in deltas:
                yield from call.push([delta])
        yield from call.last_chunks()

    async def _async_chunks(self, call: HttpCall) -> AsyncIterator[Object]:
        event_loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[Delta | TercelError] = asyncio.Queue()

        def listen(outcome: Delta | TercelError) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's event loop may have closed
                event_loop.call_soon_threadsafe(inbox.put_nowait, outcome)

        self._thread.tracker.submit(call.requests, listen)
        try:
            unfinished = len(call.requests)
            while unfinished:
                outcome = await inbox.get()
                if isinstance(outcome, TercelError):
                    raise outcome
                unfinished -= outcome.finish is not None
                for chunk in call.push([outcome]):
                    yield chunk
            for chunk in call.last_chunks():
                yield chunk
        finally:
            self._thread.tracker.cancel(call.requests, listen)
