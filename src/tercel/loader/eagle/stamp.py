"""What `tercel train` adds to a head's config.json: a format version, and which target the head is for."""

import logging
import re
from pathlib import Path

import ml_dtypes
import xxhash

from tercel.core.errors import LoadError
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.source import is_gguf
from tercel.models.tensors import StoredTensor

FORMAT_VERSION = 1
# The tensor that identifies a target. A key projection is small, and any fine-tuning changes it.
_KEY_PROJECTION = re.compile(r"model\.layers\.(\d+)\.self_attn\.(?:k_proj|kv_a_proj_with_mqa)\.weight")


def make_stamp(name: str, target: Checkpoint) -> dict[str, str | int]:
    stamp: dict[str, str | int] = {
        "format_version": FORMAT_VERSION,
        "target": name,
        "target_digest": target_digest(target),
    }
    return stamp | {"target_is_rounded": True} if is_rounded(target) else stamp


def check_stamp(stamp: object, target: Checkpoint, path: Path) -> None:
    """Refuse a head of another format version, or one that was trained for other weights."""
    stamp = stamp if isinstance(stamp, dict) else {}
    version = stamp.get("format_version")
    if version != FORMAT_VERSION:
        raise LoadError(f"{path} has format version {version}, and this Tercel reads version {FORMAT_VERSION}")
    if "target_digest" not in stamp or stamp["target_digest"] == target_digest(target):
        return
    if not (stamp.get("target_is_rounded") or is_rounded(target)):
        raise LoadError(
            f"the head in {path.parent} was made for another target, {stamp.get('target')}, whose weights differ "
            f"from those in {target.path}"
        )
    # Quantisation changes weights more than fine-tuning does, so a quantised copy looks like another model.
    logging.getLogger("tercel").warning(
        "The head in %s was made for %r. It drafts well only if %s is that model in another number format",
        path.parent,
        stamp.get("target"),
        target.path,
    )


def is_rounded(target: Checkpoint) -> bool:
    """Whether the target may be a rounded copy of a model: it is quantised, or it is a GGUF file in float16.

    The converter usually writes float16, which loses the smallest weights of a bfloat16 model.
    """
    keys = _first_key_projection(target)
    return keys.quantised or (keys.dtype == "F16" and is_gguf(target.path))


def target_digest(target: Checkpoint) -> str:
    """Hash the first key projection. It is rounded to bfloat16 first, so that a wider format gives the same digest."""
    return xxhash.xxh3_64_hexdigest(_first_key_projection(target).read().astype(ml_dtypes.bfloat16).tobytes())


def _first_key_projection(target: Checkpoint) -> StoredTensor:
    names = {int(match[1]): match[0] for match in filter(None, map(_KEY_PROJECTION.fullmatch, target.tensors))}
    if not names:
        raise LoadError(f"the tensor model.layers.0.self_attn.k_proj.weight is missing from {target.path}")
    return target.tensors[names[min(names)]]
