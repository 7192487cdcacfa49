"""The `tercel` command."""


def main() -> None:
    from tercel.cli.app import run  # not above: the server's child process lives in this package, and needs no Typer

    run()
