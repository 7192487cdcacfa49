"""The tensors of a checkpoint, under the names that layers use. Each is read only when it is asked for."""

import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import Self

from tercel.core.errors import LoadError
from tercel.loader.config import read_config
from tercel.loader.experts import respell_experts, unstack_experts
from tercel.loader.folders import read_json, weight_files
from tercel.loader.formats import list_tensors
from tercel.loader.gguf.parts import find_parts
from tercel.loader.quantised.methods import join_quantised
from tercel.loader.source import is_gguf
from tercel.models.registry import find_architecture
from tercel.models.tensors import StoredTensor, Tensors, respell, without

# A multimodal checkpoint of any family is read as its text model alone.
_TEXT_MODEL = {
    # Some releases of transformers 5 repeat the prefix when they save a fine-tuned model.
    "model.language_model.language_model.language_model.": "model.",
    "model.language_model.language_model.": "model.",
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}
_ROOTS = ("", "model.", "model.language_model.")  # the prefixes under which the other modalities are stored
_OTHER_MODALITIES = (
    "vision_tower",
    "audio_tower",
    "embed_vision",
    "embed_audio",
    "vision_embedder",
    "visual",
    "multi_modal_projector",
)
_HEAD_MARK = "fc.weight"  # every EAGLE head has it


class Checkpoint:
    # Set on a tensor-parallel shard: the whole checkpoint, and the original name of each tensor that was sharded.
    cut_from: "tuple[Checkpoint, dict[str, str]] | None" = None

    def __init__(self, path: Path) -> None:
        self.path = path  # a folder, or a GGUF file, whose text files are in `metadata_folder`
        if is_gguf(path):
            from tercel.loader.gguf.model import model_tensors  # only such a file needs the `gguf` package

            self.files = find_parts(path)
            self.tensors = model_tensors(path)
        else:
            self.files = weight_files(path)
            self.tensors = _folder_tensors(path, self.files)

    @property
    def elements(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    @property
    def whole(self) -> "Checkpoint":
        return self.cut_from[0] if self.cut_from else self

    def whole_name(self, name: str) -> str:
        return self.cut_from[1].get(name, name) if self.cut_from else name

    def rename(self, rule: Callable[[str], str]) -> None:
        """Give each tensor the name that `rule` makes of its present one."""
        renamed = {rule(name): tensor for name, tensor in self.tensors.items()}
        if len(renamed) < len(self.tensors):
            raise LoadError(f"{self.path} holds the same tensor under two names")
        self.tensors = renamed

    def with_tensors(self, tensors: Tensors) -> Self:
        """A checkpoint over the same files that lists these tensors."""
        other = copy.copy(self)
        other.tensors = tensors
        return other

    def split_off(self, belongs: Callable[[str], bool]) -> Self:
        """Move some tensors into a checkpoint of their own."""
        return self.with_tensors({name: self.tensors.pop(name) for name in list(self.tensors) if belongs(name)})

    def find(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        """Return a tensor, or raise if it is missing or has another shape."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise LoadError(f"the tensor {name} is missing from {self.path}")
        if tensor.shape != shape:
            raise LoadError(f"the tensor {name} in {self.path} has shape {list(tensor.shape)}, not {list(shape)}")
        return tensor


def _folder_tensors(folder: Path, files: list[Path]) -> Tensors:
    if not files:
        raise LoadError(f"{folder} has no weights: model.safetensors is missing")
    tensors: Tensors = {}
    for file in files:
        listed = list_tensors(file)
        repeated = listed.keys() & tensors.keys()
        if repeated and not any(folder.glob("*.index.json")):
            raise LoadError(f"{min(repeated)} is in {file.name} and another file: keep one model's weights in {folder}")
        tensors |= listed
    path = folder / "config.json"
    config = read_json(path)
    tensors = without(tensors, *(f"{root}{part}." for root in _ROOTS for part in _OTHER_MODALITIES))
    tensors = join_quantised(tensors, config, path)
    tensors = respell_experts(respell(tensors, _TEXT_MODEL))
    # A draft head's config may name its target's architecture, but the head's tensors are not of that family.
    is_head = _HEAD_MARK in tensors or f"model.{_HEAD_MARK}" in tensors
    architecture = None if is_head else find_architecture(config)
    if architecture and architecture.family.map_tensors:
        tensors = architecture.family.map_tensors(tensors, read_config(folder))
    return unstack_experts(tensors)
