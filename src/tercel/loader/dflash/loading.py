"""Loads a block drafter from its checkpoint, and attaches it to its target."""

from tercel.backends.base import Ints
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.eagle.loading import borrow_head, read_logit_tokens
from tercel.loader.weights import CheckpointWeights
from tercel.models.causal_lm import CausalLM
from tercel.models.dflash.config import DFlashConfig, MarkovConfig, SelectorConfig
from tercel.models.dflash.links import CandidateSelector, MarkovHead
from tercel.models.dflash.model import DFlashModel
from tercel.models.eagle import Vocabulary

# Only training reads the first three. The planner learns how often drafts are accepted, so it needs no confidence head.
_UNUSED = ("verifier_lm_head.", "verifier_norm.", "t2d", "confidence_head.")


def common_name(name: str) -> str:
    name = name.removeprefix("model.").removeprefix("logit_head.")
    return f"{name}.weight" if name.endswith("_codebook") else name


def load_dflash(
    weights: CheckpointWeights,
    config: DFlashConfig,
    target: CausalLM,
    target_checkpoint: Checkpoint,
    token_ids: Ints | None,
    most_drafts: int,
) -> DFlashModel:
    """Load a checkpoint whose tensors have their common names. `token_ids` cuts its output vocabulary down."""
    tensors = weights.checkpoint.tensors
    hidden = config.hidden_size
    columns = read_logit_tokens(weights, config.vocab_size, config.draft_vocab_size, token_ids)
    has_own_vocabulary = columns is not None and token_ids is None
    # A borrowed embedding or LM head is used without the target's scales, such as Gemma's on its embedding.
    embedding = target.embedding
    if "embed_tokens.weight" in tensors:
        embedding = weights.matrix({"embed_tokens": config.vocab_size}, hidden)
    if "lm_head.weight" in tensors or has_own_vocabulary:
        head = weights.matrix({"lm_head": config.draft_vocab_size}, hidden, rows=token_ids)
    else:
        head = borrow_head(target, target_checkpoint, weights.format, token_ids)
    link: MarkovHead | CandidateSelector | None = None
    if isinstance(config.link, MarkovConfig):
        link = MarkovHead(weights, config, config.link, token_ids)
    elif isinstance(config.link, SelectorConfig):
        link = CandidateSelector(weights, config, config.link)
    model = DFlashModel(weights, config, Vocabulary(embedding, head, columns, config.logit_scale), link, most_drafts)
    weights.skip(*_UNUSED)
    weights.finish()
    return model
