"""Dynamo's guided decoding, translated into the grammar fields of `SamplingFields`."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import field

from tercel.core.errors import RequestError
from tercel.protocol.fields import Object, WireStruct


class GuidedDecoding(WireStruct):
    """The options as token mode names them."""

    unsupported: ClassVar[Mapping[str, object]] = {"whitespace_pattern": None, "structural_tag": None}

    regex: str | None = None
    choice: list[str] | None = None
    json: str | Object | None = None
    grammar: str | None = None

    def grammar_fields(self) -> Object:
        regex = self.regex
        if self.choice:
            if regex:
                raise RequestError("give at most one of guided_regex and guided_choice")
            regex = "(" + "|".join(map(_literal, self.choice)) + ")"
        return {"json_schema": self.json, "regex": regex, "ebnf": self.grammar}


class GuidedFields(GuidedDecoding):
    """The same options as an OpenAI request names them."""

    unsupported: ClassVar[Mapping[str, object]] = {"guided_whitespace_pattern": None, "guided_structural_tag": None}

    regex: str | None = field(default=None, name="guided_regex")
    choice: list[str] | None = field(default=None, name="guided_choice")
    json: str | Object | None = field(default=None, name="guided_json")
    grammar: str | None = field(default=None, name="guided_grammar")


def _literal(text: str) -> str:
    """A regular expression that matches exactly this text."""
    return "".join(f"\\x{ord(char):02x}" if char.isascii() and not char.isalnum() else char for char in text)
