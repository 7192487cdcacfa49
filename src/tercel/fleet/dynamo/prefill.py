"""Dynamo's sequential hand-off: a prefill worker's last chunk becomes the decode worker's `prefill_result`."""

import msgspec

from tercel.core.errors import RequestError
from tercel.core.hand_off import HandOff
from tercel.core.output import Delta
from tercel.core.request import Request
from tercel.protocol.call import Call
from tercel.protocol.events import Event, Generation, Output
from tercel.protocol.fields import Object, WireStruct


class DisaggregatedParams(WireStruct):
    hand_off: Object | None = None


class PrefillResult(WireStruct):
    disaggregated_params: DisaggregatedParams = msgspec.field(default_factory=DisaggregatedParams)

    def hand_off(self) -> HandOff | None:
        given = self.disaggregated_params.hand_off
        try:
            return None if given is None else msgspec.convert(given, HandOff)
        except msgspec.ValidationError as error:
            raise RequestError(f"the hand-off in prefill_result is invalid: {error}") from None


class PrefillCall(Call):
    """Computes a request's prompt once, however many choices it has. Dynamo would drop a token, so none is sampled."""

    def __init__(self, request: Request) -> None:
        super().__init__(Generation([Output(0, request.for_prefill())]))
        self._prompt_tokens = len(request.prompt)

    def write(self, events: list[Event]) -> list[Object]:
        return [self._chunk(event.delta) for event in events]

    def _chunk(self, delta: Delta) -> Object:
        usage = {"prompt_tokens": self._prompt_tokens, "completion_tokens": 0, "total_tokens": self._prompt_tokens}
        return {
            "token_ids": [],
            "finish_reason": "length",
            "completion_usage": usage | {"prompt_tokens_details": {"cached_tokens": delta.cached_tokens}},
            "disaggregated_params": {"hand_off": msgspec.to_builtins(delta.hand_off)},
        }
