"""Keeps the control tokens in a user's or a tool's text from being read as tokens.

A template's output does not say who wrote which part. So before the template runs, a mark (a random string of digits)
is inserted into each control token in such text. The control tokens that are still whole in the prompt are then the
real ones. They are replaced with stand-ins, the marks are removed, and the prompt is tokenised.
"""

import re
import secrets
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers
from tokenizers import AddedToken

from tercel.text.control_tokens import control_tokens
from tercel.text.tokenizer import Tokenizer, check_encodable

# Digits pass unchanged through `tojson`, `string`, `upper` and `trim`. A client that learns the mark can use it only
# to escape more tokens, never to forge one.
MARK = f"{secrets.randbelow(10**20):020}"
OTHER_MARK = MARK.translate(str.maketrans("0123456789", "1234567890")) + "0"  # differs in length, and at every digit
_STAND_IN = f"\0{secrets.token_hex(8)}{{}}\0"  # for a real control token, by its id; no template sees it
# Finds a template that builds tags from data. Qwen3-Coder's writes each key of a schema as <key>...</key>.
_WRITES_TAGS = re.compile(r"""(?:['"]|\\n)</?['"]""")
_TOOL_KEYS = ("type", "function", "name", "description", "parameters", "properties")  # templates look these up


class Escaper:
    """Escapes texts for one model, and tokenises the prompts that are made of them. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self._controls = control_tokens(tokenizer, template)
        self._writes_tags = _WRITES_TAGS.search(template) is not None
        self._whole = re.compile(_any_of(self._controls))
        # A text that ends inside a token counts too, since what the template writes next could complete it.
        starts = [
            re.escape(first) + f"(?={_any_of([text[1:] for text in texts], or_start=True)})"
            for first, texts in groupby(sorted(self._controls), lambda text: text[0])
        ]
        self._first_character = re.compile("|".join(starts) or _any_of([]))

    def escape(self, value: Any, mark: str = MARK) -> Any:
        """Copy a JSON value, with a mark after the first character of each control token in its strings and keys."""
        if isinstance(value, str):
            return self._first_character.sub(lambda match: match[0] + mark, value)
        if isinstance(value, dict):
            return {self._escape_key(key, mark): self.escape(item, mark) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self.escape(item, mark) for item in value)
        return value

    def encode(self, prompt: str) -> list[int]:
        """Tokenise a prompt that has marks. Only the control tokens that are whole in it get their ids."""
        check_encodable(prompt.replace(MARK, ""))
        text = self._whole.sub(lambda match: _STAND_IN.format(self._controls[match[0]]), prompt).replace(MARK, "")
        return self._encoder.encode(text)

    def _escape_key(self, key: Any, mark: str) -> Any:
        """Escape a key, and also mark one that would become a control token if the template wrote it as a tag."""
        may_be_tag = self._writes_tags and key not in _TOOL_KEYS
        becomes_token = may_be_tag and any(self._whole.match(f"{start}{key}>") for start in ("<", "</"))
        return f"{mark}{self.escape(key, mark)}" if becomes_token else self.escape(key, mark)

    @cached_property
    def _encoder(self) -> "_StandInEncoder":
        return _StandInEncoder(self._tokenizer.native, self._controls)


class _StandInEncoder:
    """The model's tokenizer with stand-ins for its control tokens, so that their own spellings are ordinary text.

    A prompt is still tokenised whole, so prefix spaces and stripping around tokens come out as they always do.
    """

    def __init__(self, native: tokenizers.Tokenizer, controls: Mapping[str, int]) -> None:
        model = native.model  # shared, not copied
        self._native = tokenizers.Tokenizer(model)
        self._native.normalizer = native.normalizer
        self._native.pre_tokenizer = native.pre_tokenizer
        # Added tokens get ids from the vocabulary's size on. If its ids have gaps, fillers take the ids that collide.
        ids = native.get_vocab(with_added_tokens=False).values()
        self._native.add_tokens([_STAND_IN.format(f"gap{index}") for index in range(max(ids) + 1 - len(ids))])
        added = {
            token: _stand_in(token, entry) if entry.content in controls else entry
            for token, entry in native.get_added_tokens_decoder().items()
        }
        self._native.add_tokens(list(added.values()))
        self._real_ids = {self._native.token_to_id(entry.content): [token] for token, entry in added.items()}
        # BPE merges can still make a control token of the base vocabulary. Replace that with its characters' tokens.
        for text, token in controls.items():
            if model.token_to_id(text) == token and text != getattr(model, "unk_token", None):
                self._real_ids[token] = [piece.id for letter in text for piece in model.tokenize(letter)]

    def encode(self, text: str) -> list[int]:
        ids = self._native.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return [real for token in ids for real in self._real_ids.get(token, (token,))]


def _stand_in(token: int, entry: AddedToken) -> AddedToken:
    return AddedToken(_STAND_IN.format(token), lstrip=entry.lstrip, rstrip=entry.rstrip, normalized=False)


def _any_of(texts: Collection[str], or_start: bool = False) -> str:
    """Return a regex that matches any of these texts, and prefers the longest.

    With `or_start`, it also matches a prefix of a text that only whitespace follows, to the end of the string. The
    regex has the shape of a trie, so its speed does not depend on the number of texts.
    """
    branches = [
        re.escape(first) + _any_of([text[1:] for text in group], or_start)
        for first, group in groupby(sorted(filter(None, texts)), lambda text: text[0])
    ]
    if "" in texts:
        branches.append("")
    elif or_start:
        branches.append(r"\s*+\Z")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"
