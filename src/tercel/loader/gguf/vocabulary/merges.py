"""The merges of byte-pair encoding, best first: as a file lists them, or as SentencePiece's scores imply them."""

import math

from tercel.loader.gguf.vocabulary.keys import Metadata, damaged, read_list
from tercel.loader.gguf.vocabulary.tokens import SPACE, Tokens, TokenType

_MERGES = "tokenizer.ggml.merges"
_SCORES = "tokenizer.ggml.scores"


def listed_merges(metadata: Metadata, tokens: Tokens) -> list[tuple[str, str]]:
    merges = []
    for merge in read_list(metadata, _MERGES, str):
        left, _, right = merge.partition(" ")
        if not (left in tokens.ids and right in tokens.ids and left + right in tokens.ids):
            raise damaged(_MERGES, f"has {merge!r:.80}, which does not join two tokens into a third")
        merges.append((left, right))
    return merges


def merges_from_scores(metadata: Metadata, tokens: Tokens) -> list[tuple[str, str]]:
    """Derive the merges from SentencePiece's scores.

    SentencePiece joins the two neighbours that make the piece with the best score. So each way to cut a piece into two
    other pieces is a merge, ranked by the whole piece's score.
    """
    scores = _piece_scores(metadata, tokens)
    # SentencePiece breaks a tie by taking the leftmost pair. For runs of spaces, which tie, longest first matches that.
    ranked = sorted(scores, key=lambda piece: (-scores[piece], -len(piece)))
    return [
        (piece[:cut], piece[cut:])
        for piece in ranked
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _piece_scores(metadata: Metadata, tokens: Tokens) -> dict[str, float]:
    stored = read_list(metadata, _SCORES, float, tokens.stored_count)
    if any(map(math.isnan, stored)):
        raise damaged(_SCORES, "has an entry that is not a number")
    scores = {text: stored[token] for text, token in tokens.ids.items() if tokens.types[token] is TokenType.NORMAL}
    if len(set(scores.values())) > 1:
        return scores
    # A model that was converted without its tokenizer.model has one score throughout. But ids are in the order of
    # the true scores, except that Llama and Mistral join runs of spaces last.
    return {piece: -tokens.ids[piece] if piece.strip(SPACE) else -math.inf for piece in scores}
