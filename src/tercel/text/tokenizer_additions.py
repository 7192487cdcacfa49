"""What a model's other tokenizer files add to its tokenizer.json: tokens, and a BOS at the start of a text."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from tercel.core.errors import LoadError
from tercel.text.tokenizer_config import named_tokens, read_object

_USUAL_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# For these classes transformers 4 added a BOS by `add_bos_token`, whatever tokenizer.json said, so models expect one.
_CLASSES_WITH_BOS = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer")


def add_bos(native: Tokenizer, config: dict[str, Any]) -> None:
    """Make the tokenizer start a text with BOS wherever SGLang does. transformers 5 omits it, as for DeepSeek-V3."""
    has_bos = str(config.get("tokenizer_class")).removesuffix("Fast") in _CLASSES_WITH_BOS
    text = named_tokens(config).get("bos_token")
    token = native.token_to_id(text) if text else None
    if has_bos and token is not None and config.get("add_bos_token") in (True, None):
        bos = {"id": "BOS", "ids": [token], "tokens": [text]}
        native.post_processor = processors.TemplateProcessing(single="BOS $A", special_tokens=[bos])


def add_missing_tokens(native: Tokenizer, config: dict[str, Any], folder: Path) -> None:
    """Add the tokens that a fine-tune declares beside its base model's tokenizer.json, as transformers does."""
    present = {token.content: token for token in native.get_added_tokens_decoder().values()}
    try:
        named, listed = _special_tokens(config)
        tokens = _declared_tokens(config, folder, present, {token.content for token in named + listed})
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise LoadError(f"the added or special tokens of {folder} are damaged: {error}") from None
    for token in named + listed:
        text = token.content
        # Some fine-tunes pad with a token such as "!". Were that special, it would vanish from every reply.
        is_ordinary = not text or (text[0] not in "<[" and native.token_to_id(text) is not None)
        if text not in tokens and text not in present and not is_ordinary:
            tokens[text] = token
    for token in named:
        if known := tokens.get(token.content) or present.get(token.content):
            tokens[token.content] = AddedToken(token.content, **_options(known) | {"special": True})
    unchanged = {
        text for text, token in present.items() if text in tokens and _options(tokens[text]) == _options(token)
    }
    native.add_tokens([token for text, token in tokens.items() if text not in unchanged])


def _special_tokens(config: dict[str, Any]) -> tuple[list[AddedToken], list[AddedToken]]:
    """The tokens that have a role, and those that are only listed. New tokens get their ids in this order."""
    roles = named_tokens(config)
    named = [config[role] for role in dict.fromkeys([*_USUAL_ROLES, *roles]) if role in roles]
    extra = config.get("extra_special_tokens")
    if isinstance(extra, dict):
        named += extra.values()
        extra = None
    listed = extra or config.get("additional_special_tokens") or []
    return list(map(_special_token, named)), list(map(_special_token, listed))


def _declared_tokens(
    config: dict[str, Any], folder: Path, present: dict[str, AddedToken], special: set[str]
) -> dict[str, AddedToken]:
    """The added tokens that are declared with ids, sorted by id. Older folders list them in added_tokens.json."""
    if "added_tokens_decoder" in config:
        entries = sorted(config["added_tokens_decoder"].items(), key=lambda entry: int(entry[0]))
        return {entry["content"]: _token(entry) for _, entry in entries}
    ids = read_object(folder / "added_tokens.json")
    missing = [text for text in sorted(ids, key=ids.__getitem__) if text not in present]
    return {text: AddedToken(text, special=text in special) for text in missing}


def _special_token(entry: str | dict[str, Any]) -> AddedToken:
    return _token(({"content": entry} if isinstance(entry, str) else entry) | {"special": True})


def _token(entry: dict[str, Any]) -> AddedToken:
    return AddedToken(entry["content"], **{option: entry[option] for option in _OPTIONS if option in entry})


def _options(token: AddedToken) -> dict[str, bool]:
    return {option: getattr(token, option) for option in _OPTIONS}
