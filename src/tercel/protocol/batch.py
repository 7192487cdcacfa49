"""The files of `tercel generate`: a record of prompts in, and a record of its answer out."""

from tercel.core.request import SamplingParams
from tercel.protocol.events import Output
from tercel.protocol.fields import Object
from tercel.protocol.request import Chat, GenerationRequest, Prompt
from tercel.protocol.sglang.body import SAMPLING_KEYS
from tercel.text.prompt_file import PromptRecord

FORMAT_VERSION = 1  # of the answers

# Keys of a record that look as if they steered its answer.
_REQUEST_KEYS = SAMPLING_KEYS | {"max_tokens", "sampling_params", "seed", "response_format", "system", "tools"}


def read_record(index: int, record: PromptRecord, sampling: SamplingParams) -> GenerationRequest:
    """The request for a record. Its one sequence has the record's index as its `rid`."""
    content = (record.prompt or "") if record.messages is None else Chat(record.messages, verbatim=True)
    return GenerationRequest([Prompt(content, sampling, fit_to_context=True)], rid=str(index))


def unapplied_keys(records: list[PromptRecord]) -> list[str]:
    """The records' keys that a user may expect to steer the answers, although they are only copied."""
    return sorted({key for record in records for key in record.fields} & _REQUEST_KEYS)


def answer_record(index: int, record: PromptRecord, output: Output) -> Object:
    return {
        "format_version": FORMAT_VERSION,
        "index": index,
        "text": output.reply.content,
        "finish_reason": output.finish.reason if output.finish else None,
        "prompt_tokens": len(output.request.prompt),
        "completion_tokens": output.completion_tokens,
        "category": record.category,
        "fields": record.fields,
    }
