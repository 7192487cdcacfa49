"""The rows of the comparison. Each row starts its own servers and lets them take turns."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from tercel.bench.client import Endpoint, Query, Timing
from tercel.bench.load import run_load
from tercel.bench.report import summarize
from tercel.core.errors import TercelError
from tercel.loader.config import read_config

from .results import Figure
from .servers import running, tercel_command
from .setup import GGUF_TYPES, GRANITE, SMOLLM2, model_folder
from .trial import DRAFT_FORMAT, DRAFTED, PLAIN, SHORT_PROMPT, Load, Speed, Timings, Trial

SMALL_MODEL = SMOLLM2.format("135M")
LARGER_MODEL = SMOLLM2.format("360M")
_INTEGER_FORMATS = [fmt for fmt in GGUF_TYPES if fmt != "bf16"]


def single(trial: Trial) -> list[Figure]:
    """Measure one request at a time: decode speed, the share of the read rate, and peak memory."""
    fmt = trial.fmt
    prompts = trial.chosen_prompts()
    longest = max(map(len, trial.token_ids(prompts))) + trial.max_tokens
    heat = trial.queries(trial.short_prompts(3))
    plain_peer = trial.fastest(trial.peers(1, longest + 64), Load(_shortened(heat, 16)), _decode_speed)
    drafted_peer = trial.fastest(trial.peers(1, longest + 64, speculating=True), Load(heat), _decode_speed)
    commands = trial.ours() | plain_peer | drafted_peer
    timings = trial.measure_servers(commands, {"single": Load(trial.queries(prompts))})["single"]
    one = f"One request, {fmt}"
    plain = f"Plain decoding, {fmt}"
    same = _require_same_texts(timings)
    without_drafts = {name: timings[name] for name in (PLAIN, *plain_peer)}
    read = _decode_speed(timings[PLAIN]) * trial.setup.weight_bytes(trial.model, fmt)
    return [
        _against_peers(one, timings, DRAFTED, _decode_speed, 2.0 if fmt == "bf16" else 2.2, same),
        _against_peers(plain, without_drafts, PLAIN, _decode_speed),
        Figure(plain, "GB/s of weights", read / 1e9, trial.read_rate.median() / 1e9, "the read rate"),
        _peak_memory(trial, longest),
    ]


def _peak_memory(trial: Trial, tokens: int) -> Figure:
    needed = 0
    for model, fmt in ((trial.model, trial.fmt), (trial.draft, DRAFT_FORMAT)):
        kv_bytes = tokens * read_config(model_folder(model)).cache_layout.bytes_per_token
        needed += trial.setup.weight_bytes(model, fmt) + kv_bytes
    peak = trial.measurements["peak_bytes"][DRAFTED] / 1e6
    allowed = 1.15 * needed / 1e6 + 300
    return Figure(f"Peak memory with the draft, {trial.fmt}", "MB", peak, allowed, "the allowance", 1, at_most=True)


def prefill(trial: Trial) -> list[Figure]:
    """Time the first token after 512 prompt tokens."""
    load = Load([_long_query(trial, 512, 1)] * trial.repeats)
    timings = trial.measure_servers({PLAIN: trial.ours()[PLAIN]} | trial.peers(1, 1024), {"prefill": load})["prefill"]
    target = 2.2 if trial.fmt in _INTEGER_FORMATS else None
    return [_against_peers(f"Prefill of 512 tokens, {trial.fmt}", timings, PLAIN, _prefill_speed, target)]


def context(trial: Trial) -> list[Figure]:
    """Time the first token after 4,000 prompt tokens, and then plain decoding."""
    peer = trial.fastest(trial.peers(1, 4064 + trial.max_tokens), Load([_long_query(trial, 512, 1)]), _prefill_speed)
    load = Load([_long_query(trial, 4000, trial.max_tokens)], repeats=2)
    timings = trial.measure_servers({PLAIN: trial.ours()[PLAIN]} | peer, {"context": load})["context"]
    return [
        _against_peers(f"Prefill of 4,000 tokens, {trial.fmt}", timings, PLAIN, _prefill_speed, 2.2),
        _against_peers(f"Plain decoding after 4,000 tokens, {trial.fmt}", timings, PLAIN, _decode_speed),
    ]


def batch(trial: Trial) -> list[Figure]:
    """Send 16 short prompts together, and count output tokens over the whole time."""
    context = SHORT_PROMPT + trial.max_tokens + 64
    heat = Load([_long_query(trial, 8, 8)] * 16, concurrency=16)
    # ik_llama.cpp refuses to draft for several requests, and llama.cpp is slower with a draft in a full batch.
    peer = trial.fastest(trial.peers(16, context), heat, _throughput)
    load = Load(trial.queries(trial.short_prompts(16)), concurrency=16)
    commands = {DRAFTED: trial.ours()[DRAFTED]} | peer
    timings = trial.measure_servers(commands, {"batch": load})["batch"]
    return [_against_peers(f"16 requests at once, {trial.fmt}", timings, DRAFTED, _throughput, 2.0)]


def experts(trial: Trial) -> list[Figure]:
    """Measure a mixture of experts, without speculation."""
    trial = replace(trial, model=GRANITE)
    loads = {
        "decoding": Load([_long_query(trial, 16, trial.max_tokens)] * trial.repeats),
        "prefill": Load([_long_query(trial, 512, 1)] * trial.repeats),
    }
    timings = trial.measure_servers({PLAIN: trial.ours()[PLAIN]} | trial.peers(1, 1024), loads)
    return [
        _against_peers(f"Granite MoE, plain decoding, {trial.fmt}", timings["decoding"], PLAIN, _decode_speed, 1.3),
        _against_peers(f"Granite MoE, prefill of 512, {trial.fmt}", timings["prefill"], PLAIN, _prefill_speed, 1.8),
    ]


def temperature(trial: Trial) -> list[Figure]:
    """Compare temperature 0.8 with greedy, both with the draft, so the cost of sampling counts against the speed-up."""
    with running(trial.ours()[DRAFTED]) as server:
        endpoints = [Endpoint("greedy", server.url), Endpoint("0.8", server.url, {"temperature": 0.8, "seed": 1})]
        timings = trial.measure("temperature", endpoints, Load(trial.queries(trial.chosen_prompts())))
    warm = _decode_speed(timings["0.8"])
    greedy = _decode_speed(timings["greedy"])
    return [Figure(f"Temperature 0.8, {trial.fmt}", "tokens/s", warm, greedy, "greedy, with the draft", 0.85)]


def any_drafter(trial: Trial) -> list[Figure]:
    """Measure the throughput with a drafter that is larger than its target, at 1, 4 and 16 requests."""
    drafts = {DRAFTED: LARGER_MODEL, PLAIN: None}
    commands = {name: tercel_command(trial.setup, SMALL_MODEL, trial.fmt, draft) for name, draft in drafts.items()}
    queries = trial.queries(trial.short_prompts(16))
    loads = {f"{count} at once": Load(queries, count, 1 if count == 1 else trial.repeats) for count in (1, 4, 16)}
    figures = []
    for label, timings in trial.measure_servers(commands, loads).items():
        drafted = summarize(timings[DRAFTED]).throughput
        plain = summarize(timings[PLAIN]).throughput
        same = _require_same_texts(timings)
        figures.append(Figure(f"135M with a 360M draft, {label}", "tokens/s", drafted, plain, PLAIN, 0.97, note=same))
    return figures


def launch(trial: Trial) -> list[Figure]:
    """Time the 135M model's server, with default flags, from its launch to the end of a first short answer."""
    command = tercel_command(trial.setup, SMALL_MODEL, trial.fmt, None)
    seconds = []
    for _ in range(trial.repeats):
        started = time.perf_counter()
        with running(command[: command.index("--dtype")]) as server:
            run_load([Endpoint(PLAIN, server.url)], [Query("launch", {"prompt": "Hi", "max_tokens": 1})])
            seconds.append(time.perf_counter() - started)
    trial.measurements["seconds"] = seconds
    return [Figure("Launch to first answer, 135M", "s", statistics.median(seconds), 3, "the limit", 1, at_most=True)]


