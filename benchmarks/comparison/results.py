"""The results file, which runs of single rows merge into, and its table."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tercel.core.errors import TercelError

FORMAT_VERSION = 1
TOLERATED_LOAD = 0.05  # of a core. Other programs slow llama.cpp most, because its threads wait for each other.
_MUST_MATCH = ("cpu", "threads", "instruction_set", "model", "draft")


@dataclass(slots=True)
class Figure:
    """One line of the table: `ours` over `other` should reach `target`, or stay below `target` if `at_most`."""

    work: str
    unit: str
    ours: float
    other: float
    against: str
    target: float | None = None
    at_most: bool = False
    note: str = ""

    @property
    def ratio(self) -> float:
        return self.ours / self.other

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        met = self.ratio <= self.target if self.at_most else self.ratio >= self.target
        return "met" if met else "**missed**"

    def markdown(self) -> str:
        bound = "at most " if self.at_most else ""
        target = "" if self.target is None else f"{bound}{self.target:g}x"
        ours = f"{number(self.ours)} {self.unit}"
        other = f"{number(self.other)}, {self.against}"
        return f"| {self.work} | {ours} | {other} | {self.ratio:.2f}x | {target} | {self.verdict} | {self.note} |"


class Results:
    """The results file. `rows` maps a name such as "single/bf16" to that row's conditions, figures and measurements."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.rows: dict[str, dict[str, Any]] = {}
        if path.exists():
            try:
                saved = json.loads(path.read_bytes())
                version = saved["format_version"]
                self.rows = saved["rows"]
            except (ValueError, KeyError, TypeError):
                raise TercelError(f"{path} is not a results file") from None
            if version != FORMAT_VERSION:
                raise TercelError(f"{path} has format version {version}, not {FORMAT_VERSION}")

    def check_mergeable(self, conditions: dict[str, Any]) -> None:
        """Refuse to add to results that came from another machine or other models."""
        for row in self.rows.values():
            for key in _MUST_MATCH:
                saved = row["conditions"][key]
                if saved != conditions[key]:
                    raise TercelError(f"{self._path} is for {key} {saved}, not {conditions[key]}; name another --out")

    def save(self, name: str, row: dict[str, Any]) -> None:
        self.rows[name] = row
        partial = self._path.with_suffix(".partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps({"format_version": FORMAT_VERSION, "rows": self.rows}, indent=1) + "\n")
        partial.replace(self._path)

    def figures(self, name: str) -> list[Figure]:
        figures = [Figure(**figure) for figure in self.rows[name]["figures"]]
        load = self.rows[name]["conditions"]["other_load"]
        if load > TOLERATED_LOAD:
            warning = f"**unreliable**: other programs used {load:.0%} of a core"
            return [replace(figure, target=None, note=warning) for figure in figures]
        return figures

    def markdown(self, order: Iterable[str]) -> Iterator[str]:
        yield "| Work | Tercel | Compared with | Ratio | Target | | Note |"
        yield "|---|--:|---|--:|--:|---|---|"
        for figure in (figure for name in order if name in self.rows for figure in self.figures(name)):
            yield figure.markdown()
        yield ""
        for key in ("cpu", "threads", "instruction_set", "model", "draft", "tercel", "llama.cpp"):
            yield f"- {key}: " + "; ".join(dict.fromkeys(str(row["conditions"][key]) for row in self.rows.values()))
        rates = [row["conditions"]["read_rate"] / 1e9 for row in self.rows.values()]
        yield f"- memory read rate: {min(rates):.1f} to {max(rates):.1f} GB/s"


def number(value: float) -> str:
    """Write a value with two or three significant digits."""
    if value >= 100:
        return f"{value:.0f}"
    return f"{value:.1f}" if value >= 3 else f"{value:.2f}"
