"""The files of `tercel generate --input`: each entry becomes a call, and then a line of the answers."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tercel.core.errors import RequestError
from tercel.core.request import SamplingParams
from tercel.protocol.call import Call, Failure, HttpCall
from tercel.protocol.events import Event
from tercel.protocol.fields import Object, read_object
from tercel.protocol.model import ServedModel
from tercel.protocol.openai.chat import ChatBody, ChatCall
from tercel.protocol.openai.completions import CompletionBody, CompletionCall
from tercel.protocol.openai.dialects import ALIASES
from tercel.protocol.request import Chat, GenerationRequest, Prompt
from tercel.protocol.responses.call import ResponsesCall
from tercel.protocol.sglang.body import SAMPLING_KEYS
from tercel.text.prompt_file import PromptRecord

FORMAT_VERSION = 1  # of the answers

_OPENAI_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}
_LENGTH_KEYS: dict[type[HttpCall], set[str]] = {
    ChatCall: {"max_tokens", "max_completion_tokens", "n_predict"},
    CompletionCall: {"max_tokens", "n_predict"},
    ResponsesCall: {"max_output_tokens"},
}
# `task` is a common column of data sets, and the chat route would refuse it.
_NOT_SETTINGS = {"messages", "prompt", "model", "rid", "stream", "stream_options", "task"}
_COMPLETION_KEYS = (CompletionBody.known_keys() | SAMPLING_KEYS | {"sampling_params"}) - _NOT_SETTINGS
_CHAT_KEYS = (ChatBody.known_keys() | _COMPLETION_KEYS | {"max_completion_tokens", "system"}) - _NOT_SETTINGS


@dataclass(frozen=True, slots=True)
class Defaults:
    """What the command's flags ask for. An entry's own settings win."""

    sampling: Object  # under the names of `SamplingParams`
    max_tokens: int | None  # lowered to what the context allows


class VerbatimCall(Call):
    """A call whose settings come only from the flags. Its reply is unparsed, with reasoning and tool calls left in."""

    def __init__(self, model: ServedModel, index: int, record: PromptRecord, defaults: Defaults) -> None:
        values: Object = {**model.sampling_defaults, **defaults.sampling, "max_new_tokens": defaults.max_tokens}
        content = (record.prompt or "") if record.messages is None else Chat(record.messages, verbatim=True)
        prompt = Prompt(content, SamplingParams(**values), fit_to_context=True)
        super().__init__(model.prepare(GenerationRequest([prompt], rid=str(index))))

    def write(self, events: list[Event]) -> list[Object]:
        return []


def read_body(route: type[HttpCall], model: ServedModel, body: Object, defaults: Defaults) -> HttpCall:
    """Read a body as `route` would, with `defaults` for the settings that the body omits."""
    given = {key: value for key, value in body.items() if value is not None and key not in ("rid", "stream")}
    stated = {ALIASES.get(key, key) for key in given}  # a default would otherwise win over the body's alias for it
    values = {key: value for key, value in _in_openai_names(defaults.sampling).items() if key not in stated} | given
    if defaults.max_tokens is None or given.keys() & _LENGTH_KEYS[route]:
        return route.read(model, values)
    call = route.read(model, values | {"max_tokens": None})
    for request in call.requests:
        room = model.info.room - len(request.prompt)
        request.sampling = replace(request.sampling, max_new_tokens=min(defaults.max_tokens, room))
    return call


def read_with_settings(model: ServedModel, record: PromptRecord, defaults: Defaults) -> HttpCall:
    """The call for a record that has settings of its own: a chat for messages, or a completion for raw text."""
    settings = {key: value for key, value in record.fields.items() if key in _CHAT_KEYS and value is not None}
    nested = read_object("sampling_params", settings.pop("sampling_params", {}))
    if unknown := nested.keys() - SAMPLING_KEYS - set(_OPENAI_NAMES.values()):
        raise RequestError(f"sampling_params has an unknown key {min(unknown)[:80]!r}")
    body = _in_openai_names(settings | nested)
    if body.get("n") not in (None, 1):
        raise RequestError("n must be 1, since a record has one answer; a line of an OpenAI batch may ask for more")
    if record.messages is not None:
        system = [{"role": "system", "content": body.pop("system")}] if "system" in body else []
        return read_body(ChatCall, model, body | {"messages": system + record.messages}, defaults)
    if for_chats := settings.keys() - _COMPLETION_KEYS:
        raise RequestError(f"{min(for_chats)} needs `messages`: `prompt` and `text` are raw text")
    with_models = replace(defaults, sampling={**model.sampling_defaults, **defaults.sampling})
    return read_body(CompletionCall, model, body | {"prompt": record.prompt}, with_models)


def setting_keys(records: Iterable[PromptRecord]) -> list[str]:
    """The records' keys that `read_with_settings` would apply."""
    return sorted({key for record in records for key in record.fields} & _CHAT_KEYS)


def answer_record(index: int, record: PromptRecord, call: Call, failure: Failure | None) -> Object:
    output = call.generation.outputs[0]
    answer = {
        "format_version": FORMAT_VERSION,
        "index": index,
        "text": output.reply.content,
        "finish_reason": output.finish.reason if output.finish else "error",
        "prompt_tokens": len(output.request.prompt),
        "completion_tokens": output.completion_tokens,
        "category": record.category,
        "fields": record.fields,
    }
    if failure is not None:
        return answer | {"error": failure.message}
    if not isinstance(call, ChatCall | CompletionCall):
        return answer
    (choice,) = call.result()["choices"]
    message = choice.get("message", {})
    return answer | {
        "text": choice.get("text", output.reply.content),
        "finish_reason": choice["finish_reason"],
        "reasoning_content": message.get("reasoning_content"),
        "tool_calls": message.get("tool_calls"),
        "logprobs": choice["logprobs"],
    }


def _in_openai_names(values: Object) -> Object:
    return {_OPENAI_NAMES.get(key, key): value for key, value in values.items()}
