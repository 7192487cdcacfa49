"""Brings a GGUF file's tensors to the names and the shapes that layers use. Nothing is read yet."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tercel.backends.base import StoredArray
from tercel.core.errors import LoadError
from tercel.loader.gguf.file import MAX_WIDTH
from tercel.loader.gguf.header import TensorInfo
from tercel.loader.gguf.reading import stored
from tercel.loader.gguf.settings import ROPE_FACTORS
from tercel.models.tensors import StoredTensor, Tensors

Infos: TypeAlias = dict[str, TensorInfo]
# Maps GGUF's tensor names to ours. Both leave out `blk.N.` or `model.layers.N.`, and an entry without `.weight` or
# `.bias` covers both. A name with {} is a stack of experts, and None drops the tensor.
Names: TypeAlias = Mapping[str, str | None]

USUAL_NAMES: Names = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    ROPE_FACTORS: None,
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps.weight": "mlp.experts.{}.gate_proj.weight",
    "ffn_up_exps.weight": "mlp.experts.{}.up_proj.weight",
    "ffn_down_exps.weight": "mlp.experts.{}.down_proj.weight",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "nextn.eh_proj": "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.shared_head_norm": "shared_head.norm",
    "nextn.embed_tokens": None,  # these two are copies of the target's
    "nextn.shared_head_head": None,
}
_NAME = re.compile(r"(?:blk\.([0-9]+)\.)?(.*?)(\.weight|\.bias)?")
_FUSED_EXPERTS = "ffn_gate_up_exps.weight"
_MAX_TENSORS = 1 << 18  # once the stacks are cut up; DeepSeek-V3 has 46,000


def renamed(infos: Infos, names: Names | None = None) -> Tensors:
    """Rename the tensors by a family's own `names` and the usual ones, with a matrix for each expert."""
    names = {**USUAL_NAMES, **(names or {})}
    tensors: Tensors = {}
    for name, info in unfuse_attention(infos).items():
        for new_name, part in _parts(name, info, names).items():
            if new_name in tensors:
                raise LoadError(f"the tensor {name} is also there under another name")
            tensors[new_name] = stored(part)
        if len(tensors) > _MAX_TENSORS:
            raise LoadError(f"it has more than {_MAX_TENSORS} matrices")
    return tensors


def cut(infos: Infos, fused: str, sizes: Callable[[str, int], Mapping[str, int] | None]) -> Infos:
    """Cut every layer's tensor called `fused` into runs of rows, each of which is then read alone.

    `sizes(layer, rows)` names the runs and counts their rows, or is None to leave that layer's tensor whole.
    """
    kept: Infos = {}
    runs: Infos = {}
    for name, info in infos.items():
        layer, found, kind = name.rpartition(f".{fused}.")
        parts = sizes(layer, info.shape[0]) if found else None
        if parts is None:
            kept[name] = info
            continue
        if sum(parts.values()) != info.shape[0] or min(parts.values()) < 1:
            raise misshapen(name, info.shape)
        for part, run in zip(parts, _runs(info, list(parts.values())), strict=True):
            runs[f"{layer}.{part}.{kind}"] = run
    if twice := kept.keys() & runs.keys():
        raise LoadError(f"the tensor {min(twice)} is stored both alone and as a part of {fused}")
    return kept | runs


def unfuse_attention(infos: Infos, rows_per_query: int = 1) -> Infos:
    """Cut `attn_qkv` in the layers that have attention."""

    def sizes(layer: str, rows: int) -> dict[str, int] | None:
        output = infos.get(f"{layer}.attn_output.weight")
        if output is None:
            return None
        queries = rows_per_query * output.shape[-1]
        return {"attn_q": queries, "attn_k": (rows - queries) // 2, "attn_v": (rows - queries) // 2}

    return cut(infos, "attn_qkv", sizes)


def swapped(shape: tuple[int, ...], first: int, second: int) -> list[int]:
    """The permutation of rows that reshapes them to `shape`, swaps two of its axes, and flattens them again."""
    if math.prod(shape) > MAX_WIDTH:
        raise LoadError(f"its metadata describes a matrix of {math.prod(shape)} rows")
    order: list[int] = np.arange(math.prod(shape)).reshape(shape).swapaxes(first, second).ravel().tolist()
    return order


def reordered(tensors: Tensors, order: Sequence[int], *suffixes: str, axis: int = 0) -> Tensors:
    """Put the rows, or the columns, of the tensors whose names end in any of the suffixes in that order."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(suffixes):
            if (tensor.shape[1:] if axis else tensor.shape[:1]) != (len(order),):
                raise misshapen(name, tensor.shape)
            result[name] = tensor.columns(order) if axis else tensor.rows(order)
    return result


def computed(shape: tuple[int, ...], compute: Callable[..., StoredArray], *sources: StoredTensor) -> StoredTensor:
    """A tensor whose values `compute` makes from those of the sources. Quantised sources are widened for that."""
    quantised = next((source.dtype for source in sources if source.quantised), None)
    alike = len({source.dtype for source in sources}) == 1

    def read() -> StoredArray:
        arrays = [source.read() if alike else source.read().astype(np.float32) for source in sources]
        return np.ascontiguousarray(compute(*arrays)).reshape(shape)

    return StoredTensor(shape, quantised or (sources[0].dtype if alike else "F32"), read, quantised=bool(quantised))


def _parts(name: str, info: TensorInfo, names: Names) -> Infos:
    match = _NAME.fullmatch(name)
    assert match
    layer, stem, kind = match.groups("")
    prefix = f"model.layers.{layer}." if layer else ""
    if stem + kind == _FUSED_EXPERTS:
        halves = [_runs(matrix, [matrix.shape[0] // 2] * 2) for matrix in _matrices(name, info, row_multiple=2)]
        return {
            f"{prefix}mlp.experts.{index}.{part}_proj.weight": half
            for index, pair in enumerate(halves)
            for part, half in zip(("gate", "up"), pair, strict=True)
        }
    if stem + kind in names:
        stem, kind = stem + kind, ""
    if stem not in names:
        raise LoadError(f"it has the unknown tensor {name}")
    new_name = names[stem]
    if new_name is None:
        return {}
    if "{}" in new_name:
        return {prefix + new_name.format(index): matrix for index, matrix in enumerate(_matrices(name, info))}
    return {prefix + new_name + kind: info}


def _matrices(name: str, stack: TensorInfo, row_multiple: int = 1) -> list[TensorInfo]:
    if len(stack.shape) != 3 or stack.shape[0] > _MAX_TENSORS or stack.shape[1] % row_multiple:
        raise misshapen(name, stack.shape)
    return [replace(run, shape=stack.shape[1:]) for run in _runs(stack, [1] * stack.shape[0])]


def _runs(info: TensorInfo, sizes: Sequence[int]) -> list[TensorInfo]:
    """Cut a tensor along its first axis."""
    runs = []
    offset = info.offset
    for size in sizes:
        runs.append(replace(info, shape=(size, *info.shape[1:]), offset=offset))
        offset = runs[-1].end
    return runs


def misshapen(name: str, shape: tuple[int, ...]) -> LoadError:
    return LoadError(f"the tensor {name} has the shape {list(shape)}, which does not fit the metadata")
