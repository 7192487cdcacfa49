"""Picks a request's tokens. The sampler never learns whether a row was drafted, so drafts cannot change the answer."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from tercel.backends.base import Backend, Draw, Floats
from tercel.core.errors import RequestError
from tercel.core.output import TokenLogprob
from tercel.core.request import Request
from tercel.sampling.grammar_state import GrammarState
from tercel.sampling.logprobs import describe
from tercel.sampling.noise import noise_key

NO_TOKEN = "no token can be sampled: the logits are not finite, or every token is forbidden"


class Sampler:
    """Samples one request's tokens in order, and keeps the state of its penalties and its grammar."""

    def __init__(
        self,
        backend: Backend,
        request: Request,
        seed: int,
        end_tokens: Collection[int],
        original_logprobs: bool,
        suppressed: Collection[int] = (),
    ) -> None:
        self.grammar: GrammarState | None = None  # the engine sets this once the grammar has compiled
        self._backend = backend
        self._request = request
        self._seed = seed
        self._end_tokens = list(end_tokens)
        self._original_logprobs = original_logprobs
        self._original: Floats | None = None  # the prepared row, before it was adjusted
        params = request.sampling
        self._penalised = bool(params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1)
        self._counts = Counter[int]()  # penalties look at the output, not at the prompt
        self.suppressed = suppressed
        self.biases = params.logit_bias | dict.fromkeys(suppressed, -np.inf)
        self._biased_tokens = np.array(list(self.biases), np.intp)
        self._bias_values = np.array(list(self.biases.values()), np.float32)

    def ready(self) -> bool:
        """Whether `prepare` would return at once. It would block while another thread computes the grammar's mask."""
        return self.grammar is None or self.grammar.ready()

    def prepare(self, logits: Floats, row: int, position: int) -> Draw:
        """Adjust `logits[row]` in place, and return the settings for drawing the token at this absolute position."""
        request = self._request
        params = request.sampling
        self._original = logits[row].copy() if request.logprobs and self._original_logprobs else None
        self._adjust(logits[row], position - len(request.prompt))
        key = noise_key(self._seed, request.choice, position) if params.temperature else 0
        return Draw(row, params.temperature, params.top_k, params.top_p, params.min_p, key)

    def accept(self, logits: Floats, token: int) -> TokenLogprob | None:
        """Record the token drawn from `logits`, the prepared row. Return its logprobs, if the request wants them."""
        request = self._request
        if token < 0:
            raise RequestError(NO_TOKEN)
        if self._penalised:
            self._counts[token] += 1
        if self.grammar:
            self.grammar.accept(token)
        if request.logprobs is None:
            return None
        if self._original is not None:
            return describe(self._backend, self._original, token, request.logprobs)
        return describe(self._backend, logits, token, request.logprobs, request.sampling.temperature or 1.0)

    def _adjust(self, logits: Floats, generated: int) -> None:
        """Apply the penalties, the biases, the grammar and `min_new_tokens`, in place."""
        params = self._request.sampling
        if self._counts:
            seen = np.fromiter(self._counts, np.intp)
            counts = np.fromiter(self._counts.values(), np.float32)
            scores = logits[seen]
            scores = np.where(scores > 0, scores / params.repetition_penalty, scores * params.repetition_penalty)
            logits[seen] = scores - params.frequency_penalty * counts - params.presence_penalty
        if self.biases:
            logits[self._biased_tokens] += self._bias_values
        if self.grammar:
            self.grammar.mask(logits)
        if generated < params.min_new_tokens:
            end_logits = logits[self._end_tokens]
            logits[self._end_tokens] = -np.inf
            if self.grammar and np.isneginf(logits).all():  # a complete grammar leaves nothing else
                logits[self._end_tokens] = end_logits
