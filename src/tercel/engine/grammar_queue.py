"""Holds back the sequences whose grammar is still being compiled, or whose next mask is not there yet."""

from collections.abc import Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from tercel.core.errors import RequestError
from tercel.core.info import EngineInfo
from tercel.runner.output_processor import OutputProcessor
from tercel.sampling.grammar import GrammarCompiler
from tercel.sampling.grammar_cache import Compilation, GrammarCache
from tercel.sampling.grammar_state import GrammarState
from tercel.scheduling.sequence import SequenceState
from tercel.text.tokenizer import Tokenizer

_IDLE_WAIT = 0.01  # seconds
_IDLE_WAIT_IN_LOCKSTEP = 0.0005  # the other attention groups' steps wait too


class GrammarQueue:
    """Polls the threads that compile grammars and compute masks.

    With several ranks, only a group's leader has one. The others follow its plans, so timing cannot make them disagree.
    """

    def __init__(self, info: EngineInfo, tokenizer: Tokenizer) -> None:
        self._cache = GrammarCache(GrammarCompiler(tokenizer.native, info.vocab_size, info.eos_token_ids))
        self._idle_wait = _IDLE_WAIT if info.config.attn_dp_size == 1 else _IDLE_WAIT_IN_LOCKSTEP
        self._compiling: dict[SequenceState, tuple[OutputProcessor, Compilation]] = {}
        self._masking: dict[OutputProcessor, GrammarState] = {}

    @property
    def waiting(self) -> Collection[SequenceState]:
        """The sequences that the scheduler does not have yet."""
        return self._compiling.keys()

    @property
    def busy(self) -> bool:
        """Whether some sequence cannot go on until another thread is done."""
        return bool(self._compiling or self._masking)

    def add(self, processor: OutputProcessor) -> None:
        self._compiling[processor.seq] = processor, self._cache.acquire(processor.seq.request)

    def collect(self) -> list[OutputProcessor]:
        """Return the requests that have just got their grammar, and those that have failed and are to be removed."""
        return [*self._collect_masks(), *self._collect_compiled()]

    def remove(self, seq: SequenceState) -> None:
        _, compilation = self._compiling.pop(seq)
        self._cache.release(compilation)

    def wait(self) -> None:
        """Sleep until a grammar or a mask is ready, or for a moment."""
        awaited: list[Future[Any]] = [compilation.grammar for _, compilation in self._compiling.values()]
        awaited += [grammar.pending for grammar in self._masking.values() if grammar.pending]
        wait(awaited, self._idle_wait, FIRST_COMPLETED)

    def close(self) -> None:
        for seq in list(self._compiling):
            self.remove(seq)
        for grammar in self._masking.values():
            grammar.close()

    def _collect_compiled(self) -> Iterator[OutputProcessor]:
        for seq, (processor, compilation) in list(self._compiling.items()):
            spec = seq.request.sampling.grammar
            assert spec is not None
            try:
                compilation.deadline.check()  # parts of llguidance cannot be stopped, but nobody need wait for them
                if not compilation.grammar.done():
                    continue
                processor.sampler.grammar = GrammarState(compilation.grammar.result(), spec)
            except RequestError as error:
                processor.fail(error)
            else:
                processor.after_tokens = self._expect_mask
                self.remove(seq)
            yield processor

    def _expect_mask(self, processor: OutputProcessor) -> None:
        grammar = processor.sampler.grammar
        assert grammar is not None
        self._masking[processor] = grammar

    def _collect_masks(self) -> Iterator[OutputProcessor]:
        """Let the sequences whose masks are ready take part in the next step. Yield those whose masks have failed."""
        for processor, grammar in list(self._masking.items()):
            if processor.finish:
                grammar.close()
                del self._masking[processor]
                continue
            processor.seq.awaits_mask = not grammar.ready()
            if processor.seq.awaits_mask:
                continue
            del self._masking[processor]
            try:
                processor.seq.forced = grammar.forced_tokens()
            except RequestError as error:
                processor.fail(error)
                yield processor
