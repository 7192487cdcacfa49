"""Looks up tensors by name, for the readers that join several stored tensors into one."""

from tercel.core.errors import LoadError
from tercel.models.tensors import StoredTensor, Tensors


def owners(tensors: Tensors, suffix: str) -> list[str]:
    """What stands before `suffix` in each name that ends with it."""
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def pop_tensor(tensors: Tensors, name: str) -> StoredTensor:
    """Take a tensor out of `tensors`, or raise if it is missing."""
    if name not in tensors:
        raise LoadError(f"the tensor {name} is missing")
    return tensors.pop(name)
