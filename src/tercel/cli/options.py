"""Command-line options made from configuration dataclasses, so that a flag is declared in one place."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from tercel.core.config import EngineConfig, as_option
from tercel.core.errors import LoadError
from tercel.protocol.flags import ALIASES, FOREIGN_FLAGS, engine_config, screen_foreign_flag

Command = TypeVar("Command", bound=Callable[..., None])


def with_flags(*configs: type) -> Callable[[Command], Command]:
    """Give a command an option for each field of these dataclasses. The command gets the values as `**flags`."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
        added = [_parameter(entry) for config in configs for entry in fields(config)]
        command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        return command

    return decorate


def take_engine_config(model: str | None, flags: dict[str, Any]) -> EngineConfig:
    """Remove the engine's flags from `flags`. `model` is the positional form of --model-path."""
    values = {entry.name: flags.pop(entry.name) for entry in fields(EngineConfig)}
    if model is not None and values["model_path"] not in (None, model):
        raise LoadError(f"two models were given: {model} and {values['model_path']}")
    return engine_config(values | ({} if model is None else {"model_path": model}))


class SGLangFlagsCommand(TyperCommand):
    """Takes SGLang's flags that Tercel lacks out of the arguments, with an error or a warning for each."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        kept = []
        rest = iter(args)
        for argument in rest:
            option, equals, value = argument.partition("=")
            name = option.removeprefix("--").replace("-", "_")
            flag = FOREIGN_FLAGS.get(ALIASES.get(name, name)) if option.startswith("--") else None
            if argument == "--":
                kept += [argument, *rest]
            elif flag is None:
                kept.append(argument)
            elif equals:
                screen_foreign_flag(name, value)
            else:
                screen_foreign_flag(name, next(rest, "") if flag.takes_value else True)
        return super().parse_args(ctx, kept)


def _parameter(entry: "Field[Any]") -> inspect.Parameter:
    """The parameter from which Typer makes a field's option."""
    aliases = [alias for alias, name in ALIASES.items() if name == entry.name]
    names = [as_option(name) for name in (entry.name, *aliases)]
    if entry.default is True:
        names[0] += "/" + as_option(f"no_{entry.name}")
    choices = entry.metadata.get("choices")
    option = typer.Option(
        *names,
        help=entry.metadata["help"],
        metavar="|".join(choices) if choices else None,
        envvar=entry.metadata.get("env"),
    )
    kind: object = entry.type
    default = entry.default
    if default is MISSING:  # the command may take this one as a positional argument instead
        kind = str | None
        default = None
    return inspect.Parameter(
        entry.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )
