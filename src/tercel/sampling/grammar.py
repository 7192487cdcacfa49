"""Constrained output on llguidance: which tokens a schema, a regex or a grammar allows next."""

import copy
import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tercel.backends.base import Floats
from tercel.core.errors import RequestError
from tercel.core.request import GrammarSpec

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_MAX_ERROR_CHARACTERS = 400
_STACK_BYTES = 256 << 20  # address space only, until it is used
_stack_size_lock = threading.Lock()

# Whitespace only after separators, and little of it: with more freedom a small model pads for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def prepare_schema(schema: Any) -> str:
    """Write a JSON schema as text for llguidance, with Tercel's rules for whitespace."""
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise RequestError("a JSON schema must be an object")
    return json.dumps({**schema, "x-guidance": _JSON_LAYOUT})


def schema_error(schema: Any) -> str | None:
    """Return why llguidance cannot compile a JSON schema, or None if it can. No model's vocabulary is needed."""
    from llguidance import LLMatcher, LLParserLimits, grammar_from

    definition = grammar_from("json_schema", prepare_schema(schema))
    limits = LLParserLimits(verbose_errors=False)
    matcher = _on_deep_stack(lambda: LLMatcher(_byte_vocabulary(), definition, log_level=0, limits=limits))
    return _cause(matcher) if matcher.is_error() else None


class Grammar:
    """One request's place in its grammar. A failure of the matcher is a `RequestError`."""

    def __init__(self, matcher: "LLMatcher", vocab_size: int, eos_token_ids: list[int], spec: GrammarSpec) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._after_token = spec.after_token
        self._reasoning_token = spec.reasoning_token  # may come first, in place of the grammar's own tokens
        self._in_reasoning = spec.after_token is not None and spec.reasoning_token is None
        self._check()

    def mask(self, logits: Floats) -> None:
        """Set the logits of the tokens that may not come next to -inf. A complete output allows only EOS."""
        if self._in_reasoning:
            logits[self._eos_token_ids] = -np.inf  # ending here would dodge the constraint
            return
        forbidden = np.unpackbits(~self._bitmask().view(np.uint8), count=len(logits), bitorder="little")
        np.copyto(logits, -np.inf, where=forbidden.view(np.bool_))

    def allowed(self, words: int) -> NDArray[np.uint32]:
        """Return the tokens that `mask` would leave, as a bitmask of `words` 32-bit words."""
        if self._in_reasoning:
            bits = ~np.isin(np.arange(32 * words), self._eos_token_ids)
            return np.packbits(bits, bitorder="little").view(np.uint32)
        return self._bitmask()[:words]

    def fork(self) -> "Grammar":
        """Return a copy that advances on its own."""
        forked = copy.copy(self)
        forked._matcher = self._matcher.deep_copy()
        return forked

    def accept(self, token: int) -> None:
        """Advance past a sampled token."""
        starts_reasoning = token == self._reasoning_token
        self._reasoning_token = None
        if starts_reasoning or self._in_reasoning:
            self._in_reasoning = token != self._after_token
        elif not (token in self._eos_token_ids and self._matcher.is_stopped()):  # under `ignore_eos`, EOS repeats
            self._matcher.consume_token(token)
            self._check()

    def forced_tokens(self) -> list[int]:
        """Return the usual tokens of the text that must come next, without advancing."""
        if self._in_reasoning or self._reasoning_token is not None:
            return []
        return list(takewhile(lambda token: token < self._vocab_size, self._matcher.compute_ff_tokens()))

    def _bitmask(self) -> NDArray[np.uint32]:
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        self._check()
        if self._reasoning_token is not None:
            word, bit = divmod(self._reasoning_token, 32)
            allowed = allowed.copy()
            allowed[word : word + 1] |= np.uint32(1 << bit)  # a slice, so an id beyond the vocabulary allows nothing
        return allowed

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"the grammar cannot be used: {_cause(self._matcher)}")


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Threads may share a compiler, and llguidance works without the GIL."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._eos_token_ids = list(eos_token_ids)
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, spec: GrammarSpec) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        try:
            definition = grammar_definition(spec)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"the {spec.kind} is not valid: {str(error)[:_MAX_ERROR_CHARACTERS]}") from None
        limits = LLParserLimits(verbose_errors=False)
        index = self._token_index()

        def build() -> LLMatcher:
            matcher = LLMatcher(index, definition, log_level=0, limits=limits)
            matcher.compute_bitmask()  # builds the lazy lexer here, not in a step of the engine
            return matcher

        return Grammar(_on_deep_stack(build), self._vocab_size, self._eos_token_ids, spec)

    def _token_index(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        with self._lock:
            if self._tokenizer is None:
                # A tokenizer may have tokens that its model lacks, as the small Gemma 3 models lack the one for images.
                size = max(self._vocab_size, 1 + max(Tokenizer.from_str(self._tokenizer_json).get_vocab().values()))
                try:
                    self._tokenizer = LLTokenizer(self._tokenizer_json, size, self._eos_token_ids or None)
                except ValueError as error:
                    raise RequestError(f"this model's tokenizer cannot be used with a grammar: {error}") from None
            return self._tokenizer


@cache
def _byte_vocabulary() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def _cause(matcher: "LLMatcher") -> str:
    cause = matcher.get_error().removesuffix("\n<non-verbose/>")[:_MAX_ERROR_CHARACTERS]
    return cause.replace("NoExtensionBias", "it allows no token")


def grammar_definition(spec: GrammarSpec) -> str:
    """Return the grammar as llguidance takes it. That is Lark, unless it is a JSON schema."""
    from llguidance import grammar_from, regex_to_lark

    if spec.kind == "json_schema":
        return grammar_from("json_schema", prepare_schema(json.loads(spec.source)))
    if spec.kind == "regex":  # \d and \w mean ASCII, as in a schema's `pattern`
        return grammar_from("lark", f"start: /{regex_to_lark(spec.source, 'dw')}/")
    return grammar_from(spec.kind, _below_new_root(spec.source) if spec.kind == "ebnf" else spec.source)


def _below_new_root(gbnf: str) -> str:
    """Put a GBNF grammar's root below a new root.

    llguidance makes a greedy lexeme of each rule without recursion, except the root. A rule `[a-z]+` then swallows the
    "s" that the root wants next. Below a new root, a grammar without recursion is one lexeme, which matches exactly.
    """
    renamed, found = re.subn(r"(?m)^([ \t]*)root(?=[ \t]*::=)", r"\1root-as-given", gbnf)
    return f"{renamed}\nroot ::= root-as-given\n" if found else gbnf


def _on_deep_stack(build: "Callable[[], LLMatcher]") -> "LLMatcher":
    """Run `build` in a thread with a large stack.

    llguidance recurses along chains of rules or `$ref`s. On a usual stack, a long chain kills the process.
    """
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                matcher = thread.submit(build)
            finally:
                threading.stack_size(usual)
        return matcher.result()
