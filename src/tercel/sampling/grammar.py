"""Compiles a schema, a regex or a grammar for llguidance."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from tokenizers import Tokenizer

from tercel.core.deadline import Deadline
from tercel.core.errors import RequestError
from tercel.core.request import GrammarSpec
from tercel.sampling.gbnf import gbnf_as_lark
from tercel.sampling.grammar_state import CompiledGrammar, GrammarState, first_position
from tercel.sampling.matcher import MAX_ERROR_CHARACTERS, Matcher, TokenIndex, plain_cause
from tercel.sampling.vocabulary import index_vocabulary

if TYPE_CHECKING:
    from llguidance import LLTokenizer

COMPILE_SECONDS = 30.0
_STACK_BYTES = 256 << 20  # address space only, until it is used
_stack_size_lock = threading.Lock()

# Whitespace only after separators, and little of it: with more freedom a small model pads for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_Built = TypeVar("_Built")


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
    return plain_cause(matcher.get_error()) if matcher.is_error() else None


def compile_deadline() -> Deadline:
    return Deadline(COMPILE_SECONDS, "compiling the grammar")


def grammar_definition(spec: GrammarSpec) -> str:
    """Return the grammar as llguidance takes it. That is Lark, unless it is a JSON schema."""
    with compile_deadline() as deadline:
        return _definition(spec, deadline)


@contextmanager
def reporting_invalid(spec: GrammarSpec) -> Iterator[None]:
    """Turn a failure to read this grammar into a `RequestError` that says that the grammar is not valid."""
    try:
        yield
    except RequestError:  # also a ValueError, but its cause, such as a deadline, need not be an invalid grammar
        raise
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the {spec.kind} is not valid: {str(error)[:MAX_ERROR_CHARACTERS]}") from None


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Threads may share a compiler, and it holds the GIL only for moments."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = list(eos_token_ids)
        self._index: TokenIndex | None = None
        self._lock = threading.Lock()

    def compile(self, spec: GrammarSpec) -> GrammarState:
        """Compile a grammar for a single request, without the cache."""
        return GrammarState(self.compile_shared(spec, compile_deadline()), spec)

    def compile_shared(self, spec: GrammarSpec, deadline: Deadline) -> CompiledGrammar:
        """Compile a grammar that many requests may use. Indexing the vocabulary does not count against `deadline`."""
        index = self._token_index()

        def build(definition: str) -> CompiledGrammar:
            matcher = Matcher.compile(index, definition)
            deadline.on_expiry(matcher.cancel)
            start = first_position(matcher)
            return CompiledGrammar(start, self._vocab_size, self._eos_token_ids, time.thread_time())

        with deadline:
            deadline.check()
            with reporting_invalid(spec):
                definition = _definition(spec, deadline)
                definition.encode()  # raises for a lone surrogate
            return _on_deep_stack(lambda: build(definition))

    def _token_index(self) -> TokenIndex:
        with self._lock:
            if self._index is None:
                self._index = index_vocabulary(self._tokenizer, self._vocab_size, self._eos_token_ids)
            return self._index


@cache
def _byte_vocabulary() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def _definition(spec: GrammarSpec, deadline: Deadline) -> str:
    from llguidance import grammar_from, regex_to_lark

    if spec.kind == "json_schema":
        return grammar_from("json_schema", prepare_schema(json.loads(spec.source)))
    if spec.kind == "regex":  # \d and \w mean ASCII, as in a schema's `pattern`
        return f"start: /{regex_to_lark(spec.source, 'dw')}/"
    return gbnf_as_lark(spec.source, deadline) if spec.kind == "ebnf" else spec.source


def _on_deep_stack(build: Callable[[], _Built]) -> _Built:
    """Run `build` in a new thread with a large stack.

    llguidance recurses along chains of rules or `$ref`s. On a usual stack, a long chain kills the process.
    """
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                built = thread.submit(build)
            finally:
                threading.stack_size(usual)
        return built.result()
