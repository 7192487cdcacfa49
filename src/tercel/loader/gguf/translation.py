"""What a file of `families/` provides for each of its GGUF architectures."""

from collections.abc import Callable
from dataclasses import dataclass

from tercel.loader.gguf.file import GgufFile
from tercel.loader.gguf.tensors import Infos, renamed
from tercel.models.settings import Settings
from tercel.models.tensors import Tensors


@dataclass(frozen=True, slots=True)
class Translation:
    """Undoes what llama.cpp's converter did."""

    settings: Callable[[GgufFile], Settings]  # makes a config.json
    tensors: Callable[[Infos, Settings], Tensors] = lambda infos, settings: renamed(infos)  # in place of `map_tensors`
