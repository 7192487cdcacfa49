"""Finds and loads the NEXTN layer that a checkpoint keeps after its last layer, or under `mtp.`."""

import re

from tercel.backends.base import Ints
from tercel.core.errors import LoadError
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.eagle.loading import borrow_head
from tercel.loader.weights import CheckpointWeights
from tercel.models.causal_lm import CausalLM
from tercel.models.config import ModelConfig
from tercel.models.eagle import HeadConfig, Vocabulary
from tercel.models.nextn import NextnHead

_MARK = re.compile(r"(model\.layers\.(\d+)\.)(?:eh_proj|enorm|hnorm)\.weight")
_MTP = "mtp."
_LATER_MTP_LAYER = re.compile(r"mtp\.layers\.[1-9]")
_COPIES = ("embed_tokens.weight", "shared_head.head.weight")  # of the target's tensors


def split_nextn(checkpoint: Checkpoint) -> Checkpoint | None:
    """Take the NEXTN layers out of a checkpoint, and return the first as `layers.0`. It serves every draft step.

    The layers are found by their tensors, since many checkpoints lack a layer that their config still counts.
    """
    layer = _split_mtp(checkpoint) or _split_last_layers(checkpoint)
    if layer:
        layer.split_off(lambda name: name.endswith(_COPIES))
    return layer


def _split_mtp(checkpoint: Checkpoint) -> Checkpoint | None:
    layer = checkpoint.split_off(lambda name: name.startswith(_MTP))
    layer.split_off(lambda name: bool(_LATER_MTP_LAYER.match(name)))
    layer.rename(lambda name: name.removeprefix(_MTP))
    return layer if layer.tensors else None


def _split_last_layers(checkpoint: Checkpoint) -> Checkpoint | None:
    marks = filter(None, map(_MARK.fullmatch, checkpoint.tensors))
    prefixes = {int(mark[2]): mark[1] for mark in marks}
    if not prefixes:
        return None
    first = prefixes[min(prefixes)]
    layers = checkpoint.split_off(lambda name: name.startswith(tuple(prefixes.values())))
    layer = layers.split_off(lambda name: name.startswith(first))
    layer.rename(lambda name: name.replace(first, "layers.0."))
    return layer


def nextn_config(target: ModelConfig) -> HeadConfig:
    if target.nextn_layer is None:
        raise LoadError(f"a NEXTN layer drafts for the family that it was trained with, not for {target.architecture}")
    return HeadConfig(
        vocab_size=target.vocab_size,
        layers=(target.nextn_layer,),
        taps=(target.num_layers,),
        target_hidden_size=target.hidden_size,
    )


def load_nextn(
    weights: CheckpointWeights, target: CausalLM, target_checkpoint: Checkpoint, token_ids: Ints | None
) -> NextnHead:
    config = nextn_config(target.config)
    lm_head = borrow_head(target, target_checkpoint, weights.format, token_ids)
    try:
        head = NextnHead(weights, config, Vocabulary(target.embedding, lm_head, token_ids), target.config.nextn_names)
        weights.finish()
    except LoadError as error:
        # Its tensors have lost their prefix, so the error alone would seem to be about the target's first layer.
        raise LoadError(f"in the NEXTN (MTP) layer, {error}; other drafters, such as NGRAM, do not need it") from error
    return head
