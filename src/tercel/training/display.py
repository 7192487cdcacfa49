"""A run's progress on standard error: a bar on a terminal, and a line now and then in a log."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tercel.training.run import Report
from tercel.training.student import MEASURED_STEPS

_LOG_LINES = 20


class Display:
    def __init__(self, minutes: float) -> None:
        self._total = 60 * minutes
        self._next_line = 0.0
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._bar = Progress(
            BarColumn(),
            TextColumn("{task.description}"),
            console=self._console,
            refresh_per_second=2,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("Loading", total=self._total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def show(self, report: Report) -> None:
        progress, loss, acceptance = report
        line = f"{_clock(progress.seconds)} of {_clock(self._total)}  {progress.generated_tokens:,} tokens generated"
        if progress.steps:
            line += f", {progress.steps:,} steps" + ("" if loss is None else f", loss {loss:.2f}")
        self._bar.update(self._task, completed=progress.seconds, description=line)
        if acceptance:
            self._console.print(
                f"{line}. Held out ({acceptance.tokens:,} tokens): next token {acceptance.first:.0%}, in the top four "
                f"{acceptance.top_four:.0%}, {acceptance.chain:.2f} tokens per pass with a chain of {MEASURED_STEPS}"
            )
        elif not self._console.is_terminal and progress.seconds >= self._next_line:
            self._next_line = progress.seconds + self._total / _LOG_LINES
            self._console.print(line)


def _clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"
