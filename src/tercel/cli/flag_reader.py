"""Reads a command line and its config file, resolves other servers' flag names, and collects every error."""

import difflib
import logging
import re
from collections import deque
from dataclasses import dataclass
from typing import Any

import typer
from typer.core import TyperOption

from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError, TercelError
from tercel.protocol.flags import as_typed, config_problems, is_automatic, raise_together, screen_foreign_flag
from tercel.protocol.foreign_flags import ALIASES, FOREIGN_FLAGS, llama_cpp, sglang

logger = logging.getLogger("tercel")

_FLAG = re.compile(r"-[^\d.]")  # not a negative number, nor the "-" of standard input
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_LIST_FLAGS = ("worker_urls", "allowed_origins")
_REFUSED_OF_SGLANG = {name for flags in sglang.REFUSED.values() for name in flags}


class UsageError(LoadError):
    """A command line that cannot be parsed. The exit status is 2, as for Typer's own errors."""


@dataclass(frozen=True, slots=True)
class _Given:
    """A flag as the user wrote it."""

    name: str  # in snake_case without its dashes; a flag with one dash, such as -tp, stays as typed
    value: str | None  # None for a switch that stands alone, or if the line ended too soon
    place: str = ""  # "FILE, line N: " for a flag from a config file, and empty for one on the command line
    is_list: bool = False


@dataclass(frozen=True, slots=True)
class _Setting:
    option: TyperOption
    value: Any  # of the option's type
    given: _Given


