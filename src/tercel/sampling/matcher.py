"""llguidance through its C interface, which its Python package also exports.

Its Python classes have three faults. They hold the GIL for seconds while they index a vocabulary. They cannot be
cancelled. And their copies share one lexer, so a request that exhausts the lexer fails all others with that grammar.
"""

import ctypes
import json
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel.core.errors import RequestError

MAX_ERROR_CHARACTERS = 400
_MOST_FORCED_TOKENS = 256  # more than any draft is deep

_ForcedTokens = c_uint32 * _MOST_FORCED_TOKENS
_Tokenize = ctypes.CFUNCTYPE(c_size_t, c_void_p, c_void_p, c_size_t, ctypes.POINTER(c_uint32), c_size_t)


class _TokenizerInit(ctypes.Structure):
    """`LlgTokenizerInitV2` of llguidance.h."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("vocab_size", c_uint32),
        ("tok_eos", c_uint32),
        ("token_lens", c_void_p),
        ("token_bytes", c_char_p),
        ("tokenizer_json", c_char_p),
        ("tokenize_assumes_string", c_bool),
        ("tokenize_fn", _Tokenize),
        ("use_approximate_greedy_tokenize_fn", c_bool),
        ("tokenize_user_data", c_void_p),
        ("slices", c_void_p),
        ("tok_eos_extra", c_void_p),
        ("tok_eos_extra_count", c_uint32),
    )


class _Limits(ctypes.Structure):
    """`LlgParserLimits`."""

    _fields_ = (
        ("max_items_in_row", c_size_t),
        ("initial_lexer_fuel", c_uint64),
        ("step_lexer_fuel", c_uint64),
        ("step_max_items", c_size_t),
        ("max_lexer_states", c_size_t),
        ("max_grammar_size", c_size_t),
        ("precompute_large_lexemes", c_bool),
        ("verbose_errors", c_bool),
    )


class _MatcherInit(ctypes.Structure):
    """`LlgConstraintInit`."""

    _fields_ = (
        ("tokenizer", c_void_p),
        ("log_buffer_level", c_uint32),
        ("log_stderr_level", c_uint32),
        ("ff_tokens_ok", c_bool),
        ("backtrack_ok", c_bool),
        ("limits", _Limits),
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "llg_new_tokenizer_v2": (c_void_p, c_void_p, c_char_p, c_size_t),
    "llg_free_tokenizer": (None, c_void_p),
    "llg_constraint_init_set_defaults": (None, c_void_p, c_void_p),
    "llg_new_matcher": (c_void_p, c_void_p, c_char_p, c_char_p),
    "llg_clone_matcher": (c_void_p, c_void_p),
    "llg_free_matcher": (None, c_void_p),
    "llg_matcher_get_error": (c_char_p, c_void_p),
    "llg_matcher_is_stopped": (c_bool, c_void_p),
    "llg_matcher_consume_token": (c_int32, c_void_p, c_uint32),
    "llg_matcher_compute_ff_tokens": (c_int32, c_void_p, c_void_p, c_size_t),
    "llg_matcher_compute_mask_into": (c_int32, c_void_p, c_void_p, c_size_t),
    "llg_matcher_get_cancellation_handle": (c_void_p, c_void_p),
    "llg_cancel": (None, c_void_p),
    "llg_free_cancellation_handle": (None, c_void_p),
}


class TokenIndex:
    """llguidance's index of a vocabulary. llguidance calls `encode` to tokenise the text that a grammar forces."""

    def __init__(
        self, spellings: Sequence[bytes], eos_token_ids: Sequence[int], encode: Callable[[str], list[int]]
    ) -> None:
        def tokenize(_: int, text: int, length: int, output: Any, room: int) -> int:
            tokens = encode(ctypes.string_at(text, length).decode())
            for place, token in enumerate(tokens[:room]):
                output[place] = token
            return len(tokens)

        self.pointer: int | None = None
        self.library = _library()
        self.size = len(spellings)
        self.eos_token_ids = eos_token_ids
        self._tokenize = _Tokenize(tokenize)  # llguidance keeps only its address
        lengths = np.fromiter(map(len, spellings), np.uint32, self.size)
        other_ends = np.array(eos_token_ids[1:], np.uint32)
        init = _TokenizerInit(
            struct_size=ctypes.sizeof(_TokenizerInit),
            vocab_size=self.size,
            tok_eos=eos_token_ids[0],
            token_lens=lengths.ctypes.data,
            token_bytes=b"".join(spellings),
            tokenize_assumes_string=True,
            tokenize_fn=self._tokenize,
            tok_eos_extra=other_ends.ctypes.data,
            tok_eos_extra_count=len(other_ends),
        )
        error = ctypes.create_string_buffer(MAX_ERROR_CHARACTERS)
        self.pointer = self.library.llg_new_tokenizer_v2(ctypes.byref(init), error, len(error))
        if self.pointer is None:
            raise ValueError(error.value.decode(errors="replace"))

    def __del__(self) -> None:
        if self.pointer:
            self.library.llg_free_tokenizer(self.pointer)


