"""Engines that start, serve and stop on one folder."""

import contextlib
import random

from tests.support.fake import fake_engine
from tests.support.running import request, run
from tests.support.server import wait_for

PROMPT = random.Random(0).choices(range(1, 12), k=42)  # ten pages of four tokens, and two more
FILE_BYTES = 4096  # what one page of a fake model takes on disk


def ask(prompt=PROMPT, rid="r", salt="", **options):
    defaults = {"max_new_tokens": 1, "temperature": 0.7, "sampling_seed": 5, "ignore_eos": True}
    entry = request(prompt, rid, **defaults | options)
    entry.cache_salt = salt
    return entry


def fake_life(folder, algorithm="NONE", **options):
    return contextlib.closing(fake_engine(algorithm, prompt_cache_dir=str(folder), **{"page_size": 4} | options))


def serve_once(folder, entry, algorithm="NONE", **options):
    """Start an engine for one request, check the answer, and return how many tokens came from disk."""
    with fake_life(folder, algorithm, **options) as loop:
        return served_from_disk(loop, entry)


def served_from_disk(loop, entry):
    (answer,) = run(loop, [entry])
    assert [answer] == run(fake_engine(disable_radix_cache=True), [entry])
    return answer.last.disk_tokens


def files(folder):
    """The folder's pages, from the last to be evicted to the first. A text's pages are then in order."""
    return sorted(folder.glob("*/*.kv"), key=lambda file: -file.stat().st_mtime_ns)


def wait_for_writes(loop):
    wait_for(lambda: not loop.load().pending_disk_writes, "the writes")
