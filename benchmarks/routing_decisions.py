"""The time of one routing decision, with 256 simulated workers and a million indexed blocks.

    python -m benchmarks.routing_decisions

A decision hashes the prompt, matches it against every worker, picks one, and reserves the request's load there.
"""

import random
import statistics
import time

import msgspec
import psutil

from tercel.cache.keys import BIGRAM, UNIGRAM
from tercel.core.request import Request
from tercel.fleet.indexer import KvIndexer
from tercel.fleet.policy import Policy, WorkerCache
from tercel.fleet.prefix_index import Layout

WORKERS = 256
TEXTS_PER_WORKER = 21
PROMPT_TOKENS = 4000
SHARED_TOKENS = 1000
PAGE_SIZE = 16
DECISIONS = 2000
OPEN_REQUESTS = 1024
SHARED = random.Random(-1).choices(range(50_000), k=SHARED_TOKENS)  # a system prompt, which every worker holds


def text(number: int) -> list[int]:
    return SHARED + random.Random(number).choices(range(50_000), k=PROMPT_TOKENS - SHARED_TOKENS)


def stored(number: int, layout: Layout) -> bytes:
    blocks, shared = (layout.keys.whole_pages(length, PAGE_SIZE) for length in (PROMPT_TOKENS, SHARED_TOKENS))
    units = [unit if len(unit) > 1 else unit[0] for unit in layout.keys.units(text(number))]
    ids = [2**62 + block + (1000 * (number + 1) if block >= shared else 0) for block in range(blocks)]
    event = {"type": "BlockStored", "block_hashes": ids, "parent_block_hash": None, "block_size": PAGE_SIZE}
    return msgspec.msgpack.encode([0.0, [event | {"token_ids": units[: blocks * PAGE_SIZE]}], 0])


def main() -> None:
    process = psutil.Process()
    caches = []
    applying = 0.0
    before = process.memory_info().rss
    for worker in range(WORKERS):
        indexer = KvIndexer(str(worker), Layout(BIGRAM if worker % 2 else UNIGRAM, PAGE_SIZE), "synced")
        for number in range(worker, WORKERS * TEXTS_PER_WORKER, WORKERS):
            batch = stored(number, indexer.index.layout)
            started = time.perf_counter()
            assert indexer.apply(batch)
            applying += time.perf_counter() - started
        caches.append(WorkerCache(str(worker), 0, indexer, max_running=48))
    blocks = sum(len(cache.indexer.index.hashes) for cache in caches)
    memory = process.memory_info().rss - before

    rng = random.Random(0)
    policy = Policy()
    reservations = []
    seconds = []
    found = 0
    for number in rng.sample(range(WORKERS * TEXTS_PER_WORKER), DECISIONS):
        request = Request("", text(number))
        started = time.perf_counter()
        reservations.append(policy.reserve(request, caches))
        seconds.append(time.perf_counter() - started)
        found += reservations[-1].cache is caches[number % WORKERS]
        reservations[-1].end_prefill()
        if len(reservations) > OPEN_REQUESTS:
            reservations.pop(0).release()
    cuts = statistics.quantiles([1000 * each for each in seconds], n=100)
    print(f"{WORKERS} workers, {blocks:,} blocks, {memory / 1e6:.0f} MB ({memory / blocks:.0f} bytes a block)")
    print(f"Events: {WORKERS * TEXTS_PER_WORKER * PROMPT_TOKENS / PAGE_SIZE / applying:,.0f} blocks a second")
    print(f"Decision: median {cuts[49]:.2f} ms, 99th percentile {cuts[98]:.2f} ms")
    print(f"{found} of {DECISIONS} went to the worker that holds the whole prompt")


if __name__ == "__main__":
    main()
