"""Detects a hung engine process, without mistaking a long step for a hang."""

import asyncio
import contextlib

import psutil

from tercel.core.messages import Command
from tercel.engine.process import EngineProcess

_TICK_SECONDS = 0.25
_LONGEST_STEP_SECONDS = 3600  # a step that computes for longer is taken for an endless loop
_LEAST_CORE_SHARE = 0.05  # of one core; background threads use less than this while the engine waits
_CPU_CLOCK_ERROR = 0.025  # user and system time are each counted in hundredths of a second


class Watchdog:
    """Counts the seconds since the engine last showed life, by sending an update or by computing.

    It counts ticks and reads no clock, so that a machine that wakes from sleep does not kill its engine.
    """

    def __init__(self, process: EngineProcess, device: str) -> None:
        self.stalled_seconds = 0.0
        self._process = process
        self._has_answered = True
        # A process that waits for a GPU spins, so its CPU time proves nothing.
        self._ranks = [] if device == "cuda" else _with_descendants(process.child.pid)
        self._cpu_seconds_at_last_life = self._cpu_seconds()

    def note_update(self) -> None:
        self._has_answered = True
        self.stalled_seconds = 0.0

    async def wait_for_hang(self, limit: float) -> None:
        tick = min(limit / 8, _TICK_SECONDS)
        step_seconds = 0.0
        while self.stalled_seconds <= limit:
            if self._has_answered:
                self._has_answered = False
                step_seconds = 0.0
                self._process.send(Command())  # an idle engine sends an update only in reply to a command
            await asyncio.sleep(tick)
            step_seconds += tick
            cpu_seconds = self._cpu_seconds()
            if self._has_answered or (step_seconds < _LONGEST_STEP_SECONDS and self._has_computed(cpu_seconds)):
                self.stalled_seconds = 0.0
                self._cpu_seconds_at_last_life |= cpu_seconds
            else:
                self.stalled_seconds += tick

    def _has_computed(self, cpu_seconds: dict[int, float]) -> bool:
        """Whether any rank has computed since the last sign of life. One is enough: the others may wait for it."""
        least = _CPU_CLOCK_ERROR + _LEAST_CORE_SHARE * self.stalled_seconds
        before = self._cpu_seconds_at_last_life
        return any(seconds - before.get(pid, seconds) > least for pid, seconds in cpu_seconds.items())

    def _cpu_seconds(self) -> dict[int, float]:
        seconds = {}
        for rank in self._ranks:
            with contextlib.suppress(psutil.Error, OSError):  # it has ended, or we are out of files
                times = rank.cpu_times()
                seconds[rank.pid] = times.user + times.system
        return seconds


def _with_descendants(pid: int) -> list[psutil.Process]:
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []
