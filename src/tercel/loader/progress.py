"""The progress bar of loading."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tercel.loader.checkpoint import Checkpoint


@contextmanager
def progress_bar(name: str, checkpoint: Checkpoint, shown: bool) -> Iterator[Callable[[int], object]]:
    """Yield the function to call with the number of elements that were just read."""
    if not shown:
        yield lambda elements: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task(f"Loading {escape(name)}", total=checkpoint.elements)
        yield lambda elements: bar.advance(task, elements)
        bar.update(task, completed=checkpoint.elements)
