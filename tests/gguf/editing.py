"""Changes GGUF files, for what the converter no longer writes, and for what it never would."""

import numpy as np
from gguf import GGUFValueType, GGUFWriter

from tercel.loader.gguf.header import read_header
from tercel.loader.gguf.reading import stored


def read_file(gguf):
    header = read_header(gguf)
    return header.metadata, {name: stored(info).read() for name, info in header.tensors.items()}


def write_file(gguf, metadata, tensors):
    """Write with the `gguf` package. A key or a tensor that is None is left out."""
    writer = GGUFWriter(gguf, "")
    writer.kv_data[0].clear()
    for key, value in metadata.items():
        if type(value) is int:
            writer.add_key_value(key, value, GGUFValueType.INT64)
        elif value is not None:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is not None:
            writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return gguf


def edited(gguf, copy, metadata=(), tensors=()):
    old_metadata, old_tensors = read_file(gguf)
    return write_file(copy, old_metadata | dict(metadata), old_tensors | dict(tensors))
