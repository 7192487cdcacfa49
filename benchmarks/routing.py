"""Multi-turn conversations on two EAGLE workers, through round-robin, Tercel's router and Dynamo's.

    python -m benchmarks.routing

The head is random: it makes the workers key their caches by bigrams, and says nothing about decoding speed.
"""

import argparse
import asyncio
import os
import random
import statistics
import tempfile
import time
from collections import deque
from pathlib import Path

import httpx

from tercel.bench.client import Endpoint, Query, Timing, time_request
from tercel.cache.keys import BIGRAM
from tercel.loader.hub import find_model
from tercel.text.chat_template import ChatTemplate
from tercel.text.tokenizer import Tokenizer
from tests.support.dynamo import MODEL_NAME, dynamo_fleet
from tests.support.fleet import EVENTS, route, serve_all
from tests.support.heads import write_head
from tests.support.server import SMALL_MODEL

DOCUMENTS = 6
CONVERSATIONS = 12
TURNS = 4
CLIENTS = 2
DOCUMENT_WORDS = 600
TURN_WORDS = 40
REPLY_TOKENS = 8
PAGE_SIZE = 16
# The conversations end with about 6,500 distinct tokens.
POOLS = {"tight": 4352, "roomy": 16384}
DYNAMO_FLAGS = {"dynamo": (), "dynamo-scale-8": ("--router-prefill-load-scale", 8)}
ROUTERS = ("round-robin", "tercel", *DYNAMO_FLAGS)
_WORDS = "river stone market window garden paper winter horse table music letter bridge forest engine island".split()  # noqa: SIM905

Exchange = tuple[list[dict[str, str]], Timing]


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(_WORDS, k=count))


async def converse(url: str, seed: int) -> tuple[list[Exchange], float]:
    """Run the conversations, and return their exchanges and the seconds that they took.

    Each round gives every conversation a turn, in a fresh order, so that round-robin follows none by accident.
    """
    rng = random.Random(seed)
    endpoint = Endpoint("", url, {"model": MODEL_NAME, "temperature": 0, "max_tokens": REPLY_TOKENS})
    documents = [words(rng, DOCUMENT_WORDS) for _ in range(DOCUMENTS)]
    histories = [[{"role": "system", "content": documents[each % DOCUMENTS]}] for each in range(CONVERSATIONS)]
    turns = deque(
        (each, words(rng, TURN_WORDS)) for _ in range(TURNS) for each in rng.sample(range(CONVERSATIONS), CONVERSATIONS)
    )
    speaking = [asyncio.Lock() for _ in histories]
    exchanges = []

    async def client(http: httpx.AsyncClient) -> None:
        while turns:
            each, text = turns.popleft()
            async with speaking[each]:
                messages = [*histories[each], {"role": "user", "content": text}]
                timing = await time_request(http, endpoint, Query("", {"messages": messages}))
                histories[each] = [*messages, {"role": "assistant", "content": timing.text}]
                exchanges.append((messages, timing))

    async with httpx.AsyncClient(timeout=300, trust_env=False) as http:
        warm_up = Query("", {"prompt": "Hello"})  # shorter than a page, so it leaves nothing in a cache
        await asyncio.gather(*(time_request(http, endpoint, warm_up) for _ in range(4)))
        started = time.perf_counter()
        await asyncio.gather(*(client(http) for _ in range(CLIENTS)))
        return exchanges, time.perf_counter() - started


def best_hit_rate(exchanges: list[Exchange], folder: Path) -> float:
    """The hit rate of one cache without a limit, which holds each request and its reply from the moment it is sent."""
    tokenizer = Tokenizer(folder)
    template = ChatTemplate(folder)
    earlier: list[list[int]] = [[]]
    hits = 0
    total = 0
    for messages, timing in sorted(exchanges, key=lambda exchange: exchange[1].started):
        prompt = tokenizer.encode(template.render(messages), add_special_tokens=False)
        assert timing.error or len(prompt) == timing.prompt_tokens, "the server saw another prompt"
        shared = max(len(os.path.commonprefix([prompt[:-1], text])) for text in earlier)  # noqa: RUF071
        hits += BIGRAM.whole_pages(shared, PAGE_SIZE) * PAGE_SIZE
        total += len(prompt)
        earlier.append(prompt + tokenizer.encode(timing.text, add_special_tokens=False)[: timing.output_tokens - 1])
    return hits / total


def measure(pool: str, router: str, url: str, seed: int, folder: Path) -> None:
    exchanges, seconds = asyncio.run(converse(url, seed))
    timings = [timing for _, timing in exchanges if timing.error is None]
    waits = [1000 * timing.first_token_seconds for timing in timings]
    hit_rate = sum(timing.cached_tokens for timing in timings) / sum(timing.prompt_tokens for timing in timings)
    times = (statistics.mean(waits), statistics.median(waits), statistics.quantiles(waits, n=10)[-1])
    cells = [pool, router, f"{hit_rate:.1%}", f"{best_hit_rate(exchanges, folder):.1%}"]
    cells += [
        *(f"{each:.0f}" for each in times),
        f"{seconds:.1f}",
        f"{len(exchanges) - len(timings)} of {len(exchanges)}",
    ]
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pools", nargs="+", choices=POOLS, default=POOLS)
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=ROUTERS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder = find_model(SMALL_MODEL, None, None, progress=False)
    print("| Pool | Router | Hit rate | Best possible | First token, mean ms | Median | 90th | Run, s | Errors |")
    print("|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        head = write_head(scratch, folder, "EAGLE")
        for pool in options.pools:
            flags = ("--speculative-algorithm", "EAGLE", "--speculative-draft-model-path", head, "--threads", 1)
            flags += ("--max-total-tokens", POOLS[pool], "--page-size", PAGE_SIZE)
            for router in options.routers:
                if router in DYNAMO_FLAGS:
                    with dynamo_fleet(*flags, frontend_flags=DYNAMO_FLAGS[router]) as fleet:
                        measure(pool, router, fleet.url, options.seed, folder)
                    continue
                policy = "cache_aware" if router == "tercel" else "round_robin"
                with (
                    serve_all(*[(*flags, *EVENTS)] * 2) as workers,
                    route([worker.url for worker in workers], "--policy", policy) as front,
                ):
                    measure(pool, router, front.url, options.seed, folder)


if __name__ == "__main__":
    main()
