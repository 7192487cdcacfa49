"""Builds the tokenizer that a GGUF file describes: byte-level BPE, SentencePiece, or Gemma 4's BPE."""

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tercel.core.errors import LoadError
from tercel.loader.gguf.vocabulary.ends import find_ends
from tercel.loader.gguf.vocabulary.keys import Metadata, damaged, read_value
from tercel.loader.gguf.vocabulary.merges import listed_merges, merges_from_scores
from tercel.loader.gguf.vocabulary.pre_tokenizers import MISNAMED, PRE_TOKENIZERS, PreTokenizer
from tercel.loader.gguf.vocabulary.tokens import MODEL, PRE, SPACE, Tokens, TokenType, is_gemma_as_gpt2

_ADD_BOS = "tokenizer.ggml.add_bos_token"
_ADD_EOS = "tokenizer.ggml.add_eos_token"
_ADD_SPACE_PREFIX = "tokenizer.ggml.add_space_prefix"
_PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
_NFC = "tokenizer.ggml.normalizer.nfc"
_REFUSED_FLAGS = (
    "tokenizer.ggml.normalizer.lowercase",
    "tokenizer.ggml.normalizer.strip_accents",
    "tokenizer.ggml.remove_extra_whitespaces",
)

_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED)
_USE_SAFETENSORS = "serve the model's safetensors instead"


def build_tokenizer(metadata: Metadata, tokens: Tokens) -> Tokenizer:
    for key in _REFUSED_FLAGS:
        if read_value(metadata, key, bool, False):
            raise LoadError(f"{key} is set, which is not supported; {_USE_SAFETENSORS}")
    model = read_value(metadata, MODEL, str)
    if model == "llama":
        tokenizer = _sentencepiece(metadata, tokens, merges_from_scores(metadata, tokens), space_prefix=True)
    elif model == "gemma4" or is_gemma_as_gpt2(metadata):
        tokenizer = _sentencepiece(metadata, tokens, listed_merges(metadata, tokens), space_prefix=False)
    elif model == "gpt2":
        tokenizer = _byte_level(metadata, tokens, _pre_tokenizer(metadata, tokens))
    else:
        raise LoadError(f"{MODEL} is {model!r:.80}, and only gpt2, llama and gemma4 are supported; {_USE_SAFETENSORS}")
    tokenizer.add_tokens(_added_tokens(tokens))
    add_eos = read_value(metadata, _ADD_EOS, bool, False)
    tokenizer.post_processor = _post_processor(tokens, adds_bos(metadata, tokens), add_eos)
    return tokenizer


def adds_bos(metadata: Metadata, tokens: Tokens) -> bool:
    model = read_value(metadata, MODEL, str)
    if model == "gemma4" or is_gemma_as_gpt2(metadata):
        return True  # Gemma needs it, though early files say otherwise
    usual = model == "llama" or (_pre_tokenizer(metadata, tokens).add_bos and "bos" in tokens.roles)
    return read_value(metadata, _ADD_BOS, bool, usual)


def _pre_tokenizer(metadata: Metadata, tokens: Tokens) -> PreTokenizer:
    name = read_value(metadata, PRE, str, "default")
    if name == "default":
        raise damaged(PRE, "is missing or 'default', so the file does not say how its model splits text")
    if name not in PRE_TOKENIZERS:
        raise LoadError(f"{PRE} is {name!r:.80}, whose rules for splitting text are not known; {_USE_SAFETENSORS}")
    for (given, marker), meant in MISNAMED.items():
        if name == given and marker in tokens.ids:
            return PRE_TOKENIZERS[meant]
    return PRE_TOKENIZERS[name]


def _byte_level(metadata: Metadata, tokens: Tokens, rules: PreTokenizer) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(tokens.ids, listed_merges(metadata, tokens), ignore_merges=rules.ignore_merges))
    if read_value(metadata, _NFC, bool, rules.nfc):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(metadata: Metadata, tokens: Tokens, merges: list[tuple[str, str]], space_prefix: bool) -> Tokenizer:
    """BPE over characters, in which spaces are part of the pieces and unknown characters fall back to bytes."""
    unknown = {"unk_token": tokens.texts[tokens.roles["unknown"]]} if "unknown" in tokens.roles else {}
    tokenizer = Tokenizer(models.BPE(tokens.ids, merges, byte_fallback=True, fuse_unk=True, **unknown))
    normalizing: list[normalizers.Normalizer] = [normalizers.NFC()] if read_value(metadata, _NFC, bool, False) else []
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = (
        _prepend_scheme(metadata, tokens) if read_value(metadata, _ADD_SPACE_PREFIX, bool, space_prefix) else "never"
    )
    if scheme == "legacy":
        normalizing.append(normalizers.Prepend(SPACE))
    elif scheme != "never":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    if scheme != "never":
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence([*normalizing, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _prepend_scheme(metadata: Metadata, tokens: Tokens) -> str:
    """Choose which stretches of text between added tokens get a leading space.

    With "legacy" all do, even one that starts with a space. The other values are those of `Metaspace`.
    """
    if _PREPEND_SCHEME not in metadata:
        # Mistral's templates write the space after this control token themselves.
        return "first" if "[INST]" in tokens.ids else "legacy"
    scheme = read_value(metadata, _PREPEND_SCHEME, str)
    if scheme not in ("always", "first", "never"):
        raise damaged(_PREPEND_SCHEME, f"is {scheme!r:.80}, not always, first or never")
    return scheme


def _added_tokens(tokens: Tokens) -> list[AddedToken]:
    """Return the tokens that are matched whole, before any splitting. Replies leave out the special ones."""
    special = {token for token, kind in enumerate(tokens.types) if kind in _SPECIAL_TYPES}
    special.update(find_ends(tokens))
    if "bos" in tokens.roles:
        special.add(tokens.roles["bos"])
    whole = special | {token for token, kind in enumerate(tokens.types) if kind is TokenType.USER_DEFINED}
    return [
        AddedToken(tokens.texts[token], special=token in special, normalized=False, rstrip=_strips(tokens, token))
        for token in sorted(whole)
    ]


def _strips(tokens: Tokens, token: int) -> bool:
    """Whether a token swallows the whitespace after it. No key says so; only Phi-3's do, known by its vocabulary."""
    return "<|placeholder1|>" in tokens.ids and tokens.texts[token] not in ("<unk>", "<s>", "<|endoftext|>")


def _post_processor(tokens: Tokens, add_bos: bool, add_eos: bool) -> processors.TemplateProcessing:
    before = ["bos"] if add_bos else []
    after = ["eos"] if add_eos else []
    added = []
    for role in before + after:
        if role not in tokens.roles:
            raise damaged(f"tokenizer.ggml.{role}_token_id", "is missing, though every text needs that token")
        token = tokens.roles[role]
        added.append({"id": role, "ids": [token], "tokens": [tokens.texts[token]]})
    return processors.TemplateProcessing(single=[*before, "$A", *after], special_tokens=added)
