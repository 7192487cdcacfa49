"""`tercel debug`."""

from typing import Annotated

import typer

app = typer.Typer(help="Tools for working on Tercel itself.", no_args_is_help=True)


@app.command()
def reverts(
    check: Annotated[
        bool, typer.Option("--check", help="Show that each guard passes without its revert and fails with it.")
    ] = False,
) -> None:
    """List the known bugs that TERCEL_DEBUG_REVERT=NAME puts back."""
    from tercel.debug.registry import REVERTS
    from tercel.debug.reverts import check_guard

    failed = False
    for revert in REVERTS:
        typer.echo(f"{revert.name}\n  {revert.bug}\n  guard: {revert.guard}")
        if check:
            problem = check_guard(revert)
            typer.echo(f"  FAILED: {problem}" if problem else "  ok: passes without the revert, fails with it")
            failed |= problem is not None
    if failed:
        raise typer.Exit(1)
