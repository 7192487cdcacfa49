"""The messages between an engine loop and whoever drives it: a thread, another process, or rank 0."""

from dataclasses import dataclass, field

from tercel.core.output import Delta, Load
from tercel.core.request import Request


@dataclass(slots=True)
class Command:
    """What the loop is to do before its next step. An empty command only asks for an `Update`."""

    add: list[Request] = field(default_factory=list)
    abort: list[str] = field(default_factory=list)
    flush_cache: bool = False
    stop: bool = False


@dataclass(slots=True)
class Update:
    """What the loop sends after every step."""

    load: Load
    deltas: list[Delta]
    flushed: list[bool]  # the outcome of each `flush_cache` command since the last update, in order
