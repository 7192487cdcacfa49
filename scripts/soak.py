"""Load a real server with good, bad and vanishing clients, and check that it neither fails nor leaks."""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.server import SMALL_MODEL, serve

POOL_TOKENS = 1024
MEMORY_GROWTH = 1.05
WORDS = ["red", "green", "blue", "black", "white", "the", "river", "sings", "under", "seven", "bridges", "é", "雪"]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
CANARY = {"prompt": "red green blue black white " * 4, "temperature": 0, "max_tokens": 24, "logprobs": 1}
BAD_FIELDS = [
    {"max_tokens": -1},
    {"max_tokens": 10**6},
    {"temperature": "hot"},
    {"prompt": [10**9]},
    {"prompt": "word " * 100_000},
    {"n": 10**4},
    {"stop": ["x"] * 100},
    {"regex": "(unclosed"},
    {"json_schema": "{"},
]


def good_request(rng):
    text = " ".join(rng.choices(WORDS, k=rng.randint(2, 8))) * rng.randint(1, 4)
    length = rng.choice([1, 8, 24, 96])
    stream = rng.random() < 0.6
    sampling = {"temperature": rng.choice([0, 1]), "n": rng.choice([1, 1, 1, 2]), "ignore_eos": rng.random() < 0.5}
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": length, "stream": stream}
    completion = {"prompt": text, "max_tokens": length, "stream": stream, "logprobs": 2, "echo": rng.random() < 0.3}
    native = {"text": text, "stream": stream, "sampling_params": sampling | {"max_new_tokens": length, "stop": "ck w"}}
    return rng.choice(
        [
            ("/v1/chat/completions", chat | sampling),
            ("/v1/chat/completions", chat | {"json_schema": SCHEMA}),
            ("/v1/completions", completion | sampling),
            ("/generate", native),
        ]
    )


class Soak:
    def __init__(self, http, canary):
        self.http = http
        self.canary = canary
        self.outcomes = Counter()
        self.faults = Counter()

    async def client(self, rng, deadline):
        while time.monotonic() < deadline:
            kind = rng.choices(["good", "disconnect", "bad", "canary"], [55, 25, 15, 5])[0]
            try:
                outcome = await self.attempt(kind, rng)
            except httpx.HTTPError as error:
                outcome = "failed"
                self.faults[f"{kind}: {error!r}"] += 1
            self.outcomes[f"{kind}: {outcome}"] += 1
            await asyncio.sleep(rng.uniform(0.5, 1.5) if outcome == 503 else 0)

    async def attempt(self, kind, rng):
        path, body = good_request(rng)
        if kind in ("bad", "canary"):
            path = "/v1/completions"
            body = CANARY | (rng.choice(BAD_FIELDS) if kind == "bad" else {})
        try:
            async with asyncio.timeout(rng.expovariate(0.2) if kind == "disconnect" else None):
                response = await self.http.post(path, json=body)
        except TimeoutError:
            return "left"
        if response.status_code == 503 and "queue is full" in response.text:
            return 503
        if response.status_code != (400 if kind == "bad" else 200):
            self.faults[f"{kind}: {response.status_code} {response.text[:200]}"] += 1
        elif body.get("stream") and ('data: {"error"' in response.text or not response.text.endswith("[DONE]\n\n")):
            self.faults[f"broken stream: {response.text[-200:]}"] += 1
        elif kind == "canary" and response.json()["choices"] != self.canary:
            self.faults["a greedy answer changed under load"] += 1
        return response.status_code


async def run(server, seconds, clients):
    canary = server.http.post("/v1/completions", json=CANARY).json()["choices"]
    parent = psutil.Process(server.process.pid)
    processes = [parent, *parent.children()]
    memory = []
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=server.url, timeout=600, limits=limits, trust_env=False) as http:
        soak = Soak(http, canary)
        deadline = time.monotonic() + seconds
        running = asyncio.gather(*(soak.client(random.Random(seed), deadline) for seed in range(clients)))
        while time.monotonic() < deadline:
            memory.append(sum(process.memory_info().rss for process in processes) / 2**20)
            await asyncio.sleep(min(1, seconds / 20))
        await running
    return soak, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.", allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--model", default=SMALL_MODEL)
    options, flags = parser.parse_known_args()
    small = ["--max-total-tokens", POOL_TOKENS, "--max-running-requests", 32, "--max-queued-requests", 32]
    with serve(*small, "--schedule-conservativeness", 0.3, *flags, model=options.model) as server:
        soak, memory = asyncio.run(run(server, options.seconds, options.clients))
        flushed = server.http.post("/flush_cache?timeout=60").is_success
        info = server.http.get("/server_info").json()
        log = server.log()

    load = info["internal_states"][0]["load"]
    quarter = len(memory) // 4
    early = statistics.median(memory[quarter : 2 * quarter])
    late = statistics.median(memory[-quarter:])
    checks = {
        "the engine did not become idle": flushed,
        "pages leaked": load["held_tokens"] == 0 and load["free_tokens"] == info["max_total_num_tokens"],
        "memory grew": late <= early * MEMORY_GROWTH,
        "no draft was accepted, so speculation went untested": load["accepted_drafts"] > 0,
        f"the server logged errors:\n{log[-2000:]}": "Traceback" not in log and " ERROR " not in log,
    }
    soak.faults.update(fault for fault, passed in checks.items() if not passed)
    report = {
        "seconds": options.seconds,
        "clients": options.clients,
        "requests": soak.outcomes.total(),
        "outcomes": dict(sorted(soak.outcomes.items())),
        "engine": load,
        "memory_mib": {"second_quarter": round(early), "last_quarter": round(late), "peak": round(max(memory))},
        "faults": soak.faults,
    }
    print(json.dumps(report, indent=2))
    sys.exit(1 if soak.faults else 0)


if __name__ == "__main__":
    main()
