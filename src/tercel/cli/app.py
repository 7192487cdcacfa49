"""The table of commands. Each module imports its heavy parts inside its command, so that all of them start fast."""

import errno
import os
import sys
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from tercel.cli import debug
from tercel.cli.bench import bench
from tercel.cli.chat import chat
from tercel.cli.command import FlagsCommand
from tercel.cli.dynamo import dynamo
from tercel.cli.flag_reader import UsageError
from tercel.cli.generate import generate
from tercel.cli.logs import configure_logging
from tercel.cli.route import route
from tercel.cli.serve import serve
from tercel.cli.train import train
from tercel.core.errors import TercelError
from tercel.core.version import __version__
from tercel.debug.reverts import apply_from_environment

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # a full disk, a quota, `ulimit -f`

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (serve, chat, generate, dynamo, route, bench, train):
    app.command(cls=FlagsCommand)(command)
app.add_typer(debug.app, name="debug")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tercel {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """An LLM server built around speculative decoding."""


def run() -> None:
    configure_logging()
    try:
        apply_from_environment()
        _run_command()
    except TercelError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        _fail(f"cannot write {error.filename or 'the output'}: {error.strerror}", 1)


def _run_command() -> None:
    try:
        app(prog_name="tercel")
    except SystemExit:  # Typer ends every command this way, even one that succeeds
        with suppress(BrokenPipeError):
            print(end="", flush=True)  # flush here, so that a full disk is reported as an ordinary error
        raise


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    try:
        print(end="", flush=True)
    except OSError:  # discard the buffered output, or Python's own flush at exit would print a second error
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
