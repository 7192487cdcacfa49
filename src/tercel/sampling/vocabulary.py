"""Builds llguidance's index of a model's vocabulary. The result matches llguidance's own reading of tokenizer.json."""

import json
import time
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer
from tokenizers.models import BPE

from tercel.core.byte_level import BYTE_OF_LETTER
from tercel.core.errors import RequestError
from tercel.sampling.matcher import TokenIndex

_SPECIAL = b"\xff"  # starts the spelling of a token that no text can match
_USUAL_ENDS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>")
# Forced text is encoded again after each of its tokens, and only the first few tokens are used.
_LONGEST_ENCODED = 4096
_KEPT_TEXTS = 256  # a schema forces the same keys again and again
# The engine takes the GIL back after every kernel. Unless indexing pauses, the engine waits 5 ms each time.
_TOKENS_BETWEEN_RESTS = 1024
_REST_SECONDS = 0.001


def index_vocabulary(tokenizer: Tokenizer, vocab_size: int, eos_token_ids: list[int]) -> TokenIndex:
    """Build the index, without holding the GIL for long."""
    pipeline = _pipeline(tokenizer)
    encoder = _continuing_encoder(tokenizer, pipeline)

    @lru_cache(_KEPT_TEXTS)
    def encode(text: str) -> list[int]:
        tokens: list[int] = encoder.encode(text, add_special_tokens=False).ids
        return tokens

    ends = eos_token_ids or [max(tokenizer.token_to_id(name) or 0 for name in _USUAL_ENDS)]
    try:
        spellings = list(_spellings(tokenizer, vocab_size, _speller(pipeline["decoder"])))
        return TokenIndex(spellings, ends, lambda text: encode(text[:_LONGEST_ENCODED]))
    except ValueError as error:
        raise RequestError(f"this model's tokenizer cannot be used with a grammar: {error}") from None


def _spellings(tokenizer: Tokenizer, vocab_size: int, spell: Callable[[str], bytes]) -> Iterator[bytes]:
    added = tokenizer.get_added_tokens_decoder()
    # A tokenizer may have tokens that its model lacks, as the small Gemma 3 models lack the one for images.
    for token in range(max(vocab_size, tokenizer.get_vocab_size(with_added_tokens=False), 1 + max(added, default=0))):
        if token % _TOKENS_BETWEEN_RESTS == 0:
            time.sleep(_REST_SECONDS)
        name = tokenizer.id_to_token(token)
        if name is None:
            yield _SPECIAL + b"<[%d]>" % token
        elif token in added and (added[token].special or (name.startswith("<") and name.endswith(">"))):
            yield _SPECIAL + name.encode()
        else:
            yield spell(name) or (added[token].content.encode() if token in added else b"")


def _speller(decoder: Any) -> Callable[[str], bytes]:
    """Return the function from a token's name to its bytes, or to no bytes if the decoder cannot read the name."""
    steps = {step["type"]: step for step in _steps(decoder)}
    space = next((step["pattern"].get("String") for step in _steps(decoder) if _restores_spaces(step)), " ")

    def with_fallback_bytes(name: str) -> bytes:
        if len(name) == 6 and name.startswith("<0x") and name.endswith(">"):
            return bytes.fromhex(name[3:5])
        return name.replace(space, " ").encode()

    def byte_level(name: str) -> bytes:
        try:
            return bytes(map(BYTE_OF_LETTER.__getitem__, name))
        except KeyError:
            return b""

    if "ByteFallback" in steps:
        return with_fallback_bytes
    if "ByteLevel" in steps:
        return byte_level
    raise ValueError("its decoder is neither ByteLevel nor ByteFallback")


def _restores_spaces(step: Any) -> bool:
    return bool(step["type"] == "Replace" and step["content"] == " " and len(step["pattern"].get("String", "")) == 1)


def _pipeline(tokenizer: Tokenizer) -> Any:
    """Return the tokenizer's JSON without its vocabulary, which would take seconds to write and read."""
    empty = Tokenizer(BPE())
    for stage in ("normalizer", "pre_tokenizer", "decoder"):
        setattr(empty, stage, getattr(tokenizer, stage))
    return json.loads(empty.to_str())


def _continuing_encoder(tokenizer: Tokenizer, pipeline: Any) -> Tokenizer:
    """Return a tokenizer for the middle of a text: it puts no space in front. It shares the vocabulary's memory."""
    normalizers = [step for step in _steps(pipeline["normalizer"]) if step["type"] != "Prepend"]
    pre_tokenizers = [
        step | {"prepend_scheme": "never"} if step["type"] == "Metaspace" else step
        for step in _steps(pipeline["pre_tokenizer"])
    ]
    stages = {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers},
    }
    encoder = Tokenizer.from_str(json.dumps(pipeline | stages))
    encoder.model = tokenizer.model
    encoder.add_tokens([entry for _, entry in sorted(tokenizer.get_added_tokens_decoder().items())])
    return encoder


def _steps(stage: Any) -> list[Any]:
    """Flatten a stage of tokenizer.json, which is nothing, one step or a sequence of stages."""
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    (inner,) = (value for value in stage.values() if isinstance(value, list))
    return [step for part in inner for step in _steps(part)]
