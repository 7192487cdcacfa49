"""Sums up timed requests, as JSON or as a table."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tercel.bench.client import Timing


@dataclass(slots=True)
class Spread:
    p10: float
    median: float
    p90: float


@dataclass(slots=True)
class Summary:
    """The figures of a set of requests.

    Speeds are in output tokens a second. A failed request's tokens are not counted, but its time lowers `throughput`.
    """

    requests: int
    errors: dict[str, int]  # how often each message came
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    first_token_seconds: Spread | None
    decode_speed: float | None  # all tokens after a request's first, over all the time that they took
    decode_speed_spread: Spread | None  # between requests
    throughput: float  # over the time during which any of these requests was open


def summarize(timings: Sequence[Timing]) -> Summary:
    good = [timing for timing in timings if timing.error is None]
    decodes = [(timing.output_tokens - 1, timing.decode_seconds) for timing in good if timing.decode_seconds]
    decode_tokens = sum(tokens for tokens, _ in decodes)
    decode_seconds = sum(seconds for _, seconds in decodes)
    output_tokens = sum(timing.output_tokens for timing in good)
    return Summary(
        requests=len(timings),
        errors=dict(Counter(timing.error for timing in timings if timing.error is not None)),
        prompt_tokens=sum(timing.prompt_tokens for timing in good),
        cached_tokens=sum(timing.cached_tokens for timing in good),
        output_tokens=output_tokens,
        first_token_seconds=spread([timing.first_token_seconds for timing in good]),
        decode_speed=decode_tokens / decode_seconds if decodes else None,
        decode_speed_spread=spread([tokens / seconds for tokens, seconds in decodes]),
        throughput=output_tokens / _open_seconds(timings),
    )


def by_category(timings: Sequence[Timing]) -> dict[str, Summary]:
    categories: dict[str, list[Timing]] = {}
    for timing in timings:
        categories.setdefault(timing.category, []).append(timing)
    return {name: summarize(members) for name, members in categories.items()}


def spread(values: Sequence[float]) -> Spread | None:
    return Spread(*np.percentile(values, [10, 50, 90]).tolist()) if values else None


def json_report(timings: Mapping[str, Sequence[Timing]], options: Mapping[str, Any]) -> dict[str, Any]:
    servers = [
        {
            "url": url,
            "all": asdict(summarize(own)),
            "categories": {name: asdict(summary) for name, summary in by_category(own).items()},
        }
        for url, own in timings.items()
    ]
    return {"options": dict(options), "servers": servers}


def text_report(timings: Mapping[str, Sequence[Timing]]) -> Iterator[str]:
    """Yield the report's lines for a terminal. Text from files and servers is stripped of control characters."""
    header = ("category", "requests", "errors", "first token, ms", "decode, tokens/s", "throughput, tokens/s")
    first_name = next(iter(timings))
    first = summarize(timings[first_name])
    for name, own in timings.items():
        total = summarize(own)
        rows = [*by_category(own).items(), ("all", total)]
        yield name
        yield from align([header, *(_cells(category, summary) for category, summary in rows)])
        yield f"Tokens: {total.prompt_tokens} in prompts ({total.cached_tokens} cached), {total.output_tokens} output."
        if name != first_name and total.decode_speed and first.decode_speed:
            decode_ratio = total.decode_speed / first.decode_speed
            throughput_ratio = total.throughput / first.throughput
            yield f"Against {first_name}: decode {decode_ratio:.2f}x, throughput {throughput_ratio:.2f}x."
        yield from (f"{count} failed: {_printable(message)}" for message, count in total.errors.items())
        yield ""
    yield "First token is the median. Brackets hold the 10th and 90th percentiles of the requests."


def align(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lay out a table, with its first column aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def _cells(category: str, summary: Summary) -> tuple[str, ...]:
    wait = summary.first_token_seconds
    speeds = summary.decode_speed_spread
    return (
        _printable(category),
        str(summary.requests),
        str(sum(summary.errors.values())),
        f"{wait.median * 1e3:.0f} [{wait.p10 * 1e3:.0f}, {wait.p90 * 1e3:.0f}]" if wait else "-",
        f"{summary.decode_speed:.1f} [{speeds.p10:.1f}, {speeds.p90:.1f}]" if speeds else "-",
        f"{summary.throughput:.1f}",
    )


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def _open_seconds(timings: Sequence[Timing]) -> float:
    """Add up the time during which at least one request was open."""
    total = 0.0
    reached = float("-inf")
    for timing in sorted(timings, key=lambda timing: timing.started):
        total += max(0.0, timing.ended - max(timing.started, reached))
        reached = max(reached, timing.ended)
    return total
