"""How long one call keeps the others waiting, and what fairness costs. README.md in this folder gives the method."""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import httpx

from benchmarks.comparison.results import TOLERATED_LOAD, Figure
from benchmarks.comparison.servers import Server, all_running, foreign_cpu_seconds, run_benchmark
from tercel.bench.client import Endpoint, Query, Timing
from tercel.bench.load import as_query, evenly_spaced, run_load
from tercel.bench.machine import cpu_name
from tercel.core.errors import TercelError
from tercel.text.prompt_file import PromptRecord, read_prompts

SHORT_TOKENS = 20
LONG_TOKENS = 4000
PIECE_TOKENS = 512  # the default --chunked-prefill-size
CHOICES = 128
AT_ONCE = 16
OURS = "this checkout"
BASELINE = "the baseline"
_SHORT_REQUESTS = 12  # behind the choices
_LONGEST_BATCH_PROMPT = 500  # characters
_RANDOM = random.Random(0)


def random_prompt(tokens: int) -> list[int]:
    return _RANDOM.choices(range(100, 20_000), k=tokens)


class Client:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http

    async def stream(self, times: list[float], tokens: int, new_tokens: int, n: int = 1, **fields: Any) -> None:
        """Send a random prompt, and add the time of each chunk to `times`."""
        sampling = {"max_new_tokens": new_tokens, "ignore_eos": True, "n": n}
        body = {"input_ids": random_prompt(tokens), "sampling_params": sampling, "stream": True, **fields}
        async with self._http.stream("POST", "/generate", json=body) as response:
            response.raise_for_status()
            async for line in response.aiter_lines():
                if '"meta_info"' in line:
                    times.append(time.perf_counter())

    async def first_token(self, tokens: int = SHORT_TOKENS) -> float:
        started = time.perf_counter()
        times: list[float] = []
        await self.stream(times, tokens, new_tokens=1)
        return times[0] - started

    async def plain_step(self) -> float:
        times: list[float] = []
        await self.stream(times, SHORT_TOKENS, new_tokens=24, speculate=False)
        return statistics.median(gaps(times))

    async def short_request(self) -> float:
        """The time to the first token of a short request that arrives at a random moment."""
        await asyncio.sleep(_RANDOM.uniform(0.5, 1.5))
        return await self.first_token()

    @asynccontextmanager
    async def running(self, new_tokens: int, n: int = 1) -> AsyncIterator[list[float]]:
        """Keep a stream open during the block, from its first token on."""
        times: list[float] = []
        task = asyncio.create_task(self.stream(times, SHORT_TOKENS, new_tokens, n))
        while not times and not task.done():
            await asyncio.sleep(0.01)
        yield times
        if not task.cancel():
            raise TercelError(f"a stream ended too early: {task.exception()}")
        await asyncio.sleep(1)


def gaps(times: list[float]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(times)]


async def behind_a_long_prompt(client: Client, alone: float) -> list[float]:
    long = asyncio.create_task(client.first_token(LONG_TOKENS))
    waits = []
    while not long.done():
        waits.append(await client.short_request() - alone)
    await long
    return waits[:-1]  # the last may have come after the prompt


async def behind_many_choices(client: Client, alone: float) -> list[float]:
    async with client.running(new_tokens=256, n=CHOICES):
        return [await client.short_request() - alone for _ in range(_SHORT_REQUESTS)]


async def pauses_of_a_stream(client: Client, _: float) -> list[float]:
    async with client.running(new_tokens=4000) as times:
        await client.first_token(LONG_TOKENS)
        return gaps(times)


async def waits(server: Server) -> AsyncIterator[str]:
    yield "| Work | Samples | Plain step | Median | 95% | Longest | Target |\n|---|--:|--:|--:|--:|--:|--:|"
    async with httpx.AsyncClient(base_url=server.url, timeout=600, trust_env=False) as http:
        client = Client(http)
        for work, trial, target in (
            (f"A short request's extra wait behind {LONG_TOKENS:,} tokens", behind_a_long_prompt, 10),
            (f"A short request's extra wait behind `n: {CHOICES}`", behind_many_choices, 10),
            (f"A stream's pauses while {LONG_TOKENS:,} tokens are read", pauses_of_a_stream, 6),
        ):
            before = await client.plain_step()
            samples = await trial(client, statistics.median([await client.first_token() for _ in range(5)]))
            plain = (before + await client.plain_step()) / 2
            steps = sorted(seconds / plain for seconds in samples)
            figures = " | ".join(f"{steps[round(share * (len(steps) - 1))]:.1f}" for share in (0.5, 0.95, 1))
            yield f"| {work} | {len(steps)} | {plain * 1e3:.0f} ms | {figures} | {target} |"


