"""Tokens to and from text: tokenizers, chat templates and output parsers."""
