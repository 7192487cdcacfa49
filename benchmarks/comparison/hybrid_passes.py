"""Times a hybrid's passes in this process, and splits each into attention, state work and the rest."""

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from tercel.backends.base import Backend
from tercel.core.config import EngineConfig
from tercel.core.step import Span, StateSlots, Step
from tercel.layers.delta_net import GatedDeltaNet
from tercel.loader.placement import Placement
from tercel.loader.target import TargetSource
from tercel.models.executor import Executor

_PAGE_SIZE = 16
_CHUNK = 512


class Split(NamedTuple):
    """The seconds of one pass and its commit."""

    attention: float  # the full-attention layers' `attend` calls
    delta_net: float  # the recurrent layers' `delta_net` calls
    commit: float  # the replay of the accepted path, and the few moves of its KV
    rest: float  # the matrices, the LM head included, and the host

    @classmethod
    def median(cls, splits: Sequence["Split"]) -> "Split":
        return cls(*map(statistics.median, zip(*splits, strict=True)))


class TimedModel:
    """A model in int8, with a stopwatch on the kernel of each mixer."""

    def __init__(self, folder: Path, backend: Backend) -> None:
        config = EngineConfig(str(folder), quantization="int8")
        self.model = TargetSource(config, Placement(backend), progress=False).load().model
        self.seconds = {"attention": 0.0, "delta_net": 0.0}
        for mixer in (layer.mixer for layer in self.model.layers):
            if isinstance(mixer, GatedDeltaNet):
                mixer.recurrent = SimpleNamespace(delta_net=self._timed("delta_net", mixer.recurrent.delta_net))
            else:
                mixer.attend = self._timed("attention", mixer.attend)

    def _timed(self, part: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = kernel(*arguments)
            self.seconds[part] += time.perf_counter() - started
            return result

        return timed


class Text:
    """One request with a cache of its own. It has read `prompt`, and has room for `more` tokens."""

    def __init__(self, timed: TimedModel, prompt: Sequence[int], more: int) -> None:
        self._timed = timed
        self._pages = (len(prompt) + more) // _PAGE_SIZE + 1
        self._executor = Executor.alone(timed.model, self._pages, _PAGE_SIZE)
        self._length = 0
        for first in range(0, len(prompt), _CHUNK):
            self.step(prompt[first : first + _CHUNK])

    def step(self, tokens: Sequence[int], parents: Sequence[int] = (), path: Sequence[int] = ()) -> Split:
        """Read a run and a tree, compute the logits of the root and of every node, and accept `path`."""
        executor = self._executor
        groups = executor.store.shape.groups
        states = {index: StateSlots(live=0) for index, group in enumerate(groups) if group.recurrent}
        run = len(tokens) - len(parents)
        tables = [range(self._pages)] * len(groups)
        span = Span(tables, self._pages * _PAGE_SIZE, self._length, run, tokens, parents, states)
        kernels = self._timed.seconds
        kernels.update(attention=0.0, delta_net=0.0)
        started = time.perf_counter()
        executor.model.logits(executor.forward(Step([span], range(run - 1, len(tokens)))).hidden)
        passed = time.perf_counter()
        executor.commit([span], [path])
        commit = time.perf_counter() - passed
        self._length += run + len(path)
        return Split(**kernels, commit=commit, rest=passed - started - sum(kernels.values()))
