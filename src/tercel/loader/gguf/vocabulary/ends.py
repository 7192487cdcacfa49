"""Finds the tokens that end a reply. A GGUF file names only some of them, so the others are known by their text."""

from tercel.loader.gguf.vocabulary.tokens import Tokens, TokenType

_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")

# These end a reply whatever their token type, since fine-tunes often add them as ordinary tokens.
_MARKERS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)

# These end a reply only if they are control tokens. To Qwen and Gemma, for example, `</s>` is an HTML tag.
_CONTROLS = (
    "</s>",
    "<eos>",
    "<EOT>",
    "[EOT]",
    "[EOS]",
    # In fill-in-the-middle, the middle ends at padding, or at the start of another repository or file.
    "<|fim_pad|>",
    "<fim-pad>",
    "<fim_pad>",
    "<PAD>",
    "[PAD]",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-repo>",
    "<REPO>",
    "<reponame>",
    "<|file_sep|>",
)

# In a format that has one of these pairs, as Harmony has, `<|end|>` closes one of a reply's several messages.
_ENDS_OF_MANY_MESSAGES = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})


def find_ends(tokens: Tokens) -> list[int]:
    ends = [tokens.roles[role] for role in _ROLES if role in tokens.roles]
    ends += [tokens.ids[text] for text in _MARKERS if text in tokens.ids]
    candidates = [tokens.ids[text] for text in _CONTROLS if text in tokens.ids]
    ends += [token for token in candidates if tokens.types[token] is TokenType.CONTROL]
    if any(pair <= tokens.ids.keys() for pair in _ENDS_OF_MANY_MESSAGES):
        ends = [token for token in ends if tokens.texts[token] != "<|end|>"]
    return list(dict.fromkeys(ends))