def compare(work: str, servers: Mapping[str, Server], turns: list[list[Query]], count: Callable[[Timing], int]) -> str:
    """The servers take turns at each group of queries, which are sent together. `count` gives a request's tokens."""
    tokens = dict.fromkeys(servers, 0)
    seconds = dict.fromkeys(servers, 0.0)
    for index, queries in enumerate(turns):
        for name in sorted(servers, reverse=bool(index % 2)):
            timings = run_load([Endpoint(name, servers[name].url)], queries, concurrency=len(queries))[name]
            if faults := [one.error for one in timings if one.error]:
                raise TercelError(f"{name}: {faults[0]}")
            tokens[name] += sum(map(count, timings))
            seconds[name] += max(one.ended for one in timings) - min(one.started for one in timings)
    ours, other = (tokens[name] / seconds[name] for name in (OURS, BASELINE))
    return Figure(work, "tokens/s", ours, other, BASELINE, 0.97, note=f"{len(turns)} turns").markdown()


def in_pieces(prompt: list[int]) -> list[Query]:
    """Ever longer starts of the prompt, each of which finds the last in the cache. A machine drifts in longer turns."""
    ends = range(PIECE_TOKENS, len(prompt) + PIECE_TOKENS, PIECE_TOKENS)
    return [Query("", {"prompt": prompt[:end], "max_tokens": 1}) for end in ends]


def costs(servers: Mapping[str, Server], prompts: list[PromptRecord], repeats: int) -> Iterator[str]:
    yield "| Work | Tercel | Compared with | Ratio | Target | | Note |\n|---|--:|---|--:|--:|---|---|"
    for length, count in ((PIECE_TOKENS, 2 * repeats), (LONG_TOKENS, max(repeats // 2, 1))):
        turns = [[piece] for _ in range(count) for piece in in_pieces(random_prompt(length))]
        yield compare(
            f"Prefill of {length:,} tokens", servers, turns, lambda one: one.prompt_tokens - one.cached_tokens
        )
    short = [prompt for prompt in prompts if len(str(prompt.messages or prompt.prompt)) < _LONGEST_BATCH_PROMPT]
    queries = [
        as_query(prompt, max_tokens=48, temperature=0, cache_salt=uuid.uuid4().hex)
        for prompt in evenly_spaced(short, AT_ONCE * repeats)
    ]
    turns = [queries[turn::repeats] for turn in range(repeats)]
    yield compare(f"{AT_ONCE} requests at once", servers, turns, lambda one: one.output_tokens)


async def print_waits(server: Server) -> None:
    async for line in waits(server):
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further flags go to `tercel serve`.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--baseline", nargs=2, metavar=("PYTHON", "PROMPTS"), help="compare speed with another version")
    parser.add_argument("--repeats", type=int, default=6)
    args, flags = parser.parse_known_args()
    pythons = {OURS: sys.executable} | ({BASELINE: args.baseline[0]} if args.baseline else {})
    if not any(flag.startswith("--speculative") for flag in flags):  # so that the machine's downloads do not matter
        flags += ["--speculative-algorithm", "NGRAM"]
    serve = ["-m", "tercel", "serve", args.model, "--max-total-tokens", "16384", *flags]
    with all_running({name: [python, *serve] for name, python in pythons.items()}) as servers:
        print(f"{args.model} {' '.join(flags)} on {cpu_name()}\n")
        started = time.monotonic()
        foreign = foreign_cpu_seconds()
        if args.baseline:
            for line in costs(servers, read_prompts(Path(args.baseline[1])), args.repeats):
                print(line, flush=True)
        else:
            asyncio.run(print_waits(servers[OURS]))
        if (load := (foreign_cpu_seconds() - foreign) / (time.monotonic() - started)) > TOLERATED_LOAD:
            print(f"\nUnreliable: other programs used {load:.0%} of a core")


if __name__ == "__main__":
    run_benchmark(main)
