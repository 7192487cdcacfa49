"""Responses' streams and errors."""

from tercel.protocol.call import Failure
from tercel.protocol.fields import Object
from tercel.protocol.openai.framing import OPENAI_FRAMING
from tercel.protocol.turn.blocks import named_event


class ResponsesFraming:
    end_of_stream = b""

    def frame(self, chunk: Object) -> bytes:
        return named_event(chunk)

    def error_body(self, failure: Failure) -> Object:
        return OPENAI_FRAMING.error_body(failure)

    def error_chunk(self, failure: Failure) -> Object:
        """The error twice: the event's schema has it at the top level, but the SDKs raise only for `error`."""
        error = response_error(failure)
        return {"type": "error", **error, "param": None, "error": error}


RESPONSES_FRAMING = ResponsesFraming()


def response_error(failure: Failure) -> Object:
    """The `error` of a failed response. Clients go by its code to decide whether to try again."""
    code = failure.code or ("server_error" if failure.status >= 500 else "invalid_prompt")
    return {"code": code, "message": failure.message}
