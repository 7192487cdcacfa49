"""Incremental detokenisation: turns a request's tokens into text as they come, and finds its stop strings."""

from collections.abc import Sequence
from itertools import filterfalse

from tokenizers.decoders import DecodeStream

from tercel.core.request import ReasoningMarks, SamplingParams
from tercel.text.tokenizer import Tokenizer

_MAX_UNDECODED_TOKENS = 32  # the decoder rereads these at each step, and broken bytes would pile up for ever


class TextStream:
    """Streams one request's text. The pieces from `push`, then `flush`, join to the text before the first stop string.

    A stop string that ends within the first `min_new_tokens` tokens is ordinary text, and so is one in reasoning.
    """

    def __init__(self, tokenizer: Tokenizer, sampling: SamplingParams, prompt: Sequence[int]) -> None:
        self.matched: str | None = None  # the stop string that ended the text
        self._sampling = sampling
        self._decoder = _Decoder(tokenizer, sampling.skip_special_tokens, prompt)
        self._held = ""  # may be the start of a stop string
        self._token_count = 0
        self._reasoning = _Reasoning(sampling.stop_after or ReasoningMarks([]))

    def push(self, token: int) -> str:
        """Add a token, and return the text that has become final."""
        self._token_count += 1
        reasoning, answer = self._reasoning.split(self._decoder.push(token))
        return reasoning + self._release(answer)

    def flush(self) -> str:
        """Return the text that was held back, once the request has ended."""
        reasoning, answer = self._reasoning.split(self._decoder.flush(), ended=True)
        released = reasoning + self._release(answer)
        held = self._held
        self._held = ""
        return released + held

    def _release(self, new: str) -> str:
        """Search the answer's new text for stop strings, and return the part that cannot be the start of one."""
        stops = self._sampling.stop
        if self.matched is not None:
            return ""
        if not stops or not new:
            return new
        text = self._held + new
        if self._token_count > self._sampling.min_new_tokens:
            starts = [(text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in stops]
            matches = [(start, stop) for start, stop in starts if start >= 0]
            if matches:
                start, self.matched = min(matches)
                self._held = ""
                return text[:start] + (self.matched if self._sampling.no_stop_trim else "")
        end = _partial_match_start(text, stops)
        self._held = text[end:]
        return text[:end]


def _partial_match_start(text: str, markers: Sequence[str]) -> int:
    """Find the longest end of `text` that could grow into a marker. Return its start, or else the text's length."""
    for start in range(max(0, len(text) - max(map(len, markers))), len(text)):
        tail = text[start:]
        if any(marker.startswith(tail) for marker in markers):
            return start
    return len(text)


class _Reasoning:
    """Splits streamed text into reasoning and answer. The whitespace after the last closing tag is reasoning."""

    def __init__(self, marks: ReasoningMarks) -> None:
        self._opening = marks.opening  # the tag that must start any reasoning; cleared once it has been seen
        self._ends = list(marks.ends)  # the closing tags that are still to come, in order
        self._is_over = not marks.ends
        self._held = ""  # may be the start of a tag

    def split(self, new: str, ended: bool = False) -> tuple[str, str]:
        """Return the reasoning and the answer that have become final with this text."""
        if self._is_over:
            return "", new
        text = self._held + new
        self._held = ""
        if self._opening and not text.lstrip().startswith(self._opening):
            self._is_over = ended or not self._opening.startswith(text.lstrip())
            self._held = "" if self._is_over else text
            return "", text.removesuffix(self._held)
        self._opening = ""
        at = 0
        while self._ends and (found := text.find(self._ends[0], at)) >= 0:
            at = found + len(self._ends.pop(0))
        if self._ends:
            end = len(text) if ended else at + _partial_match_start(text[at:], self._ends[:1])
            self._held = text[end:]
            return text[:end], ""
        answer = text[at:].lstrip()
        self._is_over = bool(answer)
        return text.removesuffix(answer), answer


class _Decoder:
    """The library's stream decoder, made to survive the broken byte sequences that a model may sample."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        # Earlier text decides whether a SentencePiece word keeps its space, so the decoder starts with a prompt token.
        self._context = self._last_whole_token(prompt)
        self._stream = DecodeStream(self._context, skip_special_tokens=False)
        self._undecoded: list[int] = []

    def push(self, token: int) -> str:
        if not self._is_shown(token):
            return ""
        self._undecoded.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer.native, token)
        except Exception:  # the library's only error type: a bad fallback byte has spoiled the good bytes before it
            return self.flush()
        if text is None:
            return self.flush() if len(self._undecoded) >= _MAX_UNDECODED_TOKENS else ""
        self._undecoded.clear()
        return text

    def flush(self) -> str:
        text = b"".join(map(self._tokenizer.token_bytes, self._undecoded)).decode(errors="replace")
        self._stream = DecodeStream(self._context, skip_special_tokens=False)
        self._undecoded.clear()
        return text

    def _last_whole_token(self, prompt: Sequence[int]) -> list[int]:
        """Return the prompt's last shown token that has only whole characters, as a list of at most one.

        The bytes of a token that holds part of a character would leak into the output.
        """
        tried: set[int] = set()
        for token in filterfalse(tried.__contains__, reversed(prompt)):
            if self._is_shown(token) and "\ufffd" not in self._tokenizer.token_text(token):
                return [token]
            tried.add(token)
        return []

    def _is_shown(self, token: int) -> bool:
        return token not in self._skipped and self._tokenizer.native.id_to_token(token) is not None
