"""Dynamo's sequential hand-off: a prefill worker's last chunk becomes the decode worker's `prefill_result`."""

from collections.abc import Iterable

import msgspec

from tercel.core.errors import RequestError
from tercel.core.hand_off import HandOff
from tercel.core.output import Delta
from tercel.core.request import Request
from tercel.protocol.fields import Fields, Object


class PrefillCall:
    """One sequence, however many choices the request has. Dynamo would drop a token, so none is sampled."""

    def __init__(self, request: Request) -> None:
        self.requests = [request.for_prefill()]
        self._prompt_tokens = len(request.prompt)

    def push(self, deltas: Iterable[Delta]) -> list[Object]:
        return [self._chunk(delta) for delta in deltas]

    def last_chunks(self) -> list[Object]:
        return []

    def _chunk(self, delta: Delta) -> Object:
        usage = {"prompt_tokens": self._prompt_tokens, "completion_tokens": 0, "total_tokens": self._prompt_tokens}
        return {
            "token_ids": [],
            "finish_reason": "length",
            "completion_usage": usage | {"prompt_tokens_details": {"cached_tokens": delta.cached_tokens}},
            "disaggregated_params": {"hand_off": msgspec.to_builtins(delta.hand_off)},
        }


def read_hand_off(fields: Fields) -> HandOff | None:
    given = fields.child("prefill_result").child("disaggregated_params").get("hand_off", Object)
    try:
        return None if given is None else msgspec.convert(given, HandOff)
    except msgspec.ValidationError as error:
        raise RequestError(f"the hand-off in prefill_result is invalid: {error}") from None
