"""Writes grammars in llguidance's Lark."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence

from tercel.core.errors import RequestError
from tercel.core.request import MAX_GRAMMAR_CHARACTERS
from tercel.sampling.grammar import prepare_schema
from tercel.text.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"

# With `$ref`, a small schema can ask for the same rules very many times. The grammar's size would not show that work,
# so the work has a limit of its own.
_MAX_WORK = 8 * MAX_GRAMMAR_CHARACTERS["lark"]


class Lark:
    """Collects one grammar's rules. Each method returns an expression, for use in other rules.

    llguidance's lexer is greedy and never goes back. So free text and the tag that ends it are one lazy lexeme, unless
    the tag is a token that text cannot match.
    """

    def __init__(self, tokenizer: Tokenizer, tags: Iterable[str]) -> None:
        self._tags = [tag for tag in tags if tag]
        self._tokens = {tag: token for tag in self._tags if (token := _opaque_token(tokenizer, tag)) is not None}
        self._names: dict[str, str] = {}
        self._rules: list[str] = []
        self._work = 0  # characters

    def source(self, start: str) -> str:
        """Return the whole grammar."""
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, options: str = "") -> str:
        return self.recursive_rule(options + body, lambda: body, options)

    def recursive_rule(self, key: str, make_body: Callable[[], str], options: str = "") -> str:
        """Define one rule for each `key`. `make_body` may ask for the same key again."""
        self._work += len(key)
        if self._work > _MAX_WORK:
            limit = MAX_GRAMMAR_CHARACTERS["lark"]
            raise RequestError(f"the tools' parameters are too large to be enforced; the limit is {limit} characters")
        if key not in self._names:
            self._names[key] = name = f"r{len(self._names)}"
            body = make_body() or '""'
            self._rules.append(f"{name}{options}: {body}")
        return self._names[key]

    def either(self, choices: Iterable[str]) -> str:
        return self.rule(" | ".join(choice or '""' for choice in choices))

    def json(self, schema: object) -> str:
        return self.rule(f"%json {prepare_schema(schema)}")

    def literal(self, text: str) -> str:
        """Match fixed text, with each tag in it as a lexeme or a token of its own."""
        parts = re.split(f"({'|'.join(map(re.escape, self._tags))})", text) if self._tags else [text]
        return " ".join(f"<[{self._tokens[part]}]>" if part in self._tokens else quoted(part) for part in parts if part)

    def optional_token(self, tag: str) -> str:
        """Allow a tag if it is a token."""
        return f"<[{self._tokens[tag]}]>?" if tag in self._tokens else ""

    def text_until(self, tag: str, text: str = ANY_TEXT) -> str:
        """Match `text`, which is made of regexes and strings only, up to and including the first `tag`."""
        if tag in self._tokens:
            return f"{self.lexeme(text)} {self.literal(tag)}"
        return self.rule(f"({text}) {quoted(tag)}", "[lazy]")

    def lexeme(self, text: str) -> str:
        """Match an expression of regexes and strings as one lexeme."""
        if text not in self._names:
            self._names[text] = name = f"T{len(self._names)}"
            self._rules.append(f"{name}: {text}")
        return self._names[text]

    def other_key(self, pattern: str, listed: Collection[str]) -> str:
        """Match a regex, except for the `listed` texts."""
        return self.lexeme(f"/{pattern}/ & ~({' | '.join(map(quoted, listed))})" if listed else f"/{pattern}/")

    def members(self, listed: Sequence[tuple[str, bool]], other: str | None, separator: str) -> str:
        """Match the `listed` expressions in order, each with whether it is required, and then any number of `other`."""
        comma = self.literal(separator)
        # What may follow when a member has been written, and when none has.
        later = self.rule(f"({comma} {other})*") if other else ""
        first = self.rule(f"({other} {later})?") if other else ""
        for member, is_required in reversed(listed):
            first = self.either([f"{member} {later}", *([] if is_required else [first])])
            later = self.rule(f"({comma} {member}){'' if is_required else '?'} {later}")
        return first


def _opaque_token(tokenizer: Tokenizer, tag: str) -> int | None:
    """Return a tag's token, if llguidance matches that by its id alone and never by its text."""
    token = tokenizer.token_id(tag)
    return token if token in tokenizer.special_ids or (tag.startswith("<") and tag.endswith(">")) else None


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
