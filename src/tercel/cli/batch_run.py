"""Answers a file. The answers go to --output or standard output, and everything else to standard error."""

import contextlib
import json
import logging
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TextIO

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tercel.cli.batches import Batch, Job
from tercel.cli.session import open_session
from tercel.core.config import EngineConfig
from tercel.core.errors import RequestError, TercelError
from tercel.core.output import Delta
from tercel.engine.thread import EngineThread
from tercel.protocol.chat_config import ChatConfig
from tercel.server.errors import failure_of

logger = logging.getLogger("tercel")


def answer_file(config: EngineConfig, chat: ChatConfig, batch: Batch, output: Path | None) -> None:
    if output is not None and output.exists() and batch.path.exists() and output.samefile(batch.path):
        raise TercelError("--output would overwrite --input")
    if batch.warning:
        logger.warning(batch.warning)
    with open_session(config, chat) as session:
        jobs = batch.jobs(session.model)
        started = time.perf_counter()
        with _open_output(output) as file:
            for job in _finish_in_order(session.engine, jobs):
                print(json.dumps(job.answer(job.failure)), file=file or sys.stdout, flush=True)
        tokens = session.engine.tracker.load.generated_tokens
        seconds = time.perf_counter() - started
        speed = f"{tokens} tokens in {seconds:.1f} s; {tokens / seconds:.1f} tokens/s"
        print(f"{len(jobs)} prompts, {speed}; {session.acceptance()}", file=sys.stderr)
    if batch.warning:  # again, since the answers may have pushed it off the screen
        logger.warning(batch.warning)
    if failures := [(job.line, job.failure.message) for job in jobs if job.failure]:
        first = batch.error_at(*failures[0])
        raise TercelError(f"{len(failures)} of {len(jobs)} answers are errors. The first is for {first}")


def _finish_in_order(engine: EngineThread, jobs: list[Job]) -> Iterator[Job]:
    """Yield each job as soon as it and all before it are done, so that an interrupted run keeps them."""
    inbox: SimpleQueue[tuple[Job, Delta | TercelError]] = SimpleQueue()

    def deliver(job: Job, outcome: Delta | TercelError) -> None:
        inbox.put((job, outcome))

    for job in jobs:
        if job.call is not None:
            engine.tracker.submit(job.call.requests, partial(deliver, job))
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    # On a terminal, printed answers must pass through the progress bar, which would otherwise draw over them.
    with Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("Generating", total=len(jobs), completed=sum(job.done for job in jobs))
        for job in jobs:
            while not job.done:
                if _advance(*inbox.get()):
                    bar.advance(task)
            yield job


def _advance(job: Job, outcome: Delta | TercelError) -> bool:
    """Take in what the engine sent for a job, and return whether that ended it."""
    if job.call is None or job.done:  # after one choice has failed, the others may still send
        return False
    if isinstance(outcome, RequestError):  # such as a grammar that does not compile
        job.failure = failure_of(outcome)
    elif isinstance(outcome, TercelError):
        raise outcome
    else:
        job.call.push([outcome])
    return job.done


@contextlib.contextmanager
def _open_output(path: Path | None) -> Iterator[TextIO | None]:
    if path is None:
        yield None
        return
    try:
        with path.open("w", encoding="utf-8") as file:
            yield file
    except OSError as error:
        raise TercelError(f"cannot write {path}: {error.strerror}") from None
