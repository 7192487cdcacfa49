"""Loads a head from its checkpoint, and attaches it to its target."""

import numpy as np

from tercel.backends.base import Ints, Matrix, WeightFormat
from tercel.core.errors import LoadError
from tercel.layers.dispatch import LOCAL, Dispatcher
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.eagle.config import parse_head_config
from tercel.loader.eagle.layouts import common_name, head_algorithm
from tercel.loader.eagle.stamp import check_stamp
from tercel.loader.folders import read_json
from tercel.loader.matrix_formats import MatrixFormats
from tercel.loader.weights import CheckpointWeights
from tercel.models.base import FeatureHead
from tercel.models.causal_lm import CausalLM
from tercel.models.config import ModelConfig
from tercel.models.eagle import Eagle3Head, EagleHead, HeadConfig, Vocabulary

# Copies of the target's tensors, and the inverse of `d2t`.
_REDUNDANT = ("embed_tokens.weight", "lm_head.weight", "verifier_norm.weight", "t2d")


def read_head_config(checkpoint: Checkpoint, target: ModelConfig) -> HeadConfig:
    """Check a head against its target. This also gives the checkpoint's tensors their common names."""
    algorithm = head_algorithm(checkpoint)
    if algorithm is None:
        raise LoadError(f"{checkpoint.path} is not an EAGLE head: it has no tensor fc.weight")
    checkpoint.rename(common_name)
    path = checkpoint.path / "config.json"
    return parse_head_config(read_json(path), algorithm, checkpoint.tensors, target, path)


def load_head(
    checkpoint: Checkpoint,
    fmt: WeightFormat,
    target: CausalLM,
    target_checkpoint: Checkpoint,
    token_ids: Ints | None,
    dispatcher: Dispatcher = LOCAL,
) -> FeatureHead:
    """Load a head for this target. `token_ids` cuts the head's output vocabulary down to those tokens."""
    config = read_head_config(checkpoint, target.config)
    path = checkpoint.path / "config.json"
    stored = read_json(path)
    if "tercel" in stored:
        check_stamp(stored["tercel"], target_checkpoint, path)

    weights = CheckpointWeights(checkpoint, target.backend, fmt, dispatcher=dispatcher)
    hidden = config.hidden_size
    embedding = target.embedding
    if config.own_embedding:
        embedding = weights.matrix({"embed_tokens": target.vocab_size}, hidden)
    draft_vocab_size = config.draft_vocab_size or config.vocab_size
    columns = read_logit_tokens(weights, config.vocab_size, draft_vocab_size, token_ids)
    tied = config.tied_embeddings and hidden == target.config.hidden_size
    if config.draft_vocab_size is None or (tied and "lm_head.weight" not in checkpoint.tensors):
        head = borrow_head(target, target_checkpoint, fmt, columns)
        scale = target.config.logit_scale
    else:
        head = weights.matrix({"lm_head": config.draft_vocab_size}, hidden, rows=token_ids)
        scale = 1.0
    vocabulary = Vocabulary(embedding, head, columns, scale)
    head_class = EagleHead if head_algorithm(checkpoint) == "EAGLE" else Eagle3Head
    model = head_class(weights, config, vocabulary)
    weights.finish(*_REDUNDANT)
    return model


def read_logit_tokens(weights: CheckpointWeights, vocab_size: int, size: int, token_ids: Ints | None) -> Ints | None:
    """The token of each logit column: the draft's own vocabulary of `size` tokens if it has one, else `token_ids`."""
    own = _read_draft_vocabulary(weights, vocab_size, size)
    if own is not None and token_ids is not None:
        raise LoadError(f"--speculative-token-map does not apply: {weights.origin} has its own draft vocabulary")
    return token_ids if own is None else own


def _read_draft_vocabulary(weights: CheckpointWeights, vocab_size: int, size: int) -> Ints | None:
    """Read the token of each of `size` logit columns, which is i + d2t[i]. None if column i is simply token i."""
    folder = weights.checkpoint.path
    if size == vocab_size and "d2t" not in weights.checkpoint.tensors:
        return None
    offsets = weights.array("d2t", (size,))
    if offsets.dtype.kind not in "iu":
        raise LoadError(f"the tensor d2t in {folder} must hold integers, not {offsets.dtype}")
    if size == vocab_size and not offsets.any():
        return None
    tokens = np.arange(size) + offsets.astype(np.int64)
    outside = tokens[(tokens < 0) | (tokens >= vocab_size)]
    if len(outside):
        raise LoadError(f"the tensor d2t in {folder} names token {outside[0]}, outside the vocabulary of {vocab_size}")
    if len(np.unique(tokens)) < size:
        raise LoadError(f"the tensor d2t in {folder} names a token twice")
    return tokens.astype(np.int32)


def borrow_head(target: CausalLM, checkpoint: Checkpoint, fmt: WeightFormat, rows: Ints | None) -> Matrix:
    """Return the target's LM head, or a copy if `fmt` or `rows` makes that smaller.

    A smaller copy is worth its memory, since reading the LM head takes most of a draft pass.
    """
    backend = target.backend
    hidden = target.config.hidden_size
    name = f"{target.head_name}.weight"
    copy_bytes = MatrixFormats(checkpoint, backend, fmt).packed_size(name)
    own_bytes = MatrixFormats(checkpoint, backend, target.format).packed_size(name)
    if rows is None and copy_bytes >= own_bytes:
        return target.head
    return CheckpointWeights(checkpoint, backend, fmt).matrix({target.head_name: target.vocab_size}, hidden, rows=rows)
