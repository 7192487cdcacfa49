"""Chooses the prompts, and sends them to servers that take turns."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import httpx

from tercel.bench.client import Endpoint, Query, Timing, served_model, time_request
from tercel.core.errors import TercelError
from tercel.text.prompt_file import PromptRecord

T = TypeVar("T")

# A server's turn has this many times `concurrency` requests, so that little of it is spent on a draining batch.
_WAVES_PER_TURN = 4


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """Cut the items into `count` equal parts, and return the middle item of each part."""
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def fixed_sample(prompts: Sequence[PromptRecord], per_category: int) -> list[PromptRecord]:
    """Choose the same prompts every time, evenly spaced through each category."""
    categories: dict[str, list[PromptRecord]] = {}
    for prompt in prompts:
        categories.setdefault(prompt.category, []).append(prompt)
    return [prompt for members in categories.values() for prompt in evenly_spaced(members, per_category)]


def as_query(prompt: PromptRecord, **fields: Any) -> Query:
    content = {"prompt": prompt.prompt} if prompt.messages is None else {"messages": prompt.messages}
    return Query(prompt.category, {**content, **fields})


def run_load(
    endpoints: Sequence[Endpoint],
    queries: Sequence[Query],
    concurrency: int = 1,
    api_key: str | None = None,
    timeout: float = 600.0,
    on_timing: Callable[[], object] = lambda: None,
    on_round: Callable[[], object] = lambda: None,
) -> dict[str, list[Timing]]:
    """Send every query to every endpoint, after one untimed request each. The timings are in the queries' order.

    Only one endpoint works at a time. The turns rotate, so that a machine's drift hits all endpoints alike.
    `on_round` is called after each round, in which every endpoint has had one turn.
    """

    async def run() -> dict[str, list[Timing]]:
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        # A fresh connection for each request: a server may close an idle connection just as its turn comes.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(headers=headers, timeout=timeout, limits=limits, trust_env=False) as http:
            ready = [await _warm_up(http, endpoint, queries[0]) for endpoint in endpoints]
            timings: dict[str, list[Timing]] = {endpoint.name: [] for endpoint in endpoints}
            size = _queries_per_turn(concurrency) if len(endpoints) > 1 else len(queries)
            for start in range(0, len(queries), size):
                turn = queries[start : start + size]
                for endpoint in ready:
                    timings[endpoint.name] += await _take_turn(http, endpoint, turn, concurrency, on_timing)
                ready.append(ready.pop(0))
                on_round()
            return timings

    return asyncio.run(run())


def _queries_per_turn(concurrency: int) -> int:
    return 1 if concurrency == 1 else _WAVES_PER_TURN * concurrency


async def _warm_up(http: httpx.AsyncClient, endpoint: Endpoint, like: Query) -> Endpoint:
    """Send a short request to the same route as `like`. Return the endpoint with `model` in its fields."""
    if "model" not in endpoint.fields:
        endpoint = replace(endpoint, fields=endpoint.fields | {"model": await served_model(http, endpoint)})
    greeting = {"messages": [{"role": "user", "content": "Hi"}]} if "messages" in like.body else {"prompt": "Hi"}
    timing = await time_request(http, endpoint, Query("", {**greeting, "max_tokens": 4}))
    if timing.error:
        raise TercelError(f"{endpoint.url} failed its first request: {timing.error}")
    return endpoint


async def _take_turn(
    http: httpx.AsyncClient,
    endpoint: Endpoint,
    queries: Sequence[Query],
    concurrency: int,
    on_timing: Callable[[], object],
) -> list[Timing]:
    timings: dict[int, Timing] = {}

    async def client(waiting: Iterator[tuple[int, Query]]) -> None:
        for index, query in waiting:
            timings[index] = await time_request(http, endpoint, query)
            on_timing()

    waiting = enumerate(queries)
    clients = [client(waiting) for _ in range(min(concurrency, len(queries)))]
    await asyncio.gather(*clients)
    return [timings[index] for index in range(len(queries))]