class FlagReader:
    def __init__(self, context: Any) -> None:
        self.wants_help = False
        self._problems: list[str] = []
        self._rejected: set[str] = set()  # the flags on the command line that were unknown, refused or malformed
        self._context = context
        self._options = _options_by_name(context.command)
        self._configs = getattr(context.command.callback, "configs", ())
        self._foreign = FOREIGN_FLAGS if EngineConfig in self._configs else {}
        self._positionals: list[str] = []
        self._settings: dict[str, _Setting] = {}

    def read(self, arguments: list[str]) -> None:
        typed = self._split(arguments)
        overridden = {self._identity(given.name) for given in typed if given.name != "config"}
        from_file = [given for given in self._read_files(typed) if self._identity(given.name) not in overridden]
        for given in from_file + typed:
            try:
                self._take(given)
            except LoadError as error:
                self._problems.append(f"{given.place}{error}")
                if not given.place:
                    self._rejected.add(ALIASES.get(given.name, given.name))
        self._check_configs()

    def raise_problems(self) -> None:
        """Raise one error for all the problems, if there are any.

        A rejected flag on the command line gives exit status 2. If any is one of SGLang's refused flags, the status is
        1, which scripts rely on.
        """
        refused = self._rejected & self._foreign.keys() & _REFUSED_OF_SGLANG
        raise_together(self._problems, UsageError if self._rejected and not refused else LoadError)

    def own_arguments(self) -> list[str]:
        """The command line for Typer to parse: each flag under its main name, without the ignored flags."""
        words = []
        for setting in self._settings.values():
            option = setting.option
            if setting.given.place:
                continue
            if not option.is_flag:
                words.append(f"{option.opts[0]}={setting.given.value}")
            else:
                words += (option.opts if setting.value else option.secondary_opts)[:1]
        return [*words, "--", *self._positionals]

    def file_values(self) -> dict[str, Any]:
        return {name: setting.value for name, setting in self._settings.items() if setting.given.place}

    def _split(self, arguments: list[str]) -> list[_Given]:
        """Pair each flag with its value, and put the positional arguments aside."""
        flags = []
        rest = deque(arguments)
        while rest:
            word = rest.popleft()
            if word == "--":
                self._positionals += rest
                break
            if word in self._context.help_option_names:
                self.wants_help = True
            elif _FLAG.match(word):
                spelling, equals, value = word.partition("=")
                name = _as_name(spelling)
                if equals:
                    flags.append(_Given(name, value))
                else:
                    flags.append(_Given(name, rest.popleft() if rest and self._takes(name, rest[0]) else None))
            else:
                self._positionals.append(word)
        return flags

    def _takes(self, name: str, following: str) -> bool:
        """Whether the next word is this flag's value."""
        if option := self._own_option(name):
            return not option.is_flag
        if name in llama_cpp.FLASH_ATTENTION:
            return following in llama_cpp.FLASH_ATTENTION_VALUES
        foreign = self._foreign.get(ALIASES.get(name, name))
        return foreign is not None and foreign.takes_value

    def _read_files(self, typed: list[_Given]) -> list[_Given]:
        paths = [given.value for given in typed if given.name == "config" and given.value is not None]
        if not paths or "config" not in self._options:
            return []
        if len(paths) > 1:
            self._problems.append("--config takes one file")
        from tercel.cli.config_file import read_config_file  # spares other command lines the import of YAML

        try:
            entries = read_config_file(paths[0])
        except TercelError as error:
            self._problems.append(f"--config: {error}")
            return []
        return [_Given(entry.name, entry.value, f"{paths[0]}, line {entry.line}: ", entry.is_list) for entry in entries]

    def _take(self, given: _Given) -> None:
        """Record a flag's value, or ignore the flag, or raise `LoadError`."""
        name = ALIASES.get(given.name, given.name)
        if given.place and name == "config":
            raise LoadError("a config file cannot name another")
        if option := self._own_option(given.name):
            if not (self.wants_help or is_automatic(given.name, given.value)):
                self._settings[option.name] = _Setting(option, self._convert(option, given), given)
        elif name in self._foreign:
            self._screen(given, self._foreign[name].takes_value)
        elif given.place and "serve" in self._commands_with(name):  # so that one file can serve every command
            logger.warning("%s%s is ignored: it is for `tercel serve`", given.place, as_typed(given.name))
        else:
            raise LoadError(self._describe_unknown(given.name))

    def _convert(self, option: TyperOption, given: _Given) -> Any:
        if option.is_flag:
            return _truth(given) != (as_typed(given.name) in option.secondary_opts)
        if given.value is None:
            raise LoadError(f"{as_typed(given.name)} needs a value")
        if given.is_list and option.name not in _LIST_FLAGS:
            raise LoadError(f"{as_typed(given.name)} takes one value, not a list")
        try:
            return option.process_value(self._context, given.value)
        except typer.BadParameter as error:
            raise LoadError(f"{as_typed(given.name)} {given.value!r}: {error.message}") from None

    def _screen(self, given: _Given, takes_value: bool) -> None:
        """Ignore or refuse a flag of SGLang, vLLM or llama.cpp that Tercel does not have."""
        if takes_value or given.name in llama_cpp.FLASH_ATTENTION:
            screen_foreign_flag(given.name, given.value or "")
        elif _TRUTH.get((given.value or "").lower(), True):
            screen_foreign_flag(given.name, True)
        elif (opposite := f"no_{given.name}") in (*ALIASES, *self._foreign):  # vLLM's `enable-prefix-caching: false`
            self._take(_Given(opposite, None, given.place))

    def _check_configs(self) -> None:
        values = {name: setting.value for name, setting in self._settings.items()}
        for config in self._configs:
            for name, problem in config_problems(config, values):
                if name in self._settings:
                    given = self._settings[name].given
                    problem = given.place + problem + ("" if given.name == name else f" (as {as_typed(given.name)})")
                self._problems.append(problem)

    def _own_option(self, name: str) -> TyperOption | None:
        return self._options.get(name) or self._options.get(ALIASES.get(name, name))

    def _identity(self, name: str) -> str:
        """One name for all spellings of a flag."""
        option = self._own_option(name)
        return option.name if option else ALIASES.get(name, name)

    def _commands_with(self, name: str) -> list[str]:
        commands = self._context.find_root().command.commands
        return [word for word, command in commands.items() if name in _options_by_name(command, with_hidden=False)]

    def _describe_unknown(self, given: str) -> str:
        typed = as_typed(given)
        problem = f"{typed if typed.isprintable() else repr(typed)} is not a flag of `tercel {self._context.info_name}`"
        name = ALIASES.get(given, given)
        if others := self._commands_with(name):
            return f"{problem}; {as_typed(name)} is for " + ", ".join(f"`tercel {other}`" for other in others)
        listed = _options_by_name(self._context.command, with_hidden=False)
        known = {own: own for own in listed} | {alias: own for alias, own in ALIASES.items() if own in listed}
        nearest = difflib.get_close_matches(given, known, n=1, cutoff=0.7)
        return problem + "".join(f"; did you mean {as_typed(known[near])}?" for near in nearest)


def _options_by_name(command: Any, with_hidden: bool = True) -> dict[str, TyperOption]:
    return {
        _as_name(spelling): option
        for option in command.params
        if isinstance(option, TyperOption) and (with_hidden or not option.hidden)
        for spelling in (*option.opts, *option.secondary_opts)
    }


def _as_name(spelling: str) -> str:
    return spelling[2:].replace("-", "_") if spelling.startswith("--") else spelling


def _truth(given: _Given) -> bool:
    """The value of a switch."""
    if given.value is None:
        return True
    if given.value.lower() not in _TRUTH:
        raise LoadError(f"{as_typed(given.name)} takes true, false or no value, not {given.value!r}")
    return _TRUTH[given.value.lower()]
