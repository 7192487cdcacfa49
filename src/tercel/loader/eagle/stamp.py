"""What `tercel train` adds to a head's config.json: a format version, and which target the head is for."""

from pathlib import Path
from typing import Any

import ml_dtypes
import xxhash

from tercel.core.errors import LoadError
from tercel.loader.checkpoint import Checkpoint

FORMAT_VERSION = 1
# Small, and changed by any fine-tuning. A model has one of them.
_WITNESSES = "model.layers.0.self_attn.k_proj.weight", "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"


def make_stamp(name: str, target: Checkpoint) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "target": name, "target_digest": _digest(target)}


def check_stamp(stamp: Any, target: Checkpoint, path: Path) -> None:
    version = stamp.get("format_version") if isinstance(stamp, dict) else None
    if version != FORMAT_VERSION:
        raise LoadError(f"{path} has format version {version}, and this Tercel reads version {FORMAT_VERSION}")
    if "target_digest" in stamp and stamp["target_digest"] != _digest(target):
        raise LoadError(
            f"the head in {path.parent} was made for another target, {stamp.get('target')}, whose weights differ "
            f"from those in {target.folder}"
        )


def _digest(target: Checkpoint) -> str:
    """Rounded, so that the same weights saved in a wider format have the same digest."""
    witness = next((target.tensors[name] for name in _WITNESSES if name in target.tensors), None)
    if witness is None:
        raise LoadError(f"the tensor {_WITNESSES[0]} is missing from {target.folder}")
    return xxhash.xxh3_64_hexdigest(witness.read().astype(ml_dtypes.bfloat16).tobytes())
