"""Which requests go to which server, and when."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import httpx

from tercel.bench.client import Query, Sample, Target, served_model, time_request
from tercel.core.errors import TercelError
from tercel.text.prompt_file import Prompt

T = TypeVar("T")

_WAVES_PER_TURN = 4  # a turn ends with a thinning batch, so it should be several times the concurrency


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def fixed_sample(prompts: Sequence[Prompt], per_category: int) -> list[Prompt]:
    """The same prompts every time, evenly spaced through each category."""
    categories: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        categories.setdefault(prompt.category, []).append(prompt)
    return [prompt for members in categories.values() for prompt in evenly_spaced(members, per_category)]


def as_query(prompt: Prompt, **fields: Any) -> Query:
    content = {"prompt": prompt.prompt} if prompt.messages is None else {"messages": prompt.messages}
    return Query(prompt.category, {**content, **fields})


def run_load(
    targets: Sequence[Target],
    queries: Sequence[Query],
    concurrency: int = 1,
    api_key: str | None = None,
    timeout: float = 600.0,
    on_sample: Callable[[], object] = lambda: None,
) -> dict[str, list[Sample]]:
    """Send every query to every target, after one untimed request each. The samples are in the queries' order.

    Only one target works at a time. They take turns, in rotating order, so that a machine's drift hits all alike.
    """

    async def run() -> dict[str, list[Sample]]:
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        # A fresh connection for each request: a server may close an idle one just as its turn comes.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(headers=headers, timeout=timeout, limits=limits, trust_env=False) as http:
            ready = [await _warm_up(http, target, queries[0]) for target in targets]
            samples: dict[str, list[Sample]] = {target.name: [] for target in targets}
            size = len(queries) if len(targets) == 1 else 1 if concurrency == 1 else _WAVES_PER_TURN * concurrency
            for start in range(0, len(queries), size):
                turn = queries[start : start + size]
                for target in ready:
                    samples[target.name] += await _take_turn(http, target, turn, concurrency, on_sample)
                ready.append(ready.pop(0))
            return samples

    return asyncio.run(run())


async def _warm_up(http: httpx.AsyncClient, target: Target, like: Query) -> Target:
    if "model" not in target.fields:
        target = replace(target, fields=target.fields | {"model": await served_model(http, target)})
    greeting = {"messages": [{"role": "user", "content": "Hi"}]} if "messages" in like.body else {"prompt": "Hi"}
    sample = await time_request(http, target, Query("", {**greeting, "max_tokens": 4}))
    if sample.error:
        raise TercelError(f"{target.url} failed its first request: {sample.error}")
    return target


async def _take_turn(
    http: httpx.AsyncClient, target: Target, queries: Sequence[Query], concurrency: int, on_sample: Callable[[], object]
) -> list[Sample]:
    samples: dict[int, Sample] = {}

    async def client(waiting: Iterator[tuple[int, Query]]) -> None:
        for index, query in waiting:
            samples[index] = await time_request(http, target, query)
            on_sample()

    waiting = enumerate(queries)
    await asyncio.gather(*(client(waiting) for _ in range(min(concurrency, len(queries)))))
    return [samples[index] for index in range(len(queries))]
