"""Anthropic's streams and errors."""

from tercel.protocol.call import Failure
from tercel.protocol.fields import Object
from tercel.protocol.turn.blocks import named_event

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class AnthropicFraming:
    end_of_stream = b""

    def frame(self, chunk: Object) -> bytes:
        return named_event(chunk)

    def error_body(self, failure: Failure) -> Object:
        kind = _ERROR_TYPES.get(failure.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": _message(failure)}}

    def error_chunk(self, failure: Failure) -> Object:
        return self.error_body(failure)


ANTHROPIC_FRAMING = AnthropicFraming()


def _message(failure: Failure) -> str:
    if failure.limit is None:
        return failure.message
    # Claude Code compacts its history when it reads these words. The limit includes one token of output.
    return f"prompt is too long: {failure.prompt_tokens} tokens > {failure.limit - 1} maximum. {failure.message}"
