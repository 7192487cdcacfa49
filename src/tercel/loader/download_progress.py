"""Shows a download's bytes and time left: as a bar on a terminal, and otherwise as a line now and then."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

from tercel.loader.memory import gigabytes

_BAR_SECONDS = 0.2
_LINE_SECONDS = 15.0


@contextmanager
def showing_download(name: str, total: int, stored_bytes: Callable[[], int], shown: bool) -> Iterator[None]:
    """Show how much `stored_bytes` grows, towards `total`, while the body runs."""
    if not shown:
        yield
        return
    display: AbstractContextManager[Callable[[int], object]]
    display, seconds = (
        (_bar(name, total), _BAR_SECONDS) if sys.stderr.isatty() else (_lines(name, total), _LINE_SECONDS)
    )
    before = stored_bytes()
    ended = threading.Event()
    with display as show:

        def watch() -> None:
            while not ended.wait(seconds):
                show(min(max(stored_bytes() - before, 0), total))

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()


@contextmanager
def _bar(name: str, total: int) -> Iterator[Callable[[int], object]]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress("{task.description}", *columns, console=Console(stderr=True)) as bar:
        task = bar.add_task(f"Downloading {escape(name)}", total=total)
        yield lambda done: bar.update(task, completed=done)
        bar.update(task, completed=total)


@contextmanager
def _lines(name: str, total: int) -> Iterator[Callable[[int], object]]:
    started = time.monotonic()

    def show(done: int) -> None:
        left = (
            f", {timedelta(seconds=round((time.monotonic() - started) * (total - done) / done))} left" if done else ""
        )
        print(f"Downloading {name}: {gigabytes(done)} of {gigabytes(total)}{left}", file=sys.stderr, flush=True)

    show(0)
    yield show
