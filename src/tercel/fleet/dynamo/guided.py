"""Dynamo's guided decoding, translated into the grammar fields of `SamplingFields`."""

from collections.abc import Mapping
from typing import ClassVar

from tercel.core.errors import RequestError
from tercel.protocol.fields import Object, WireStruct
from tercel.protocol.openai.dialects import choice_regex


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
            regex = choice_regex(self.choice)
        return {"json_schema": self.json, "regex": regex, "ebnf": self.grammar}
