"""Dynamo's guided decoding, in the fields that `read_sampling` takes."""

from tercel.core.errors import RequestError
from tercel.protocol.fields import Fields, Object


def grammar_fields(fields: Fields, prefix: str = "") -> Object:
    """Token mode has these names as they are, and an OpenAI request has them after the prefix `guided_`."""
    fields.refuse({prefix + "whitespace_pattern": None, prefix + "structural_tag": None})
    regex = fields.get(prefix + "regex", str)
    if choices := fields.get(prefix + "choice", list[str]):
        if regex:
            raise RequestError("give at most one of guided_regex and guided_choice")
        regex = "(" + "|".join(map(_literal, choices)) + ")"
    schema = fields.get(prefix + "json", str | Object)
    ebnf = fields.get(prefix + "grammar", str)
    return {"json_schema": schema, "regex": regex, "ebnf": ebnf}


def _literal(text: str) -> str:
    return "".join(f"\\x{ord(char):02x}" if char.isascii() and not char.isalnum() else char for char in text)
