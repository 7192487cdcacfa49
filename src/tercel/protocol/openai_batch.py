"""OpenAI's batch files: each line is a request to a route, and is answered with that route's reply."""

import reprlib
import uuid

from tercel.core.errors import RequestError
from tercel.protocol.batch import Defaults, read_body
from tercel.protocol.call import Failure, HttpCall
from tercel.protocol.fields import Object
from tercel.protocol.model import ServedModel
from tercel.protocol.openai.chat import ChatCall
from tercel.protocol.openai.completions import CompletionCall
from tercel.protocol.openai.framing import OPENAI_FRAMING
from tercel.protocol.responses.call import ResponsesCall
from tercel.text.prompt_file import BatchLine

_ROUTES: dict[str, type[HttpCall]] = {
    "/v1/chat/completions": ChatCall,
    "/v1/completions": CompletionCall,
    "/v1/responses": ResponsesCall,
}


def route_of(line: BatchLine) -> type[HttpCall]:
    if line.url not in _ROUTES:
        raise RequestError(f"url must be one of {', '.join(_ROUTES)}, not {reprlib.repr(line.url)}")
    return _ROUTES[line.url]


def read_line(model: ServedModel, line: BatchLine, defaults: Defaults) -> HttpCall:
    return read_body(route_of(line), model, line.body, defaults)


def answer_line(line: BatchLine, call: HttpCall | None, failure: Failure | None) -> Object:
    """An output line. A failure is given twice: OpenAI's clients look in `response`, and vLLM's in `error`."""
    status = 200
    body: object = None
    error = None
    if failure is not None:
        status = failure.status
        body = OPENAI_FRAMING.error_body(failure)
        error = {"code": failure.code or "invalid_request", "message": failure.message}
    elif call is not None:
        body = call.result()
    request_id = uuid.uuid4().hex
    return {
        "id": f"batch_req_{request_id}",
        "custom_id": line.custom_id,
        "response": {"status_code": status, "request_id": f"req_{request_id}", "body": body},
        "error": error,
    }