class Matcher:
    """A position in a grammar. Methods raise `RequestError` on failure. Only `copy` and `cancel` are thread-safe."""

    def __init__(self, index: TokenIndex, pointer: int) -> None:
        self._index = index
        self._library = index.library
        self._pointer = pointer
        self._cancellation = self._library.llg_matcher_get_cancellation_handle(pointer)

    def __del__(self) -> None:
        self._library.llg_free_cancellation_handle(self._cancellation)
        self._library.llg_free_matcher(self._pointer)

    @classmethod
    def compile(cls, index: TokenIndex, definition: str) -> "Matcher":
        if "\0" in definition:  # a NUL would end the C string, so send the grammar as JSON, which escapes it
            definition = json.dumps({"grammars": [{"lark_grammar": definition}]})
        init = _MatcherInit()
        index.library.llg_constraint_init_set_defaults(ctypes.byref(init), index.pointer)
        init.log_stderr_level = 0
        init.limits.verbose_errors = False
        return cls(index, index.library.llg_new_matcher(ctypes.byref(init), b"llguidance", definition.encode()))

    def copy(self) -> "Matcher":
        """Return a matcher that shares nothing with this one."""
        return Matcher(self._index, self._library.llg_clone_matcher(self._pointer))

    def cancel(self) -> None:
        """Make the call in progress fail soon, and every later one."""
        self._library.llg_cancel(self._cancellation)

    def consume(self, token: int) -> None:
        if token in self._index.eos_token_ids and self._library.llg_matcher_is_stopped(self._pointer):
            return  # EOS may repeat
        self._check(self._library.llg_matcher_consume_token(self._pointer, token))

    def forced_tokens(self) -> list[int]:
        tokens = _ForcedTokens()
        count = self._check(self._library.llg_matcher_compute_ff_tokens(self._pointer, tokens, len(tokens)))
        return list(tokens[:count])

    def bitmask(self) -> NDArray[np.uint32]:
        """Return a bit for each token, which is set if the token may come next."""
        words = (c_uint32 * -(-self._index.size // 32))()
        self._check(self._library.llg_matcher_compute_mask_into(self._pointer, words, ctypes.sizeof(words)))
        return np.frombuffer(memoryview(words), np.uint32)

    def _check(self, result: int) -> int:
        if result < 0:
            error = self._library.llg_matcher_get_error(self._pointer).decode(errors="replace")
            raise RequestError(f"the grammar cannot be used: {plain_cause(error)}")
        return result


def plain_cause(error: str) -> str:
    """Shorten an error of llguidance for a client."""
    cause = error.removesuffix("\n<non-verbose/>")[:MAX_ERROR_CHARACTERS]
    return cause.replace("NoExtensionBias", "it allows no token")


@cache
def _library() -> ctypes.CDLL:
    from llguidance import _lib

    library = ctypes.CDLL(_lib.__file__)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype = result
        function.argtypes = arguments
    return library
