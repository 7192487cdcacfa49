"""Log probabilities of one position."""

import math

from tercel.backends.base import Backend, Floats
from tercel.core.errors import RequestError
from tercel.core.output import LOWEST_LOGPROB, TokenLogprob
from tercel.core.request import LogprobOptions


def describe(
    backend: Backend, logits: Floats, token: int, options: LogprobOptions, temperature: float = 1.0
) -> TokenLogprob:
    """Return the logprob of `token`, and those of the best and the listed tokens that `options` asks for."""
    log_total, best = backend.top_logprobs(logits, temperature, min(options.top, len(logits)))
    if not math.isfinite(log_total):
        raise RequestError("the model's logits are not finite")

    def logprob(candidate: int) -> float:
        return min(max(float(logits[candidate]) / temperature - log_total, LOWEST_LOGPROB), 0.0)

    return TokenLogprob(
        token,
        logprob(token),
        top=[(candidate, logprob(candidate)) for candidate in best],
        requested=[(candidate, logprob(candidate)) for candidate in options.token_ids],
    )
