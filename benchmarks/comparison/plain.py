"""Plain decoding and prefill, on servers that take turns at each request."""

import random
import statistics
from collections.abc import Iterator, Mapping

from tercel.bench.client import Endpoint, Query
from tercel.bench.load import run_load
from tercel.core.errors import TercelError

from .results import Figure
from .servers import Server

OURS = "Tercel"
PREFILL_TOKENS = 512


def random_tokens(count: int, seed: int, vocab_size: int) -> list[int]:
    return random.Random(seed).choices(range(vocab_size - 1), k=count)


class PlainSpeeds:
    """Each server's median tokens per second. No two prompts begin alike, so no cache can help."""

    def __init__(self, servers: Mapping[str, Server], vocab_size: int, repeats: int, max_tokens: int) -> None:
        queries = []
        for repeat in range(repeats):
            for kind, size, new_tokens in (("decode", 16, max_tokens), ("prefill", PREFILL_TOKENS, 1)):
                body = {"prompt": random_tokens(size, size + 1000 * repeat, vocab_size), "max_tokens": new_tokens}
                queries.append(Query(kind, body | {"temperature": 0, "ignore_eos": True}))
        self.decoding = {}
        self.prefill = {}
        for name, own in run_load([Endpoint(name, server.url) for name, server in servers.items()], queries).items():
            for query, timing in zip(queries, own, strict=True):
                asked = (len(query.body["prompt"]), query.body["max_tokens"], 0)
                done = (timing.prompt_tokens, timing.output_tokens, timing.cached_tokens)
                if timing.error or done != asked:
                    fault = timing.error or f"prompt, output and cached tokens {done}, not {asked}"
                    raise TercelError(f"{name}: {fault}")
            if not all(one.decode_seconds for one in own[::2]):
                raise TercelError(f"{name}: a reply came in one chunk, so its decoding cannot be timed")
            self.decoding[name] = (max_tokens - 1) / statistics.median(one.decode_seconds for one in own[::2])
            self.prefill[name] = PREFILL_TOKENS / statistics.median(one.ended - one.started for one in own[1::2])

    def markdown(self, weights: str, note: str = "") -> Iterator[str]:
        """A table of every server, and one of Tercel against the fastest of the others."""
        yield "| Server | Plain decoding, tokens/s | Prefill, tokens/s |\n|---|--:|--:|"
        for name in self.decoding:
            yield f"| {name} | {self.decoding[name]:.2f} | {self.prefill[name]:.1f} |"
        yield "\n| Work | Tercel | Compared with | Ratio | Target | | Note |\n|---|--:|---|--:|--:|---|---|"
        works = (("Plain decoding", self.decoding, 1.2), (f"Prefill of {PREFILL_TOKENS}", self.prefill, 1.5))
        for work, speeds, target in works:
            best = max(speeds.keys() - {OURS}, key=speeds.__getitem__)
            figure = Figure(f"{work}, {weights}", "tokens/s", speeds[OURS], speeds[best], best, target, note=note)
            yield figure.markdown()
