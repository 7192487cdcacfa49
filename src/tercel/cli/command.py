"""A Typer command that reports all bad flags together, reads --config, and groups the flags in --help."""

from typing import Any

import typer
from typer.core import TyperCommand

from tercel.cli import groups
from tercel.cli.flag_reader import FlagReader


class FlagsCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        reader = FlagReader(ctx)
        reader.read(args)
        if reader.wants_help:
            typer.echo(ctx.get_help())
        reader.raise_problems()
        if reader.wants_help:
            raise typer.Exit
        ctx.default_map = reader.file_values()
        return super().parse_args(ctx, reader.own_arguments())

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in groups.ORDER}
        for parameter in self.get_params(ctx):
            plain = "Arguments" if parameter.param_type_name == "argument" else "Options"
            if record := parameter.get_help_record(ctx):
                sections[getattr(parameter, "rich_help_panel", None) or plain].append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)
