"""A model's GGUF file, or all its parts, with checked access to the values that describe the model."""

import math
from pathlib import Path
from typing import Any

from tercel.core.errors import LoadError
from tercel.loader.gguf.header import MAX_ENTRIES, Header, TensorInfo, read_header
from tercel.loader.gguf.parts import find_parts
from tercel.loader.gguf.reading import is_readable, stored

# Limits far above any published model's values, so that a damaged value cannot make a huge list or array.
MAX_COUNT = 1 << 12  # of layers, heads, experts, and the dimensions of a head
MAX_WIDTH = 1 << 20  # of a layer
MAX_TOKENS = 1 << 26


class GgufFile:
    """The metadata and the tensor list of all of a model's parts.

    Methods take a key without its architecture prefix: `block_count` for `llama.block_count`. Those that check a value
    raise if the key is missing and has no default.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        parts = find_parts(path)
        first = read_header(parts[0])
        self.metadata = first.metadata
        self.tensors: dict[str, TensorInfo] = {}
        for index, part in enumerate(parts):
            self._add_part(read_header(part) if index else first, part, index, len(parts))
        if len(parts) > 1 and self.metadata.get("split.tensors.count") != len(self.tensors):
            raise self.error("its parts do not hold as many tensors as the first one counts")
        self.architecture = str(self.metadata.get("general.architecture"))

    def error(self, reason: str) -> LoadError:
        return LoadError(f"{self.path}: {reason}")

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_COUNT) -> int:
        return self._integer(key, self.get(key, default), least, most)

    def count(self, key: str, most: int = MAX_COUNT) -> int:
        """Read an integer that is 0 if it is missing."""
        return self.size(key, 0, least=0, most=most)

    def for_each_layer(self, key: str, layers: int, *, least: int = 1, most: int = MAX_COUNT) -> list[int]:
        """Read integers or flags, which a file has either once, or for each layer."""
        value = self.get(key)
        values = value[:layers] if isinstance(value, list) else [value] * layers
        if len(values) < layers:
            raise self._wrong(key, value, f"a list of {layers} values")
        return [self._integer(key, entry, least, most) for entry in values]

    def number(self, key: str, default: float | None = None) -> float:
        """Read a positive number. As in llama.cpp, 0 stands for the default."""
        value = self.get(key) or default
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self._wrong(key, value, "a positive number")
        return float(value)

    def only(self, key: str, *supported: object) -> None:
        """Refuse any value but the supported ones. A missing key is accepted."""
        if self.get(key, supported[0]) not in supported:
            raise self.error(f"{self.architecture}.{key} {self.get(key)!r:.60} is not supported")

    def has(self, suffix: str) -> bool:
        """Whether any layer has a tensor such as attn_q.bias."""
        return any(name.endswith(f".{suffix}") for name in self.tensors)

    def factors(self, name: str) -> list[float]:
        """Read a short 1-D tensor that belongs in the config, such as RoPE's factors."""
        tensor = self.tensor(name)
        if len(tensor.shape) > 1 or tensor.shape[0] > MAX_COUNT:
            raise self.error(f"the tensor {name} cannot have the shape {list(tensor.shape)}")
        return [float(value) for value in stored(tensor).read()]

    def tensor(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise self.error(f"the tensor {name} is missing")
        return self.tensors[name]

    def _integer(self, key: str, value: object, least: int, most: int) -> int:
        if not isinstance(value, int) or not least <= value <= most:
            raise self._wrong(key, value, f"an integer from {least} to {most}")
        return int(value)

    def _wrong(self, key: str, value: object, wanted: str) -> LoadError:
        problem = "is missing" if value is None else f"must be {wanted}, not {value!r:.60}"
        return self.error(f"{self.architecture}.{key} {problem}")

    def _add_part(self, header: Header, part: Path, index: int, total: int) -> None:
        place = (header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1)
        if place != (index, total):
            raise LoadError(
                f"{part} is not the part that its name says: a split model's files must keep their names, "
                "which end as in -00001-of-00003.gguf"
            )
        for name, tensor in header.tensors.items():
            if name in self.tensors:
                raise self.error(f"two of its parts hold the tensor {name}")
            if not is_readable(tensor):
                raise self.error(f"the tensor {name} has the type {tensor.type.name}, which is not supported")
        self.tensors |= header.tensors
        if len(self.tensors) > MAX_ENTRIES:
            raise self.error(f"its parts hold more than {MAX_ENTRIES} tensors")
