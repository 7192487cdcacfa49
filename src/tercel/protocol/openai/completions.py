"""POST /v1/completions."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import accumulate
from typing import ClassVar, Self

from tercel.core.output import TokenLogprob
from tercel.core.request import LogprobOptions, SamplingParams
from tercel.protocol.events import Event, Output
from tercel.protocol.fields import Object
from tercel.protocol.model import ServedModel
from tercel.protocol.openai.body import OpenAIBody, TopLogprobs
from tercel.protocol.openai.reply import Choice, OpenAICall
from tercel.protocol.request import split_prompts
from tercel.text.stream import TextStream
from tercel.text.tokenizer import Tokenizer

_DEFAULT_MAX_TOKENS = 16
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class CompletionBody(OpenAIBody, kw_only=True):
    unsupported: ClassVar[Mapping[str, object]] = {**OpenAIBody.unsupported, "suffix": None}

    prompt: str | list[str] | list[int] | list[list[int]]
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True  # vLLM's

    def logprob_options(self) -> LogprobOptions | None:
        if self.logprobs is None:
            return None
        return LogprobOptions(self.logprobs, prompt_start=0 if self.echo else None)


class CompletionCall(OpenAICall):
    reply_object = "text_completion"
    chunk_object = "text_completion"

    @classmethod
    def read(cls, model: ServedModel, values: Object) -> Self:
        body = CompletionBody.read(values)
        prompts, _ = split_prompts(body.prompt)
        model.check_count(len(prompts) * body.n)
        sampling = body.to_params({"max_new_tokens": _DEFAULT_MAX_TOKENS}, body.answer_schema())
        reply_id = body.reply_id("cmpl-")
        contents = prompts if body.add_special_tokens else [_as_ids(prompt, model) for prompt in prompts]
        generation = model.prepare(body.to_request(reply_id, contents, sampling, body.logprob_options()))
        echoes = [_as_text(prompt, model.tokenizer) if body.echo else "" for prompt in prompts]
        name = cache(partial(_token_name, model.tokenizer))
        choices = [
            _CompletionChoice(output, model, echoes[output.index // body.n], name) for output in generation.outputs
        ]
        return cls(generation, body, choices, reply_id, model.name)


class _CompletionChoice(Choice):
    no_text: ClassVar[Object] = {"text": ""}

    def __init__(self, output: Output, model: ServedModel, echo: str, name: Callable[[int], str]) -> None:
        super().__init__(output, model)
        self._tokenizer = model.tokenizer
        self._echo = echo
        self._name = name
        self._begun = False
        self._offset = len(echo)
        # Offsets need their own stream: an event's text lags while a possible start of a stop string is held back.
        unstopped = SamplingParams(skip_special_tokens=output.request.sampling.skip_special_tokens)
        self._offset_stream = TextStream(model.tokenizer, unstopped, output.request.prompt)

    def new_text(self, event: Event) -> Object | None:
        text = event.text if self._begun else self._echo + event.text
        self._begun = True
        return {"text": text} if text else None

    def whole_text(self) -> Object:
        return {"text": self._echo + self.output.reply.content}

    def logprob_entries(self, event: Event) -> Iterator[Object]:
        if event.delta.prompt_logprobs:
            yield from map(self._entry, event.delta.prompt_logprobs, self._prompt_offsets())
        for position in event.logprobs:
            yield self._entry(position, self._offset)
            self._offset += len(self._offset_stream.push(position.token))

    def format_logprobs(self, entries: list[Object]) -> Object:
        return {column: [entry[column] for entry in entries] for column in _COLUMNS}

    def _prompt_offsets(self) -> list[int]:
        """Where each prompt token starts in the echo.

        They are counted back from the prompt's end, because the tokenizer may put a BOS and a space before its start.
        """
        stream = TextStream(self._tokenizer, SamplingParams(skip_special_tokens=False), [])
        *starts, end = accumulate((len(stream.push(token)) for token in self.output.request.prompt), initial=0)
        added = end + len(stream.flush()) - len(self._echo)
        return [max(0, start - added) for start in starts]

    def _entry(self, position: TokenLogprob, offset: int) -> Object:
        top: dict[str, float] = {}
        for token, logprob in position.top:
            # A letter's token and its byte-fallback token have the same name. Keep the likelier one, which is first.
            top.setdefault(self._name(token), logprob)
        return {
            "tokens": self._name(position.token),
            "token_logprobs": position.logprob,
            "top_logprobs": None if position.logprob is None else top,
            "text_offset": offset,
        }


def _token_name(tokenizer: Tokenizer, token: int) -> str:
    """The token's text. Part of a character is spelled in bytes, as OpenAI does, so such tokens are distinct keys."""
    raw = tokenizer.token_bytes(token)
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _as_ids(prompt: str | list[int], model: ServedModel) -> str | list[int]:
    return model.encode(prompt, add_special_tokens=False) if isinstance(prompt, str) else prompt


def _as_text(prompt: str | list[int], tokenizer: Tokenizer) -> str:
    return prompt if isinstance(prompt, str) else tokenizer.decode(prompt, skip_special_tokens=False)
