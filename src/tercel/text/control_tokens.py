"""Tells the tokens that give a chat its structure from the added tokens that are ordinary text."""

import re

from tercel.text.parsers.registry import REASONING_FORMATS, TOOL_FORMATS
from tercel.text.tokenizer import Tokenizer

_SWITCH = re.compile(r"/\w+")  # a special token that users are meant to type, such as GLM's /nothink
_TAG = re.compile(r"[<\[].+[>\]]")
_BARRED_TAG = re.compile("<[|\uff5c].+>|<.+[|\uff5c]>")  # such as <|user|>; ordinary markup never looks like this
_HTML = ("<code>", "</code>")  # ordinary text, although SmolLM3's template contains them
_FORMAT_TAGS = frozenset(
    [tag.strip() for form in TOOL_FORMATS for tag in (*form.tags, *form.result_tags)]
    + [tag for form in REASONING_FORMATS for tag in form.tags]
)


def control_tokens(tokenizer: Tokenizer, template: str) -> dict[str, int]:
    """Return the id of each control token by its text.

    The `special` flag alone cannot decide this. DeepSeek's roles and Qwen's tool tags are control tokens without that
    flag, while Gemma's HTML tags and runs of spaces, which also lack it, are ordinary text.
    """
    added = tokenizer.native.get_added_tokens_decoder()
    return {
        entry.content: token
        for token, entry in sorted(added.items())
        if (_is_markup(entry.content) if entry.special else _gives_structure(entry.content, template))
    }


def _is_markup(text: str) -> bool:
    return len(text.strip()) > 1 and not _SWITCH.fullmatch(text)


def _gives_structure(text: str, template: str) -> bool:
    if not _TAG.fullmatch(text) or text in _HTML:
        return False
    return text in _FORMAT_TAGS or text in template or _BARRED_TAG.fullmatch(text) is not None
