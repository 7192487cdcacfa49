"""Writes a GGUF file's tokenizer and chat templates as the files that a Hugging Face folder has."""

import json
import re

from tercel.core.errors import LoadError
from tercel.loader.gguf.vocabulary.ends import find_ends
from tercel.loader.gguf.vocabulary.keys import Metadata, read_value
from tercel.loader.gguf.vocabulary.tokenizer import adds_bos, build_tokenizer
from tercel.loader.gguf.vocabulary.tokens import Tokens

_TEMPLATE = "tokenizer.chat_template"
_TEMPLATE_NAME = re.compile(r"[A-Za-z0-9_]{1,100}")  # it becomes a file's name

# The names by which a chat template knows the tokens, and the same roles in GGUF.
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_FIRST_INDENT = re.compile(r"^[ \t]+(?=\{[%#])")  # Jinja strips this indent, but not once BOS stands before it


def tokenizer_files(metadata: Metadata) -> dict[str, str]:
    """Return the text of each file, by its path inside a model's folder."""
    tokens = Tokens.read(metadata)
    named = {name: tokens.texts[tokens.roles[role]] for name, role in _ROLES.items() if role in tokens.roles}
    # Given a family's class, transformers would put that class's own splitting rules in place of these.
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **named}
    tokenizer = build_tokenizer(metadata, tokens)
    templates = _template_files(metadata)
    if adds_bos(metadata, tokens):
        templates = {path: _with_bos(source, named["bos_token"]) for path, source in templates.items()}
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(config, indent=2), **templates}


def end_tokens(metadata: Metadata) -> list[int]:
    """Return the ids of the tokens that end a reply, with the file's EOS first."""
    return find_ends(Tokens.read(metadata))


def _template_files(metadata: Metadata) -> dict[str, str]:
    keys = {"chat_template.jinja": _TEMPLATE}
    for key in metadata:
        if key.startswith(f"{_TEMPLATE}."):
            name = key.removeprefix(f"{_TEMPLATE}.")
            if not _TEMPLATE_NAME.fullmatch(name):
                raise LoadError(f"the name in {key!r:.120} must be at most 100 letters, digits and underscores")
            keys[f"additional_chat_templates/{name}.jinja"] = key
    return {path: source for path, key in keys.items() if (source := read_value(metadata, key, str, ""))}


def _with_bos(source: str, bos: str) -> str:
    """Make a template start with BOS, unless it writes one already.

    llama.cpp adds BOS to a chat prompt itself, so some exporters, such as Unsloth, take it out of the template.
    """
    if "bos_token" in source or bos in source:
        return source
    return "{{ bos_token }}" + _FIRST_INDENT.sub("", source)
