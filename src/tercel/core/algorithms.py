"""The speculative algorithms, as data. The code of each one that has a model is in `drafting/algorithms/`."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Algorithm:
    name: str  # as SGLang spells it
    aliases: tuple[str, ...] = ()  # other values of --speculative-algorithm that accept this algorithm's checkpoints
    speculates: bool = True
    has_model: bool = True
    key_lookahead: int = 0  # of its prefix cache keys: 0 for unigram keys, 1 for bigram keys
    lazy_cache: bool = False  # its model's KV may fall behind the target's
    drafts_blocks: bool = False  # one draft pass predicts many positions


ALGORITHMS = {
    algorithm.name: algorithm
    for algorithm in (
        Algorithm("NONE", speculates=False, has_model=False),
        Algorithm("NGRAM", has_model=False),
        Algorithm("STANDALONE", lazy_cache=True),
        Algorithm("EAGLE", aliases=("NEXTN",), key_lookahead=1),
        Algorithm("EAGLE3", key_lookahead=1),
        Algorithm("NEXTN", aliases=("EAGLE",), key_lookahead=1),
        # Unigram keys would do, but SGLang and Dynamo expect bigram keys of this algorithm's workers.
        Algorithm("FROZEN_KV_MTP", aliases=("EAGLE", "NEXTN"), key_lookahead=1),
        Algorithm("DFLASH", drafts_blocks=True),
        Algorithm("DSPARK", drafts_blocks=True),
    )
}
DEFAULT_ALGORITHM = ALGORITHMS["NGRAM"]  # where there is no draft model
