"""Stands in for a GPU and its graphs, while the kernels run in Triton's interpreter."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from tercel.backends.cuda.device import Gpu
from tercel.drafting.costs import CostCurve
from tercel.runner.graph import startup

_READS_BACK = {"numpy", "tolist", "item", "cpu", "__array__", "__bool__", "__int__", "__float__", "__index__"}
# These wait for a value, or for a shape that depends on one, or bring one from the host.
_WAITING_OPS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "lift_fresh"}
_INDEXING_OPS = {"index", "index_put_"}  # they wait if an index is a mask


class CaptureError(AssertionError):
    """On a GPU this would have failed to capture, or have replayed something else."""


class Interpreter(Gpu):
    place = torch.device("cpu")
    interpreted = True

    def __init__(self):
        self.name = "interpreter"
        self.shared_memory = 227 << 10
        self.count = 2

    def upload(self, array, into=None):
        return torch.tensor(array) if into is None else into.copy_(torch.from_numpy(array))

    def download(self, x):
        return x.clone().numpy

    def timed(self, region):
        """Run the region. Every graph takes the same time, so that the planner's choices repeat from run to run."""
        region()
        return lambda: 1e-3

    def cold_seconds(self, region):
        return self.timed(region)()

    def capture(self, regions):
        return list(map(Rehearsal, regions))

    def release_cache(self):
        pass

    def free_memory(self):
        return 1 << 28


def _skip(*args, **options):
    pass


def dot_in_order(a, b, total):
    """Return total + a @ b, adding one term after another as a GPU does. BLAS orders a row's sum by its position."""
    total = total.copy()
    a = a.astype(total.dtype)
    b = b.astype(total.dtype)
    used = a.any(0) | b.any(1)  # the other terms are padding, which adds 0
    for index in np.flatnonzero(used):
        total += a[:, index, None] * b[index]
    return total


@contextmanager
def no_kernels():
    """Skip every launch, for code that only warms up and would take minutes in the interpreter."""
    with mock.patch.object(interpreter.GridExecutor, "__call__", _skip), _IndexingAtZero():
        yield


class _IndexingAtZero(TorchDispatchMode):
    """The indices that a skipped kernel would have written are garbage."""

    def __torch_dispatch__(self, op, types, args=(), options=None):
        if op.overloadpacket.__name__ in _INDEXING_OPS:
            args = (args[0], [index if index is None else torch.zeros_like(index) for index in args[1]], *args[2:])
        return op(*args, **options or {})


@contextmanager
def interpreting():
    """Give engines an `Interpreter` for a GPU. This also mends three faults of Triton's, and speeds it up."""
    patch_language = interpreter._patch_lang
    splat = interpreter.InterpreterBuilder.create_splat
    patched = set()

    def patch_once(function):  # Triton would patch its language again at every call
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
            tl.tensor.__index__ = lambda self: self.handle.data.item()  # Triton 3.6's fails under NumPy 2.4
        return interpreter._LangPatchScope()

    def splat_booleans(builder, kind, value):  # Triton gives a comparison its operands' type
        return splat(
            builder, kind, interpreter.TensorHandle(value.data, tl.int1) if value.data.dtype == bool else value
        )

    def dot(builder, a, b, total, *options):
        return interpreter.TensorHandle(dot_in_order(a.data, b.data, total.data), total.dtype.scalar)

    def build(models, backend):
        with no_kernels():
            return build_runner(models, backend)

    build_runner = startup._build_runner
    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.InterpreterBuilder, "create_splat", splat_booleans),
        mock.patch.object(interpreter.InterpreterBuilder, "create_dot", dot),
        mock.patch.multiple(
            startup, Gpu=Interpreter, _build_runner=build, _TIMED_RUNS=1, check_device=_skip, check_rounds=_skip
        ),
        # The start-up checks take too long for every test. test_self_check.py runs them.
        mock.patch("tercel.runner.graph.support.check_kernels", _skip),
        mock.patch("tercel.engine.ranks._check_gpu", _skip),
        mock.patch("tercel.backends.cuda.device.Gpu", Interpreter),
        mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parents[2])),
        mock.patch("tercel.drafting.assembly.measure_costs", return_value=CostCurve({1: 1.0})),
    ):
        yield Interpreter()


class Rehearsal:
    """Stands in for a graph, which replays the launches that it saw. So a region must repeat them exactly."""

    def __init__(self, region):
        self._region = region
        self.replays = 0
        with no_kernels():
            self._captured = _Trace().of(region)

    def __call__(self):
        self.replays += 1
        for captured, now in zip(self._captured, _Trace().of(self._region), strict=True):
            if captured != now:
                raise CaptureError(f"the graph holds {captured}, but the region now does {now}")


class _Trace(TorchDispatchMode):
    def of(self, region):
        self._calls = []
        self._scratch = {}
        launch = interpreter.GridExecutor.__call__

        def watched(executor, *args, **options):
            self._note((executor.fn.__name__, executor.grid), args, options)
            with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
                launch(executor, *args, **options)

        def refuse(*args):
            raise CaptureError("a copy between the host and the device")

        with (
            mock.patch.object(interpreter.GridExecutor, "__call__", watched),
            mock.patch.multiple(Interpreter, upload=refuse, download=refuse, copy_in=refuse),
            _NoReadingBack(),
            self,
        ):
            region()
        return [*self._calls, "the end"]

    def __torch_dispatch__(self, op, types, args=(), options=None):
        name = op.overloadpacket.__name__
        has_mask = name in _INDEXING_OPS and any(index is not None and index.dtype == torch.bool for index in args[1])
        if name in _WAITING_OPS or has_mask:
            raise CaptureError(f"{op} waits for the host or the device")
        inputs = self._note(str(op), args, options or {})
        result = op(*args, **options or {})
        for tensor in tree_leaves(result):
            address = tensor.untyped_storage().data_ptr()
            if address not in inputs:
                self._scratch[address] = len(self._scratch), tensor  # kept, so that its address is not used again
                if "empty" in str(op):  # as on a GPU, new memory holds whatever was there
                    tensor.fill_(torch.nan if tensor.is_floating_point() else 0x7F7F7F7F)
        return result

    def _note(self, name, args, options):
        leaves = []
        addresses = set()
        with torch._C.DisableTorchFunction():
            for leaf in tree_leaves((args, options)):
                if isinstance(leaf, torch.Tensor):
                    address = leaf.untyped_storage().data_ptr()
                    addresses.add(address)
                    where = f"scratch {self._scratch[address][0]}" if address in self._scratch else hex(address)
                    leaf = (where, leaf.storage_offset(), tuple(leaf.shape), leaf.stride(), leaf.dtype)
                leaves.append(leaf)
        self._calls.append((name, leaves))
        return addresses


class _NoReadingBack(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), options=None):
        if function.__name__ in _READS_BACK:
            raise CaptureError(f"{function.__name__} waits for the device")
        return function(*args, **options or {})


if __name__ == "__main__":  # the process of a further rank
    from tercel.engine.ranks import run_rank

    with interpreting():
        run_rank()
