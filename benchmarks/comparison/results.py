"""The results file, which runs of single rows merge into, and its table."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tercel.core.errors import TercelError

FORMAT_VERSION = 1
TOLERATED_LOAD = 0.05  # of a core. llama.cpp's threads wait for each other, so other programs slow it far more than us.
_MUST_MATCH = ("cpu", "threads", "instruction_set", "model", "draft")


@dataclass(slots=True)
class Figure:
    """One line of the table: `ours` over `other` should reach `target`, or stay below it if `at_most`."""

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
        return "met" if (self.ratio <= self.target if self.at_most else self.ratio >= self.target) else "**missed**"


class Results:
    """`rows` maps a name such as "single/bf16" to its conditions, its figures and the measurements behind them."""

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
        for row in self.rows.values():
            for key in _MUST_MATCH:
                if (saved := row["conditions"][key]) != conditions[key]:
                    raise TercelError(f"{self._path} is for {key} {saved}, not {conditions[key]}; name another --out")

    def save(self, name: str, row: dict[str, Any]) -> None:
        self.rows[name] = row
        partial = self._path.with_suffix(".partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps({"format_version": FORMAT_VERSION, "rows": self.rows}, indent=1) + "\n")
        partial.replace(self._path)

    def figures(self, name: str) -> list[Figure]:
        figures = [Figure(**figure) for figure in self.rows[name]["figures"]]
        if (load := self.rows[name]["conditions"]["other_load"]) > TOLERATED_LOAD:
            warning = f"**unreliable**: other programs used {load:.0%} of a core"
            return [replace(figure, target=None, note=warning) for figure in figures]
        return figures

    def markdown(self, order: Iterable[str]) -> Iterator[str]:
        yield "| Work | Tercel | Compared with | Ratio | Target | | Note |"
        yield "|---|--:|---|--:|--:|---|---|"
        for figure in (figure for name in order if name in self.rows for figure in self.figures(name)):
            target = "" if figure.target is None else f"{'at most ' * figure.at_most}{figure.target:g}x"
            cells = [figure.work, f"{number(figure.ours)} {figure.unit}", f"{number(figure.other)}, {figure.against}"]
            yield f"| {' | '.join([*cells, f'{figure.ratio:.2f}x', target, figure.verdict, figure.note])} |"
        yield ""
        for key in ("cpu", "threads", "instruction_set", "model", "draft", "tercel", "llama.cpp"):
            yield f"- {key}: " + "; ".join(dict.fromkeys(str(row["conditions"][key]) for row in self.rows.values()))
        rates = [row["conditions"]["read_rate"] / 1e9 for row in self.rows.values()]
        yield f"- memory read rate: {min(rates):.1f} to {max(rates):.1f} GB/s"


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 3 else f"{value:.2f}"
