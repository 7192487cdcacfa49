"""Where `tercel train` keeps heads, so that a later start finds them by the target's weights.

A head's folder is `heads-v1/NORMS/NUMBER-FORM`. NORMS is a digest of three norms' weights, which quantisation leaves as
they are. FORM is the target's digest, which tells apart models with the same norms, or `rounded` for a quantised copy.
NUMBER counts the runs, so that none overwrites another.
"""

import os
import re
from pathlib import Path

import ml_dtypes
import xxhash

from tercel.loader.checkpoint import Checkpoint
from tercel.loader.eagle.stamp import is_rounded, target_digest

FORMAT_VERSION = 1
_NORMS = ("model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm", "model.norm")
_ROUNDED = "rounded"  # the form of every quantised file
_RUN = re.compile(r"(?P<number>\d+)-(?P<form>\w+)")


def trained_heads(target: Checkpoint) -> list[Path]:
    """The finished heads that suit the target, newest first."""
    runs = _runs(_family_folder(target))
    if not runs:
        return []
    own = _form(target)
    suitable = [folder for _, form, folder in runs if form == own or _ROUNDED in (form, own)]
    return [folder for folder in suitable if _is_finished(folder)]


def folder_for_training(target: Checkpoint) -> Path:
    """The folder of the target's interrupted run, or else a new one."""
    family = _family_folder(target)
    runs = _runs(family)
    own = _form(target)
    for _, form, folder in runs:
        if form == own and os.path.isdir(folder / "unfinished") and not _is_finished(folder):
            return folder
    return family / f"{1 + max((number for number, _, _ in runs), default=0)}-{own}"


def _family_folder(target: Checkpoint) -> Path:
    digest = xxhash.xxh3_64()
    for name in _NORMS:
        if tensor := target.tensors.get(f"{name}.weight"):
            digest.update(tensor.read().astype(ml_dtypes.bfloat16).tobytes())
    # Not in ~/.cache, which may be deleted at any time: a head takes long to make.
    root = Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"))
    return root / "tercel" / f"heads-v{FORMAT_VERSION}" / digest.hexdigest()


def _runs(family: Path) -> list[tuple[int, str, Path]]:
    """Each run's number, form and folder, newest first."""
    try:
        matches = [_RUN.fullmatch(name) for name in os.listdir(family)]
    except OSError:
        return []
    return sorted(((int(run["number"]), run["form"], family / run[0]) for run in matches if run), reverse=True)


def _form(target: Checkpoint) -> str:
    return _ROUNDED if is_rounded(target) else target_digest(target)


def _is_finished(folder: Path) -> bool:
    return os.path.exists(folder / "config.json")  # it is written last
