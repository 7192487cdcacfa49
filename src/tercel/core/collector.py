"""Pausing the garbage collector."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the collector off, as while a delta is decoded: millions of logprob tuples would keep triggering it."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