# Each row, and the weight formats that it is measured in.
ROWS: dict[str, tuple[Callable[[Trial], list[Figure]], Sequence[str]]] = {
    "single": (single, list(GGUF_TYPES)),
    "prefill": (prefill, list(GGUF_TYPES)),
    "context": (context, _INTEGER_FORMATS),
    "batch": (batch, list(GGUF_TYPES)),
    "experts": (experts, ["int8"]),
    "temperature": (temperature, ["bf16"]),
    "any-drafter": (any_drafter, ["bf16"]),
    "launch": (launch, ["bf16"]),
}


def _long_query(trial: Trial, prompt_tokens: int, max_tokens: int) -> Query:
    body = {"prompt": trial.long_text(prompt_tokens), "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    return Query("long", body)


def _shortened(queries: Sequence[Query], max_tokens: int) -> list[Query]:
    return [Query(query.category, query.body | {"max_tokens": max_tokens}) for query in queries]


def _prefill_speed(timings: Sequence[Timing]) -> float:
    return timings[0].prompt_tokens / statistics.median(one.first_token_seconds for one in timings)


def _throughput(timings: Sequence[Timing]) -> float:
    return summarize(timings).throughput


def _decode_speed(timings: Sequence[Timing]) -> float:
    speed = summarize(timings).decode_speed
    if speed is None:
        raise TercelError("no reply was long enough to time its decoding")
    return speed


def _against_peers(
    work: str, timings: Timings, ours: str, speed: Speed, target: float | None = None, note: str = ""
) -> Figure:
    peers = {name: speed(own) for name, own in timings.items() if name not in (DRAFTED, PLAIN)}
    best = max(peers, key=peers.__getitem__)
    return Figure(work, "tokens/s", speed(timings[ours]), peers[best], best, target, note=note)


def _require_same_texts(timings: Timings) -> str:
    for drafted, plain in zip(timings[DRAFTED], timings[PLAIN], strict=True):
        if drafted.text != plain.text:
            raise TercelError(f"the draft changed an answer:\n{drafted.text!r}\n{plain.text!r}")
    return f"all {len(timings[PLAIN])} texts equal"
