"""The tokenizer, chat templates and end tokens that a GGUF file's metadata holds."""

from tercel.loader.gguf.vocabulary.files import end_tokens, tokenizer_files

__all__ = ["end_tokens", "tokenizer_files"]
