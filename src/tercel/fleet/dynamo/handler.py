"""Runs each request that Dynamo delivers, for as long as its client stays, and tells Dynamo the kind of a failure."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from dynamo.llm.exceptions import EngineShutdown, HttpError, InvalidArgument
from dynamo.runtime import Context

from tercel.core.errors import ContextLengthExceeded, RequestError, TercelError
from tercel.core.output import Delta
from tercel.engine.tracker import EngineUnavailable
from tercel.fleet.dynamo.prefill import PrefillCall
from tercel.fleet.dynamo.text import read_text_call
from tercel.fleet.dynamo.tokens import TokenBody, TokenCall
from tercel.protocol.call import Call
from tercel.protocol.fields import Object, read_object
from tercel.server.service import Service

logger = logging.getLogger("tercel")

# What Dynamo sends to an idle worker, in either mode, to see that it still generates.
PROBE = {"token_ids": [0], "stop_conditions": {"max_tokens": 1, "ignore_eos": True}, "_HEALTH_CHECK": True}
_BUSY_ANSWER = {"token_ids": [], "finish_reason": "length"}


class Handler:
    """The endpoint that Dynamo calls."""

    def __init__(self, service: Service, text_mode: bool) -> None:
        self._service = service
        self._text_mode = text_mode
        self._reader = ThreadPoolExecutor(1, "tercel-reader")  # a long prompt then delays no stream

    async def generate(self, request: Object, context: Context) -> AsyncIterator[Object]:
        engine_client = self._service.engine_client
        ending = "ended"
        started = time.monotonic()
        try:
            # A busy worker answers a probe at once. If the probe queued behind a long step, Dynamo would see a hang.
            if _is_probe(request) and len(engine_client.tracker):
                if not engine_client.healthy:
                    raise EngineUnavailable("the engine is not answering")
                yield _BUSY_ANSWER
                return
            engine_client.check_room(1)
            call = await asyncio.get_running_loop().run_in_executor(self._reader, self._read, request, context.id())
            async with contextlib.aclosing(self._run(call, context)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except RequestError as error:
            ending = "was refused"
            # Dynamo passes on only the message, and some clients look for the code.
            code = f" ({error.code})" if isinstance(error, ContextLengthExceeded) else ""
            raise InvalidArgument(f"{error}{code}") from None
        except EngineUnavailable as error:
            ending = "was turned away"
            # After `EngineShutdown`, Dynamo migrates the request and avoids the worker for some seconds. That is too
            # much for a queue that is merely full, which gets a 503.
            raise (EngineShutdown(str(error)) if engine_client.refusal else HttpError(503, str(error))) from None
        except Exception:
            ending = "failed"
            logger.exception("A request failed through a bug in Tercel")
            raise RuntimeError("an internal error") from None  # Dynamo would blame the client for a ValueError
        finally:
            if self._service.config.log_requests:
                logger.info("Request %r %s after %.3f s", context.id(), ending, time.monotonic() - started)

    def _read(self, request: Object, request_id: str) -> Call:
        model = replace(self._service.model, encodes_logprobs=False)  # Dynamo encodes the chunks itself
        is_probe = _is_probe(request)
        if self._text_mode and not is_probe:
            return read_text_call(model, request)
        if model.info.config.disaggregation_mode == "prefill" and not is_probe:
            # Dynamo has cut `max_tokens` to 1 and left `min_tokens`, so only the decode worker can check the two.
            stops = TokenBody.read(request).stop_conditions | {"min_tokens": None}
            return PrefillCall(TokenCall(model, request | {"stop_conditions": stops}, request_id).requests[0])
        return TokenCall(model, request, request_id)

    async def _run(self, call: Call, context: Context) -> AsyncGenerator[Object, None]:
        engine_client = self._service.engine_client
        observe = self._service.metrics.observer(call.requests, streaming=True)
        inbox: asyncio.Queue[Delta | TercelError | None] = asyncio.Queue()

        def listen(outcome: Delta | TercelError) -> None:
            if isinstance(outcome, Delta):
                observe(outcome)
            inbox.put_nowait(outcome)

        engine_client.submit(call.requests, listen)
        stopped = context.async_killed_or_stopped()  # Dynamo does not wake a generator that waits
        stopped.add_done_callback(lambda _: inbox.put_nowait(None))
        try:
            unfinished = len(call.requests)
            while unfinished:
                outcome = await inbox.get()
                if outcome is None:
                    return
                if isinstance(outcome, TercelError):
                    raise outcome
                unfinished -= outcome.finish is not None
                for chunk in call.push([outcome]):
                    yield chunk
            for chunk in call.last_chunks():
                yield chunk
        finally:
            stopped.cancel()
            engine_client.tracker.cancel(call.requests, listen)


def _is_probe(request: Object) -> bool:
    return read_object("the body", request).get("_HEALTH_CHECK") is True
