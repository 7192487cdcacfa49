"""The two kinds of file that `tercel generate --input` takes, and how the flags apply to each."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tercel.cli.answer_flags import AnswerFlags
from tercel.core.errors import RequestError, TercelError
from tercel.protocol import batch, openai_batch
from tercel.protocol.call import Call, Failure, HttpCall
from tercel.protocol.fields import Object
from tercel.protocol.model import ServedModel
from tercel.server.errors import failure_of
from tercel.text.prompt_file import BatchLine, PromptRecord, read_entries
from tercel.text.user_file import display_name


@dataclass(slots=True)
class Job:
    """One entry of the input file: its call to the engine, and the function that makes its line of the output."""

    index: int
    call: Call | None  # None if the entry was refused
    answer: Callable[[Failure | None], Object]
    failure: Failure | None = None

    @property
    def done(self) -> bool:
        return self.call is None or bool(self.failure) or all(output.finish for output in self.call.generation.outputs)


class Batch(ABC):
    """A file's entries, checked as far as they can be without the model."""

    def __init__(
        self, path: Path, entries: Sequence[PromptRecord | BatchLine], answers: AnswerFlags, max_tokens: int | None
    ) -> None:
        self.path = path
        self.entries = entries
        self.answers = answers
        self.defaults = batch.Defaults(answers.sampling(), max_tokens)
        self.verbatim = False  # the replies are not parsed
        self.warning: str | None = None

    @abstractmethod
    def job(self, model: ServedModel, index: int) -> Job:
        """Make the job for an entry. A job takes far more memory than its entry, so callers do not keep many."""

    @abstractmethod
    def contents(self) -> Iterator[object]:
        """Each entry's content, for the run's identity. The file's layout and line endings do not affect it."""

    def check(self, model: ServedModel) -> int:
        """Check every entry against the model, and raise for one that must stop the run.

        Return the most tokens that any prompt and its answer may have together, or `sys.maxsize` if that is unknown.
        """
        longest = 0
        for index in range(len(self.entries)):
            call = self.job(model, index).call
            if call is None:  # it may have been refused for its length
                longest = sys.maxsize
                continue
            for request in call.requests:
                limit = request.sampling.max_new_tokens
                longest = max(longest, sys.maxsize if limit is None else len(request.prompt) + limit)
        return longest

    def error_at(self, line: int, problem: object) -> TercelError:
        return TercelError(f"{display_name(self.path)}, line {line}: {problem}")


class RecordBatch(Batch):
    """A file of Tercel's own records. A bad record stops the run before it starts."""

    def __init__(
        self, path: Path, records: list[PromptRecord], answers: AnswerFlags, max_tokens: int, record_settings: bool
    ) -> None:
        super().__init__(path, records, answers, max_tokens)
        self._record_settings = record_settings
        self._records = records
        for record in records:
            self._with_system(record)  # raises for raw text
        self.verbatim = not record_settings
        if not record_settings and (keys := batch.setting_keys(records)):
            self.warning = (
                f"{display_name(path)} has keys that are copied to the answers, but not applied: {', '.join(keys)}. "
                "--record-settings applies them"
            )

    def contents(self) -> Iterator[object]:
        return ((record.messages, record.prompt, record.category, record.fields) for record in self._records)

    def job(self, model: ServedModel, index: int) -> Job:
        record = self._with_system(self._records[index])
        call: Call
        try:
            if self._record_settings:
                call = batch.read_with_settings(model, record, self.defaults)
            else:
                call = batch.VerbatimCall(model, index, record, self.defaults)
        except RequestError as error:
            raise self.error_at(record.line, error) from None
        return Job(index, call, partial(batch.answer_record, index, record, call))

    def _with_system(self, record: PromptRecord) -> PromptRecord:
        if self.answers.system is None or (self._record_settings and record.fields.get("system") is not None):
            return record
        if record.messages is None:
            raise self.error_at(record.line, "--system needs `messages`: `prompt` and `text` are raw text")
        return replace(record, messages=self.answers.with_system(record.messages))


class OpenAIBatch(Batch):
    """A file in OpenAI's batch format. A bad body is answered with its error, and the other lines still run."""

    def __init__(self, path: Path, lines: list[BatchLine], answers: AnswerFlags, max_tokens: int | None) -> None:
        super().__init__(path, lines, answers, max_tokens)
        self._lines = lines
        if answers.system is not None:
            raise TercelError("--system is not for an OpenAI batch file: put the message into each body")
        for line in lines:
            try:
                openai_batch.route_of(line)
            except RequestError as error:
                raise self.error_at(line.line, error) from None

    def contents(self) -> Iterator[object]:
        return ((line.custom_id, line.url, line.body) for line in self._lines)

    def job(self, model: ServedModel, index: int) -> Job:
        line = self._lines[index]
        call: HttpCall | None = None
        failure = None
        try:
            call = openai_batch.read_line(model, line, self.defaults)
        except RequestError as error:
            failure = failure_of(error)
        return Job(index, call, partial(openai_batch.answer_line, line, call), failure)


def open_batch(
    path: Path, answers: AnswerFlags, max_tokens: int, limit_was_given: bool, record_settings: bool
) -> Batch:
    records, lines = read_entries(path)
    if lines:  # as at OpenAI, a body without a limit gets its route's default length
        return OpenAIBatch(path, lines, answers, max_tokens if limit_was_given else None)
    return RecordBatch(path, records, answers, max_tokens, record_settings)
