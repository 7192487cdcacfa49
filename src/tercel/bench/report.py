"""Figures from timed requests."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tercel.bench.client import Sample


@dataclass(slots=True)
class Spread:
    p10: float
    median: float
    p90: float


@dataclass(slots=True)
class Summary:
    """Speeds are in output tokens a second. Failed requests add nothing but their time to `throughput`."""

    requests: int
    errors: dict[str, int]  # how often each message came
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    first_token_seconds: Spread | None
    decode_speed: float | None  # all tokens after a request's first, over all the time that they took
    decode_speed_spread: Spread | None  # between requests
    throughput: float  # over the time during which any of these requests was open


def summarize(samples: Sequence[Sample]) -> Summary:
    good = [sample for sample in samples if sample.error is None]
    decodes = [(sample.output_tokens - 1, seconds) for sample in good if (seconds := sample.decode_seconds)]
    output_tokens = sum(sample.output_tokens for sample in good)
    return Summary(
        requests=len(samples),
        errors=dict(Counter(sample.error for sample in samples if sample.error is not None)),
        prompt_tokens=sum(sample.prompt_tokens for sample in good),
        cached_tokens=sum(sample.cached_tokens for sample in good),
        output_tokens=output_tokens,
        first_token_seconds=spread([sample.first_token_seconds for sample in good]),
        decode_speed=sum(pair[0] for pair in decodes) / sum(pair[1] for pair in decodes) if decodes else None,
        decode_speed_spread=spread([tokens / seconds for tokens, seconds in decodes]),
        throughput=output_tokens / _open_seconds(samples),
    )


def by_category(samples: Sequence[Sample]) -> dict[str, Summary]:
    categories: dict[str, list[Sample]] = {}
    for sample in samples:
        categories.setdefault(sample.category, []).append(sample)
    return {name: summarize(members) for name, members in categories.items()}


def spread(values: Sequence[float]) -> Spread | None:
    return Spread(*np.percentile(values, [10, 50, 90]).tolist()) if values else None


def json_report(samples: Mapping[str, Sequence[Sample]], options: Mapping[str, Any]) -> dict[str, Any]:
    servers = [
        {
            "url": url,
            "all": asdict(summarize(own)),
            "categories": {name: asdict(summary) for name, summary in by_category(own).items()},
        }
        for url, own in samples.items()
    ]
    return {"options": dict(options), "servers": servers}


def text_report(samples: Mapping[str, Sequence[Sample]]) -> Iterator[str]:
    """Lines for a terminal. Text from files and servers is stripped of control characters."""
    header = ("category", "requests", "errors", "first token, ms", "decode, tokens/s", "throughput, tokens/s")
    first_name, first = next((name, summarize(own)) for name, own in samples.items())
    for name, own in samples.items():
        total = summarize(own)
        rows = [*by_category(own).items(), ("all", total)]
        yield name
        yield from align([header, *(_cells(category, summary) for category, summary in rows)])
        yield f"Tokens: {total.prompt_tokens} in prompts ({total.cached_tokens} cached), {total.output_tokens} output."
        if name != first_name and total.decode_speed and first.decode_speed:
            ratios = total.decode_speed / first.decode_speed, total.throughput / first.throughput
            yield f"Against {first_name}: decode {ratios[0]:.2f}x, throughput {ratios[1]:.2f}x."
        yield from (f"{count} failed: {_printable(message)}" for message, count in total.errors.items())
        yield ""
    yield "First token is the median. Brackets hold the 10th and 90th percentiles of the requests."


def align(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table with its first column to the left, and the others to the right."""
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


def _open_seconds(samples: Sequence[Sample]) -> float:
    total = 0.0
    reached = float("-inf")
    for sample in sorted(samples, key=lambda sample: sample.started):
        total += max(0.0, sample.ended - max(sample.started, reached))
        reached = max(reached, sample.ended)
    return total
