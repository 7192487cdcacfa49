"""Command-line options made from configuration dataclasses, so that a flag is declared in one place."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from tercel.cli.groups import group_of
from tercel.core.config import EngineConfig, as_option
from tercel.core.errors import LoadError
from tercel.protocol.flags import engine_config
from tercel.protocol.foreign_flags import sglang

Command = TypeVar("Command", bound=Callable[..., None])

Model = Annotated[str | None, typer.Argument(help="A hub name, a folder or a GGUF file.")]
# `FlagsCommand` reads the file before the command runs.
ConfigFile = Annotated[Path | None, typer.Option(help="A YAML file of flags. The command line wins.", metavar="FILE")]

# The engine's flags that have no use without a server.
SERVING_FLAGS = (
    "dp_size",
    "enable_dp_attention",
    "kv_events_config",
    "disaggregation_mode",
    "disaggregation_host",
    "disaggregation_bootstrap_port",
    "disaggregation_timeout",
)


def with_flags(
    *configs: type, hidden: Collection[str] = (), without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Give a command an option for each field of these dataclasses. The command gets the values as `**flags`.

    The `hidden` fields are accepted, but left out of the help. Those in `without` get no option.
    """

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
        added = [
            _parameter(entry, group_of(config, entry.name), entry.name in hidden)
            for config in configs
            for entry in fields(config)
            if entry.name not in without
        ]
        command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        command.configs = configs  # type: ignore[attr-defined]  # for `FlagsCommand`, which checks them
        return command

    return decorate


def engine_config_for(context: typer.Context, model: str | None, flags: dict[str, Any]) -> EngineConfig:
    """Make the engine's config. `model` is the positional form of --model-path, and overrides a config file's."""
    if model is None:
        return engine_config(flags)
    if flags["model_path"] not in (None, model, context.lookup_default("model_path")):
        raise LoadError(f"two models were given: {model} and {flags['model_path']}")
    return engine_config(flags | {"model_path": model})


def _parameter(entry: "Field[Any]", group: str | None, hidden: bool) -> inspect.Parameter:
    """The parameter from which Typer makes a field's option."""
    aliases = [alias for alias, name in sglang.ALIASES.items() if name == entry.name]
    names = [as_option(name) for name in (entry.name, *aliases)]
    if entry.default is True:
        names[0] += "/" + as_option(f"no_{entry.name}")
    choices = entry.metadata.get("choices")
    option = typer.Option(
        *names,
        help=entry.metadata["help"],
        metavar="|".join(choices) if choices else None,
        envvar=entry.metadata.get("env"),
        hidden=hidden,
        rich_help_panel=group,
    )
    kind: object = entry.type
    default = entry.default
    if default is MISSING:  # the command may take this one as a positional argument instead
        kind = str | None
        default = None
    return inspect.Parameter(
        entry.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )
