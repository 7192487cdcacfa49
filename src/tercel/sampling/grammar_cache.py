"""Compiles each grammar once, for all the requests that want it now or soon after."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeAlias
from weakref import WeakValueDictionary

from tercel.core.deadline import Deadline
from tercel.core.request import GrammarSpec, Request
from tercel.sampling.grammar import GrammarCompiler, compile_deadline
from tercel.sampling.grammar_state import CompiledGrammar

_COMPILED_AT_ONCE = 8
_KEPT_GRAMMARS = 64
# A limit on the kept grammars' total compile time. That stands in for their memory, which llguidance does not report.
_KEPT_SECONDS = 2.0

_Key: TypeAlias = tuple[str, str, str]


@dataclass(eq=False, slots=True)
class Compilation:
    key: _Key
    grammar: Future[CompiledGrammar]
    deadline: Deadline
    thread: ThreadPoolExecutor | None = None  # keeps the thread alive, since the cache refers to it only weakly
    users: int = 0


class GrammarCache:
    """Compiles grammars on other threads, and keeps the recently used ones. Only one thread may call it.

    A reply's timing reveals a cache hit, so requests with different `cache_salt`s share no grammar.
    """

    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._slots = threading.Semaphore(_COMPILED_AT_ONCE)
        # One thread for each API call, so that a call with a thousand grammars takes only one of the slots.
        self._threads = WeakValueDictionary[str, ThreadPoolExecutor]()
        self._in_use: dict[_Key, Compilation] = {}
        self._kept: OrderedDict[_Key, Compilation] = OrderedDict()  # the least recently used first

    def acquire(self, request: Request) -> Compilation:
        spec = request.sampling.grammar
        assert spec is not None
        key = (spec.kind, spec.source, request.cache_salt)
        compilation = self._in_use.get(key) or self._kept.pop(key, None)
        if compilation is None:
            deadline = compile_deadline()
            thread = self._threads.setdefault(request.call or request.rid, ThreadPoolExecutor(1, "grammar"))
            compilation = Compilation(key, thread.submit(self._compile, spec, deadline), deadline, thread)
        compilation.users += 1
        self._in_use[key] = compilation
        return compilation

    def release(self, compilation: Compilation) -> None:
        """Remove one user. After the last, an unfinished compilation is cancelled, and a finished one may be kept."""
        compilation.users -= 1
        if compilation.users:
            return
        del self._in_use[compilation.key]
        compilation.thread = None
        if not compilation.grammar.done():
            compilation.grammar.cancel()
            compilation.deadline.expire()
        elif not compilation.grammar.exception() and _seconds(compilation) <= _KEPT_SECONDS:
            self._kept[compilation.key] = compilation
            while len(self._kept) > _KEPT_GRAMMARS or sum(map(_seconds, self._kept.values())) > _KEPT_SECONDS:
                self._kept.popitem(last=False)

    def _compile(self, spec: GrammarSpec, deadline: Deadline) -> CompiledGrammar:
        with self._slots:
            return self._compiler.compile_shared(spec, deadline)


def _seconds(compilation: Compilation) -> float:
    return compilation.grammar.result().seconds
