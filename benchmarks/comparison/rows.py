"""The rows of the comparison. Each row starts its own servers and lets them take turns."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

from tercel.backends.base import WeightFormat
from tercel.bench.client import Endpoint, Query, Timing
from tercel.bench.load import run_load
from tercel.bench.report import summarize
from tercel.core.errors import TercelError
from tercel.loader.config import read_config

from .results import Figure
from .servers import running, tercel_command
from .setup import GGUF_TYPES, SMOLLM2, model_folder
from .trial import DRAFT_FORMAT, DRAFTED, PEER, PLAIN, SHORT_PROMPT, Load, Timings, Trial

SMALL_MODEL = SMOLLM2.format("135M")
LARGER_MODEL = SMOLLM2.format("360M")
_SINGLE_TARGETS = {"bf16": 1.8, "int8": 2.0, "int4": 1.6}


def single(trial: Trial) -> list[Figure]:
    """Measure one request at a time: decode speed, the share of the read rate, and peak memory."""
    fmt = trial.fmt
    prompts = trial.chosen_prompts()
    longest = max(map(len, trial.token_ids(prompts))) + trial.max_tokens
    commands = trial.ours() | trial.peers(1, longest + 64)
    timings = trial.measure_servers(commands, {"single": Load(trial.queries(prompts))})["single"]
    speed = {name: _decode_speed(own) for name, own in timings.items()}
    best = _best_peer(speed)
    best_plain = _best_peer({name: speed[name] for name in trial.peers(1, longest, speculating=False)})
    same = _require_same_texts(timings)
    speedup_target = 2.8 if trial.setup.backend.instruction_set.startswith(("avx512", "amx")) else 2.0
    read_share_target = None if fmt == "int4" else 0.85
    read = speed[PLAIN] * trial.setup.weight_bytes(trial.model, fmt)
    one = f"One request, {fmt}"
    plain = f"Plain decoding, {fmt}"
    unit = "tokens/s"
    return [
        Figure(one, unit, speed[DRAFTED], speed[best], best, _SINGLE_TARGETS[fmt]),
        Figure(one, unit, speed[DRAFTED], speed[PLAIN], PLAIN, speedup_target if fmt == "bf16" else None, note=same),
        Figure(plain, unit, speed[PLAIN], speed[best_plain], best_plain, 1.1 if fmt == "bf16" else None),
        Figure(plain, "GB/s of weights", read / 1e9, trial.read_rate / 1e9, "the read rate", read_share_target),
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
    """Time 512 prompt tokens and one output token, from the request to its end."""
    query = Query("prefill", {"prompt": trial.long_text(512), "max_tokens": 1, "temperature": 0})
    commands = trial.ours() | trial.peers(1, 1024, speculating=False)
    timings = trial.measure_servers(commands, {"prefill": Load([query] * trial.repeats)})["prefill"]
    speed = {name: 512 / statistics.median(one.ended - one.started for one in own) for name, own in timings.items()}
    best = _best_peer(speed)
    note = f"{speed[DRAFTED]:.0f} with the draft"
    return [Figure(f"Prefill of 512 tokens, {trial.fmt}", "tokens/s", speed[PLAIN], speed[best], best, 1.4, note=note)]


def batch(trial: Trial) -> list[Figure]:
    """Send 16 short prompts together, and count output tokens over the whole time."""
    commands = {DRAFTED: trial.ours()[DRAFTED]} | trial.peers(16, SHORT_PROMPT + trial.max_tokens + 64)
    load = Load(trial.queries(trial.short_prompts(16)), concurrency=16)
    timings = trial.measure_servers(commands, {"batch": load})["batch"]
    speed = {name: summarize(own).throughput for name, own in timings.items()}
    best = _best_peer(speed)
    return [Figure(f"16 requests at once, {trial.fmt}", "tokens/s", speed[DRAFTED], speed[best], best, 1.4)]


def temperature(trial: Trial) -> list[Figure]:
    """Compare temperature 0.8 with greedy, both with the draft, so the cost of sampling counts against the speed-up."""
    with running(trial.ours()[DRAFTED]) as server:
        endpoints = [Endpoint("greedy", server.url), Endpoint("0.8", server.url, {"temperature": 0.8, "seed": 1})]
        timings = trial.measure("temperature", endpoints, Load(trial.queries(trial.chosen_prompts())))
    warm = _decode_speed(timings["0.8"])
    greedy = _decode_speed(timings["greedy"])
    return [Figure(f"Temperature 0.8, {trial.fmt}", "tokens/s", warm, greedy, "greedy, with the draft", 0.85)]


def context(trial: Trial) -> list[Figure]:
    """Measure plain decoding after 400 and 4,000 tokens."""
    text = trial.long_text(4000)
    options = {"max_tokens": trial.max_tokens, "temperature": 0, "ignore_eos": True}
    loads = {f"{size:,}": Load([Query("context", {"prompt": text[:size], **options})]) for size in (400, 4000)}
    commands = {PLAIN: trial.ours()[PLAIN]} | trial.peers(1, 4064 + trial.max_tokens, speculating=False)
    figures = []
    for size, timings in trial.measure_servers(commands, loads).items():
        speed = {name: _decode_speed(own) for name, own in timings.items()}
        best = _best_peer(speed)
        our_wait = timings[PLAIN][0].first_token_seconds
        peer_wait = timings[best][0].first_token_seconds
        work = f"Plain decoding after {size} tokens, {trial.fmt}"
        note = f"first token {our_wait:.1f} s against {peer_wait:.1f} s"
        figures.append(Figure(work, "tokens/s", speed[PLAIN], speed[best], best, note=note))
    return figures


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
ROWS: dict[str, tuple[Callable[[Trial], list[Figure]], Sequence[WeightFormat]]] = {
    "single": (single, list(GGUF_TYPES)),
    "prefill": (prefill, list(GGUF_TYPES)),
    "batch": (batch, list(GGUF_TYPES)),
    "temperature": (temperature, ["bf16"]),
    "context": (context, ["bf16"]),
    "any-drafter": (any_drafter, ["bf16"]),
    "launch": (launch, ["bf16"]),
}


def _decode_speed(timings: Sequence[Timing]) -> float:
    speed = summarize(timings).decode_speed
    if speed is None:
        raise TercelError("no reply was long enough to time its decoding")
    return speed


def _best_peer(speeds: Mapping[str, float]) -> str:
    return max((name for name in speeds if name.startswith(PEER)), key=speeds.__getitem__)


def _require_same_texts(timings: Timings) -> str:
    for drafted, plain in zip(timings[DRAFTED], timings[PLAIN], strict=True):
        if drafted.text != plain.text:
            raise TercelError(f"the draft changed an answer:\n{drafted.text!r}\n{plain.text!r}")
    return f"all {len(timings[PLAIN])} texts equal"
