"""Checks of flags that the command line and `tercel.Engine` share. Problems are gathered, and raised together."""

import difflib
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

from tercel.core.config import EngineConfig, as_option
from tercel.core.errors import LoadError, RequestError
from tercel.protocol.chat_config import ChatConfig
from tercel.protocol.fields import read_value
from tercel.protocol.foreign_flags import ALIASES, AUTOMATIC_VALUES, FOREIGN_FLAGS

logger = logging.getLogger("tercel")

Config = TypeVar("Config")

# Scripts written for `sglang.Engine` often pass these, which mean something only to a server.
_SERVER_ONLY = ("host", "port", "log_level", "log_requests", "served_model_name", "watchdog_timeout")


def as_typed(name: str) -> str:
    """The command-line spelling of a flag of any server."""
    return name if name.startswith("-") else as_option(name)


def is_automatic(name: str, value: object) -> bool:
    """Whether another server's flag has a value that asks for the default, such as llama.cpp's `-c 0`."""
    return str(value) in AUTOMATIC_VALUES.get(name, ())


def screen_foreign_flag(name: str, value: object) -> None:
    """Refuse a flag that Tercel lacks, or warn of it, unless its value means "off". The value may still be text."""
    flag = FOREIGN_FLAGS[ALIASES.get(name, name)]
    if value is None or str(value).removesuffix(".0") == str(flag.off):
        return
    if flag.refused:
        raise LoadError(f"{as_typed(name)} is not supported: {flag.reason}")
    logger.warning("%s is ignored: %s", as_typed(name), flag.reason)


def make_config(kind: type[Config], flags: Mapping[str, Any]) -> Config:
    """The dataclass `kind`, from those of the flags that are its fields."""
    names = {entry.name for entry in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in flags.items() if name in names})


def config_problems(kind: type, flags: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Every error that the dataclass `kind` raises for these flags, as pairs of flag name and message.

    A dataclass stops at its first error. So the flag that the error names is left out, and the rest are tried again.
    """
    remaining = {"model_path": "", **flags}
    problems: list[tuple[str, str]] = []
    while True:
        try:
            make_config(kind, remaining)
        except LoadError as error:
            named = [name.replace("-", "_") for name in re.findall(r"--([\w-]+)", str(error))]
            culprit = next((name for name in named if name in remaining), "")
            follows_from_earlier = any(name in flags and name not in remaining for name in named)
            if not follows_from_earlier:
                problems.append((culprit, str(error)))
            if culprit:
                del remaining[culprit]
                continue
        return problems


def raise_together(problems: list[str], kind: type[LoadError] = LoadError) -> None:
    if len(problems) > 1:
        raise kind("\n  ".join([f"{len(problems)} flags are wrong:", *problems]))
    if problems:
        raise kind(problems[0])


def engine_config(flags: Mapping[str, Any]) -> EngineConfig:
    """The engine's configuration, from flags whose types are checked, and from the environment."""
    if flags.get("model_path") is None:
        raise LoadError("no model was given: name one on the Hugging Face hub, or a folder (--model-path)")
    if os.environ.get("SGLANG_RETURN_ORIGINAL_LOGPROB", "").lower() in ("1", "true"):
        flags = {**flags, "return_original_logprob": True}
    return make_config(EngineConfig, flags)


def read_keywords(keywords: Mapping[str, Any]) -> tuple[EngineConfig, ChatConfig]:
    """The configurations for the keywords of `tercel.Engine`. None stands for a flag's default."""
    kinds = {entry.name: entry.type for config in (EngineConfig, ChatConfig) for entry in fields(config)}
    flags: dict[str, Any] = {}
    problems = []
    for given, value in keywords.items():
        try:
            flags |= _read_keyword(given, value, kinds)
        except (LoadError, RequestError) as error:
            problems.append(str(error))
    problems += [problem for kind in (EngineConfig, ChatConfig) for _, problem in config_problems(kind, flags)]
    raise_together(problems)
    return engine_config(flags), make_config(ChatConfig, flags)


def _read_keyword(given: str, value: object, kinds: Mapping[str, object]) -> dict[str, object]:
    """The flag that a keyword sets, if it sets one."""
    name = ALIASES.get(given, given)
    if name in kinds:
        if value is not None and not is_automatic(given, value):
            return {name: read_value(given, os.fspath(value) if isinstance(value, os.PathLike) else value, kinds[name])}
    elif name == "enable_prefix_caching" and value is False:  # vLLM's keyword for its --no-enable-prefix-caching
        return {"disable_radix_cache": True}
    elif name in FOREIGN_FLAGS:
        screen_foreign_flag(given, value)
    elif name in _SERVER_ONLY:
        logger.warning("%s is ignored: there is no server", as_option(name))
    elif name == "config":
        if value is not None:
            raise LoadError("config is not supported here: only the `tercel` command reads a file of flags")
    else:
        hint = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, kinds, n=1))
        raise LoadError(f"{given} is not a flag of the engine{hint}")
    return {}
