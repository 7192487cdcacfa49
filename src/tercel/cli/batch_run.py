"""Answers a file of prompts. The answers go to --output or standard output, and everything else to standard error."""

import contextlib
import logging
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tercel.cli.batch_identity import run_identity
from tercel.cli.batch_output import AnswerFile, claim_file
from tercel.cli.batch_stream import AnswerStream
from tercel.cli.batches import Batch, Job
from tercel.cli.session import Session, open_session
from tercel.core.config import EngineConfig
from tercel.core.errors import RequestError, TercelError
from tercel.core.output import Delta
from tercel.protocol.chat_config import ChatConfig
from tercel.server.errors import failure_of

logger = logging.getLogger("tercel")

_OPEN_JOBS_PER_SLOT = 4  # jobs are submitted up to this many times --max-running-requests, to keep the engine busy


class _Signalled(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


Answers = AnswerFile | AnswerStream
_Inbox = SimpleQueue[tuple[Job, Delta | TercelError] | _Signalled]


def answer_file(config: EngineConfig, chat: ChatConfig, batch: Batch, output: Path | None) -> None:
    if output is not None and output.exists() and batch.path.exists() and output.samefile(batch.path):
        raise TercelError("--output would overwrite --input")
    if batch.warning:
        logger.warning(batch.warning)
    total = len(batch.entries)
    try:
        with claim_file(output) as file, open_session(config, chat) as session:
            identity = run_identity(config, chat, batch, session.model, batch.check(session.model))
            answers = AnswerFile(file, identity, total) if file else AnswerStream(output, identity, total)
            with contextlib.closing(answers), _saying_what_is_kept(answers):
                summary = _complete(session, batch, answers)
    except _Signalled as stop:
        signal.raise_signal(stop.number)  # so that the caller sees the signal's own exit status
        raise typer.Exit(128 + stop.number) from None  # PID 1, as in a container, survives the signal
    print(summary, file=sys.stderr)
    if batch.warning:  # repeated, since the answers may have pushed the first warning off the screen
        logger.warning(batch.warning)
    if answers.errors:
        index = min(answers.errors)
        first = batch.error_at(batch.entries[index].line, answers.errors[index])
        raise TercelError(f"{len(answers.errors)} of {total} answers are errors. The first is for {first}")


def _complete(session: Session, batch: Batch, answers: Answers) -> str:
    """Answer the entries that have no answer yet, and return a summary."""
    missing = answers.missing()
    total = len(batch.entries)
    kept = total - len(missing)
    if kept:
        print(f"Resuming: {kept} of {total} prompts have their answers", file=sys.stderr)
    started = time.perf_counter()
    inbox: _Inbox = SimpleQueue()
    jobs = (batch.job(session.model, index) for index in missing)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    # For a file, a signal joins the inbox, so that the answers that have already finished are saved first.
    # A write to a stream may block for ever, so there the signal raises at once.
    with _catching_signals(inbox.put if isinstance(answers, AnswerFile) else _raise):
        # On a terminal, printed answers must pass through the progress bar, which would otherwise draw over them.
        with Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=sys.stdout.isatty()) as bar:
            task = bar.add_task("Generating", total=total, completed=kept)
            for job in _as_finished(session, jobs, inbox):
                answers.add(job.index, job.answer(job.failure), job.failure.message if job.failure else None)
                bar.advance(task)
        answers.finish()
    tokens = session.engine.tracker.load.generated_tokens
    seconds = time.perf_counter() - started
    resumed = f" ({kept} answered earlier)" if kept else ""
    speed = f"{tokens} tokens in {seconds:.1f} s; {tokens / seconds:.1f} tokens/s"
    return f"{total} prompts{resumed}, {speed}; {session.acceptance()}"


def _as_finished(session: Session, jobs: Iterable[Job], inbox: _Inbox) -> Iterator[Job]:
    """Run the jobs, a limited number at a time, and yield each as soon as it is done."""

    def deliver(job: Job, outcome: Delta | TercelError) -> None:
        inbox.put((job, outcome))

    config = session.model.info.config
    most_open = _OPEN_JOBS_PER_SLOT * config.max_running_requests * config.attn_dp_size
    open_jobs = 0
    for job in jobs:
        if job.call is None:
            yield job
            continue
        try:
            session.engine.tracker.submit(job.call.requests, partial(deliver, job))
        except TercelError as error:  # queued, so that the answers that have already finished are saved first
            deliver(job, error)
        open_jobs += 1
        if open_jobs == most_open:
            yield _next_finished(inbox)
            open_jobs -= 1
    for _ in range(open_jobs):
        yield _next_finished(inbox)


def _next_finished(inbox: _Inbox) -> Job:
    """Apply the engine's messages to their jobs until one job is done, and return that job."""
    while True:
        message = inbox.get()
        if isinstance(message, _Signalled):
            raise message
        job, outcome = message
        if job.call is None or job.done:  # after one choice has failed, the others may still send
            continue
        if isinstance(outcome, RequestError):  # such as a grammar that does not compile
            job.failure = failure_of(outcome)
        elif isinstance(outcome, TercelError):
            raise outcome
        else:
            job.call.push([outcome])
        if job.done:
            return job


def _raise(stop: _Signalled) -> None:
    raise stop


@contextlib.contextmanager
def _catching_signals(on_signal: Callable[[_Signalled], None]) -> Iterator[None]:
    """Call `on_signal` for the first Ctrl-C or SIGTERM. A second signal has its usual effect."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def catch(number: int, _: object) -> None:
        restore()
        on_signal(_Signalled(number))

    for number, handler in handlers.items():
        if handler != signal.SIG_IGN:  # a shell starts a background job with SIGINT ignored
            signal.signal(number, catch)
    try:
        yield
    finally:
        restore()


@contextlib.contextmanager
def _saying_what_is_kept(answers: Answers) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, _Signalled, BrokenPipeError):
        print(f"Interrupted. {answers.what_is_kept()}.", file=sys.stderr)
        raise
    except TercelError as error:
        raise TercelError(f"{error}. {answers.what_is_kept()}") from error
