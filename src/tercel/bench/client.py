"""Times one streamed request to an OpenAI-compatible server."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

import httpx

from tercel.core.errors import TercelError

_ERROR_CHARACTERS = 300


@dataclass(slots=True)
class Endpoint:
    """A server under test. `fields` go into each request to that server."""

    name: str
    url: str  # with or without /v1
    fields: dict[str, Any] = field(default_factory=dict)

    def route(self, path: str) -> str:
        return f"{self.url.rstrip('/').removesuffix('/v1')}/v1/{path}"


@dataclass(slots=True)
class Query:
    """A request to send, and the category under which to report it."""

    category: str
    body: dict[str, Any]  # with `messages` for chat, or else `prompt`


@dataclass(slots=True)
class Timing:
    """One timed request. Times are readings of one clock, in seconds; token counts are the server's own."""

    category: str
    started: float
    first_text: float | None = None
    last_text: float | None = None
    ended: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    text: str = ""
    error: str | None = None

    @property
    def first_token_seconds(self) -> float:
        """The time to first token (TTFT)."""
        return (self.first_text or self.ended) - self.started

    @property
    def decode_seconds(self) -> float | None:
        """The time that all tokens but the first took, or None for a reply that came in one piece."""
        return self.ended - self.first_text if self.first_text and self.last_text != self.first_text else None


async def served_model(http: httpx.AsyncClient, endpoint: Endpoint) -> str:
    """Ask the server for the name of its first model."""
    try:
        response = await http.get(endpoint.route("models"))
        if response.is_error:
            raise TercelError(f"{endpoint.route('models')} answered {_describe(response)}")
        return str(response.json()["data"][0]["id"])
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise TercelError(f"cannot reach {endpoint.url}: {str(error) or type(error).__name__}") from None
    except (ValueError, LookupError, TypeError):
        raise TercelError(f"{endpoint.route('models')} lists no model; name it with --model") from None


async def time_request(http: httpx.AsyncClient, endpoint: Endpoint, query: Query) -> Timing:
    """Send the query as a stream, and time the reply. A failure is returned in `Timing.error`, not raised."""
    body = query.body | endpoint.fields | {"stream": True, "stream_options": {"include_usage": True}}
    url = endpoint.route("chat/completions" if "messages" in body else "completions")
    timing = Timing(query.category, time.perf_counter())
    try:
        async with http.stream("POST", url, json=body) as response:
            if response.is_error:
                await response.aread()
                raise TercelError(_describe(response))
            await _read_stream(response, timing)
    except (httpx.HTTPError, httpx.InvalidURL, TercelError) as error:
        timing.error = str(error)[:_ERROR_CHARACTERS] or type(error).__name__
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        timing.error = f"not in OpenAI's format: {error!r}"[:_ERROR_CHARACTERS]
    timing.ended = timing.ended or time.perf_counter()
    return timing


async def _read_stream(response: httpx.Response, timing: Timing) -> None:
    rest = b""
    has_usage = False
    # Split bytes, because text would also be split at the Unicode line separators that a reply may hold.
    async for data in response.aiter_bytes():
        now = time.perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            chunk = json.loads(line[5:])
            if chunk.get("error"):
                raise TercelError(str(chunk["error"]))
            for choice in chunk.get("choices") or ():
                _note_choice(choice, timing, now)
            if usage := chunk.get("usage"):
                has_usage = True
                timing.prompt_tokens = usage["prompt_tokens"]
                timing.output_tokens = usage["completion_tokens"]
                timing.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    if not timing.ended:
        raise TercelError("the stream ended without a finish reason")
    if not has_usage:
        raise TercelError("the server reported no usage, so its tokens cannot be counted")


def _note_choice(choice: dict[str, Any], timing: Timing, now: float) -> None:
    delta = choice.get("delta") or {}
    if text := choice.get("text") or delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning"):
        timing.first_text = timing.first_text or now
        timing.last_text = now
        timing.text += text
    if choice.get("finish_reason"):
        timing.ended = now


def _describe(response: httpx.Response) -> str:
    return f"HTTP {response.status_code}: {response.text[:_ERROR_CHARACTERS]}"
