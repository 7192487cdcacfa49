"""The `tercel` command."""


def main() -> None:
    from tercel.cli.app import run  # imported late: the engine's process runs from this package, without Typer

    run()
