"""What each value of `tokenizer.ggml.pre` stands for. A file has only the name, and none of the rules."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class PreTokenizer:
    """How a byte-level tokenizer cuts text into the words inside which it merges."""

    patterns: tuple[str, ...]  # each one cuts the pieces that the one before it left
    ignore_merges: bool = False  # a word that is in the vocabulary is one token, as in tiktoken
    nfc: bool = False  # this and `add_bos` apply if the file does not say
    add_bos: bool = False


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_GPT4O = rf"(?:{_CASED_WORD}){_CONTRACTION}?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_SEED = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_SPACES}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_TEKKEN_THOUSANDS = rf"{_CASED_WORD}|{_THOUSANDS}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_WORD_WITHOUT_HAN = _CASED_WORD.replace(r"\p{M}]", r"\p{M}&&\P{Han}]")
_KIMI = rf"\p{{Han}}+|(?:{_WORD_WITHOUT_HAN}){_CONTRACTION}?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"

_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED_LETTERS = (  # those that Unicode had when DeepSeek listed them
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_NAMES = {
    PreTokenizer((_GPT2,)): ("gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum", "trillion", "granite-docling"),
    PreTokenizer((_GPT2,), nfc=True): ("mpt", "olmo"),
    PreTokenizer((r"\p{N}", _GPT2)): ("smollm", "starcoder", "refact", "minerva-7b"),
    PreTokenizer((_GPT4,)): ("dbrx", "chatglm-bpe"),
    PreTokenizer((_GPT4,), ignore_merges=True): ("smaug-bpe", "glm4", "glm5"),
    PreTokenizer((_GPT4,), ignore_merges=True, add_bos=True): (
        "llama-bpe",
        "llama3",
        "llama-v3",
        "falcon3",
        "midm-2.0",
    ),
    PreTokenizer((_GPT4O,), ignore_merges=True): ("gpt-4o", "llama4", "kanana2"),
    PreTokenizer((_KIMI,), ignore_merges=True): ("kimi-k2",),
    PreTokenizer((_QWEN2,)): ("stablelm2", "megrez", "solar-open"),
    PreTokenizer((_QWEN2,), nfc=True): ("qwen2", "deepseek-r1-qwen"),
    PreTokenizer((_QWEN35,), nfc=True): ("qwen35",),
    PreTokenizer((_SEED,)): ("seed-coder",),
    PreTokenizer((_TEKKEN,), ignore_merges=True, add_bos=True): ("tekken", "pixtral"),
    PreTokenizer((_TEKKEN_THOUSANDS,), ignore_merges=True, add_bos=True): ("tekken-num3",),
    PreTokenizer((_BLOOM, r"\p{N}")): ("viking",),
    PreTokenizer(_DEEPSEEK_LLM): ("deepseek-llm",),
    PreTokenizer(_DEEPSEEK_CODER): ("deepseek-coder",),
    PreTokenizer(_DEEPSEEK_V3): ("deepseek-v3", "joyai-llm"),
}
PRE_TOKENIZERS = {name: rules for rules, names in _NAMES.items() for name in names}

# The converter identifies rules by tokenizing a probe text, and so confuses some. A token in the vocabulary tells them
# apart. This maps the stored name and that token to the right name.
# Granite 3 leaves the last of several spaces to the digit after them, and StarCoder does not.
MISNAMED = {("refact", "<|start_of_role|>"): "gpt-2"}
