"""Logprobs of rows on the device. Only what a request asked for is read back."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tercel.backends.cuda.device import Gpu
from tercel.backends.cuda.sampling import best_columns
from tercel.core.errors import RequestError
from tercel.core.output import LOWEST_LOGPROB, TokenLogprob
from tercel.core.request import MAX_TOP_LOGPROBS, LogprobOptions


class Logprobs:
    """Launches the logprobs of some rows, which `entry` waits for. Every argument has an entry for each row."""

    def __init__(
        self,
        device: Gpu,
        logits: Tensor,
        tokens: Tensor,
        options: Sequence[LogprobOptions],
        temperatures: Sequence[float],
    ) -> None:
        self._options = options
        self._vocabulary = logits.shape[1]
        scores = logits / device.upload(np.array(temperatures, np.float32))[:, None]
        best = best_columns(scores, max(option.top for option in options), MAX_TOP_LOGPROBS)
        # Column 0 is for the row's own token, and the others are for the tokens that its request lists.
        listed = np.zeros((len(options), 1 + max(len(option.token_ids) for option in options)), np.int64)
        for row, option in zip(listed, options, strict=True):
            row[1 : 1 + len(option.token_ids)] = option.token_ids
        asked = device.upload(listed)
        asked[:, 0] = tokens.clamp(min=0)
        values = scores.gather(1, asked) - best.totals[:, :1] - best.totals[:, 1:]
        self._top_count = best.columns.shape[1]
        self._download = device.download(torch.cat([best.columns.float(), best.logprobs, values], 1))

    def entry(self, row: int, token: int) -> TokenLogprob:
        """Wait for one row's logprobs. `token` is the row's own."""
        options = self._options[row]
        top_count = self._top_count
        values = self._download()[row]
        if np.isnan(values[2 * top_count]):
            raise RequestError("the model's logits are not finite")
        logprobs = values[top_count:].clip(LOWEST_LOGPROB, 0.0).tolist()
        best = values[: min(options.top, self._vocabulary)].astype(int).tolist()
        top = list(zip(best, logprobs, strict=False))
        requested = list(zip(options.token_ids, logprobs[top_count + 1 :], strict=False))
        return TokenLogprob(token, logprobs[top_count], top, requested)
