"""A GGUF file's list of tokens: their texts, their types, and the ones that have a role such as BOS."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from tercel.loader.gguf.vocabulary.keys import Metadata, damaged, read_list, read_value

MODEL = "tokenizer.ggml.model"
PRE = "tokenizer.ggml.pre"
SPACE = "\u2581"  # how SentencePiece spells a space
_TOKENS = "tokenizer.ggml.tokens"
_TYPES = "tokenizer.ggml.token_type"

_ROLES = ("bos", "eos", "eot", "eom", "unknown", "padding", "fim_pad", "fim_rep", "fim_sep")
_SENTENCEPIECE_ROLES = {"unknown": 0, "bos": 1, "eos": 2}  # its defaults, which old files leave out
_NO_TOKEN = (-1, 2**32 - 1)
_MAX_TOKEN_CHARACTERS = 4096  # finding a token's merges takes time quadratic in its length
# Gemma 3 is stored as `gpt2` with one of these names if it was converted without its tokenizer.model.
_GEMMA_PRE_TOKENIZERS = ("gemma4", "granite-embed-multi-311m")


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True, slots=True)
class Tokens:
    """The vocabulary by id, without the padding that fills it up to the embedding's size."""

    texts: list[str]
    types: list[TokenType]
    ids: dict[str, int]
    roles: dict[str, int]
    stored_count: int  # with that padding

    @classmethod
    def read(cls, metadata: Metadata) -> Self:
        stored = read_list(metadata, _TOKENS, str)
        if not any(stored):
            raise damaged(_TOKENS, "is empty")
        if max(map(len, stored)) > _MAX_TOKEN_CHARACTERS:
            raise damaged(_TOKENS, f"has a token of more than {_MAX_TOKEN_CHARACTERS} characters")
        roles = _read_roles(metadata, len(stored))
        types = _read_types(metadata, len(stored))
        texts = [text or _padding(token) for token, text in enumerate(stored)]
        if is_gemma_as_gpt2(metadata):  # the converter writes runs of spaces plainly in tokens, but as SPACE in merges
            texts = [text.replace(" ", SPACE) if text.isspace() else text for text in texts]
        for token, text in enumerate(texts):
            if text == _padding(token):  # older converters gave padding other types
                types[token] = TokenType.UNUSED
        last_role = max(roles.values(), default=0)
        while len(texts) - 1 > last_role and types[-1] is TokenType.UNUSED:
            texts.pop()
            types.pop()
        return cls(texts, types, _index(texts), roles, len(stored))


def is_gemma_as_gpt2(metadata: Metadata) -> bool:
    return metadata.get(MODEL) == "gpt2" and metadata.get(PRE) in _GEMMA_PRE_TOKENIZERS


def _padding(token: int) -> str:
    return f"[PAD{token}]"


def _read_types(metadata: Metadata, count: int) -> list[TokenType]:
    types = {kind.value: kind for kind in TokenType}
    try:
        return [types[number] for number in read_list(metadata, _TYPES, int, count)]
    except KeyError as error:
        raise damaged(_TYPES, f"has the unknown type {error}") from None


def _read_roles(metadata: Metadata, count: int) -> dict[str, int]:
    defaults = _SENTENCEPIECE_ROLES if read_value(metadata, MODEL, str) == "llama" else {}
    roles = {}
    for role in _ROLES:
        key = f"tokenizer.ggml.{role}_token_id"
        token = read_value(metadata, key, int, defaults.get(role, -1))
        if 0 <= token < count:
            roles[role] = token
        elif token not in _NO_TOKEN:
            raise damaged(key, f"is {token}, but {_TOKENS} has {count} tokens")
    return roles


def _index(texts: list[str]) -> dict[str, int]:
    ids: dict[str, int] = {}
    for token, text in enumerate(texts):
        if ids.setdefault(text, token) != token:
            raise damaged(_TOKENS, f"has {text!r:.80} twice, as {ids[text]} and {token}")
    return ids
