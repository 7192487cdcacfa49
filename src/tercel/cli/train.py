"""`tercel train`."""

import shlex
import signal
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from tercel.cli.options import with_flags
from tercel.core.errors import TercelError
from tercel.training.settings import TrainingSettings


@with_flags(TrainingSettings)
def train(
    model: Annotated[str, typer.Argument(help="The target: a hub name, a folder or a GGUF file.")],
    out: Annotated[
        Path | None,
        typer.Option(help="A new folder for the head, or that of an interrupted run. Default: where `serve` finds it."),
    ] = None,
    **flags: Any,
) -> None:
    """Train an EAGLE-3 draft head for a model. It needs no data set."""
    from tercel.loader.checkpoint import Checkpoint
    from tercel.loader.eagle.trained import folder_for_training
    from tercel.loader.hub import find_model
    from tercel.loader.nextn import split_nextn
    from tercel.loader.preflight import check_config

    settings = TrainingSettings(**flags)
    folder = find_model(model, settings.revision, settings.download_dir, progress=True, check=check_config)
    started = time.monotonic()
    try:
        from tercel.training.run import Run
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise TercelError("training needs PyTorch: install Tercel with its `train` extra") from None
    from tercel.training.display import Display

    checkpoint = Checkpoint(folder)
    # `serve` finds a head in the default folder, but prefers a checkpoint's own draft layer if there is one.
    serve_finds_head = out is None and split_nextn(checkpoint) is None
    out = out or folder_for_training(checkpoint)
    run = Run(model, folder, out, settings)
    print(
        f"Training for {settings.minutes:g} minutes, with up to {run.budget.memory_bytes / 1e9:.1f} GB of memory "
        f"besides the model and PyTorch, and {settings.max_disk_gb:g} GB of disk",
        file=sys.stderr,
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: run.interrupted.set())
    with Display(settings.minutes) as display:
        finished = run.complete(display.show, started)
    if not finished:
        print("Interrupted. The same command resumes the run.", file=sys.stderr)
        raise typer.Exit(130)
    draft_flags = [] if serve_finds_head else ["--speculative-draft-model-path", str(out)]
    serve = shlex.join(["tercel", "serve", model, *draft_flags])
    print(f"The head is in {out}. To use it:\n  {serve}")
