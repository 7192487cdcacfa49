"""What a KV transfer adds to the time of the first token, between two idle workers with no draft model.

    python -m benchmarks.transfer PREFILL_URL DECODE_URL TOKENS...

The cost is the decode worker's time with a hand-off, less its time when the same pages are in its own cache.
This flushes the decode worker's cache.
"""

import random
import statistics
import sys
import time
from dataclasses import replace

import httpx
import msgspec

from tercel.core.output import Delta
from tercel.core.request import Request, SamplingParams
from tercel.loader.config import read_config
from tercel.loader.hub import find_model
from tercel.protocol.relay import RELAY_VERSION

REPEATS = 9


class Worker:
    def __init__(self, url: str) -> None:
        self.http = httpx.Client(base_url=url, timeout=None, trust_env=False)
        self.info = self.http.get("/server_info").json()

    def timed(self, request: Request) -> tuple[Delta, float]:
        body = {"version": RELAY_VERSION, "numerics_fingerprint": self.info["numerics_fingerprint"], "request": request}
        content = msgspec.json.encode(body)
        started = time.perf_counter()
        response = self.http.post("/relay", content=content, headers={"content-type": "application/json"})
        seconds = time.perf_counter() - started
        event = response.raise_for_status().content.partition(b"\n")[0]
        return msgspec.json.decode(event.removeprefix(b"data:"), type=Delta), seconds


def main() -> None:
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    prefill = Worker(sys.argv[1])
    decode = Worker(sys.argv[2])
    model = read_config(find_model(decode.info["model_path"], decode.info["revision"], None, False))
    print("tokens  KV (MB)  prefill (ms)  first token: cached, fetched (ms)  cost (ms): median, least, most  GB/s")
    for tokens in map(int, sys.argv[3:]):
        prompt = random.choices(range(model.vocab_size), k=tokens + 1)  # the decode worker computes the last
        request = Request("timed", prompt, SamplingParams(1, temperature=0))
        prefills = []
        cached = []
        fetched = []
        for _ in range(REPEATS):
            decode.http.post("/flush_cache").raise_for_status()
            offer, seconds = prefill.timed(request.for_prefill())
            prefills.append(seconds)
            moved, seconds = decode.timed(replace(request, hand_off=offer.hand_off))
            fetched.append(seconds)
            held, seconds = decode.timed(request)
            cached.append(seconds)
            if not moved.transferred_tokens == held.cached_tokens == tokens:
                sys.exit(f"{moved.transferred_tokens} of {tokens} tokens arrived; give a multiple of the page size")
        costs = [with_fetch - without for with_fetch, without in zip(fetched, cached, strict=True)]
        size = tokens * model.cache_layout.bytes_per_token
        cost = statistics.median(costs)
        times = prefills[0], statistics.median(cached), statistics.median(fetched), cost, min(costs), max(costs)
        print(
            tokens, f"{size / 1e6:.1f}", *(f"{1e3 * each:.1f}" for each in times), f"{size / cost / 1e9:.2f}", sep="  "
        )


if __name__ == "__main__":
    main()
