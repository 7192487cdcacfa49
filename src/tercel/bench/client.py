"""Times one streamed request to an OpenAI-compatible server."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

import httpx

from tercel.core.errors import TercelError

_ERROR_CHARACTERS = 300


@dataclass(slots=True)
class Target:
    """A server under test. `fields` go into each of its requests."""

    name: str
    url: str  # with or without /v1
    fields: dict[str, Any] = field(default_factory=dict)

    def route(self, path: str) -> str:
        return f"{self.url.rstrip('/').removesuffix('/v1')}/v1/{path}"


@dataclass(slots=True)
class Query:
    category: str
    body: dict[str, Any]  # with `messages` for chat, or else `prompt`


@dataclass(slots=True)
class Sample:
    """One request. Times are readings of one clock, in seconds; token counts are the server's own."""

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
        return (self.first_text or self.ended) - self.started

    @property
    def decode_seconds(self) -> float | None:
        """For all tokens but the first. A reply that came in one piece says nothing about it."""
        return self.ended - self.first_text if self.first_text and self.last_text != self.first_text else None


async def served_model(http: httpx.AsyncClient, target: Target) -> str:
    try:
        response = await http.get(target.route("models"))
        if response.is_error:
            raise TercelError(f"{target.route('models')} answered {_describe(response)}")
        return str(response.json()["data"][0]["id"])
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise TercelError(f"cannot reach {target.url}: {str(error) or type(error).__name__}") from None
    except (ValueError, LookupError, TypeError):
        raise TercelError(f"{target.route('models')} lists no model; name it with --model") from None


async def time_request(http: httpx.AsyncClient, target: Target, query: Query) -> Sample:
    """A failure goes into the sample."""
    body = query.body | target.fields | {"stream": True, "stream_options": {"include_usage": True}}
    url = target.route("chat/completions" if "messages" in body else "completions")
    sample = Sample(query.category, time.perf_counter())
    try:
        async with http.stream("POST", url, json=body) as response:
            if response.is_error:
                await response.aread()
                raise TercelError(_describe(response))
            await _read_stream(response, sample)
    except (httpx.HTTPError, httpx.InvalidURL, TercelError) as error:
        sample.error = str(error)[:_ERROR_CHARACTERS] or type(error).__name__
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        sample.error = f"not in OpenAI's format: {error!r}"[:_ERROR_CHARACTERS]
    sample.ended = sample.ended or time.perf_counter()
    return sample


async def _read_stream(response: httpx.Response, sample: Sample) -> None:
    rest = b""
    has_usage = False
    # Lines are cut as bytes: text would also be cut at the Unicode line separators that a reply may hold.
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
                _note_choice(choice, sample, now)
            if usage := chunk.get("usage"):
                has_usage = True
                sample.prompt_tokens = usage["prompt_tokens"]
                sample.output_tokens = usage["completion_tokens"]
                sample.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    if not sample.ended:
        raise TercelError("the stream ended without a finish reason")
    if not has_usage:
        raise TercelError("the server reported no usage, so its tokens cannot be counted")


def _note_choice(choice: dict[str, Any], sample: Sample, now: float) -> None:
    delta = choice.get("delta") or {}
    if text := choice.get("text") or delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning"):
        sample.first_text = sample.first_text or now
        sample.last_text = now
        sample.text += text
    if choice.get("finish_reason"):
        sample.ended = now


def _describe(response: httpx.Response) -> str:
    return f"HTTP {response.status_code}: {response.text[:_ERROR_CHARACTERS]}"
