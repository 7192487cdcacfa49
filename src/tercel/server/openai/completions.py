"""POST /v1/completions."""

from itertools import accumulate
from typing import ClassVar

from tercel.core.output import Delta, TokenLogprob
from tercel.core.request import LogprobOptions, Request, SamplingParams
from tercel.protocol.fields import Fields, Object
from tercel.protocol.requests import as_batch
from tercel.protocol.sampling import read_sampling
from tercel.server.openai.common import MAX_TOP_LOGPROBS, SPELLING, Choice, OpenAICall, read_response_format
from tercel.text.stream import TextStream
from tercel.text.tokenizer import Tokenizer

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class CompletionCall(OpenAICall):
    id_prefix = "cmpl-"
    reply_object = chunk_object = "text_completion"
    no_text: ClassVar[Object] = {"text": ""}

    def read(self, fields: Fields) -> list[Request]:
        fields.refuse({"suffix": None, "best_of": self.choices_per_prompt})
        reader = self.service.reader
        prompts = as_batch(fields.require("prompt", str | list[str] | list[int] | list[list[int]]))
        reader.check_count(len(prompts) * self.choices_per_prompt)
        sampling = read_sampling(fields, {"max_new_tokens": 16}, SPELLING, read_response_format(fields))
        echo = fields.get("echo", bool, False)
        top = fields.count("logprobs", 0, MAX_TOP_LOGPROBS)
        logprobs = None if top is None else LogprobOptions(top, prompt_start=0 if echo else None)
        self._echoed = prompts if echo else None
        ids = [reader.encode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
        return [Request("", prompt, sampling, logprobs=logprobs) for prompt in ids]

    def choice(self, index: int, request: Request) -> Choice:
        tokenizer = self.service.tokenizer
        echo = self._echoed[index // self.choices_per_prompt] if self._echoed else ""
        text = echo if isinstance(echo, str) else tokenizer.decode(echo, skip_special_tokens=False)
        return _CompletionChoice(index, request, tokenizer, text)


class _CompletionChoice(Choice):
    def __init__(self, index: int, request: Request, tokenizer: Tokenizer, echo: str) -> None:
        super().__init__(index, request)
        self._tokenizer = tokenizer
        self._text = echo
        self._text_sent = 0
        self._offset = self._echo_length = len(echo)
        # A delta's pieces will not do for offsets: they lag while the start of a stop string is held back.
        unstopped = SamplingParams(skip_special_tokens=request.sampling.skip_special_tokens)
        self._ruler = TextStream(tokenizer, unstopped, request.prompt)

    def add(self, delta: Delta) -> Object | None:
        if delta.prompt_logprobs:
            self.entries += map(self._entry, delta.prompt_logprobs, self._prompt_offsets())
        for position in delta.logprobs:
            self.entries.append(self._entry(position, self._offset))
            self._offset += len(self._ruler.push(position.token))
        self._text += delta.text
        new = self._text[self._text_sent :]
        self._text_sent = len(self._text)
        return {"text": new} if new else None

    def whole(self) -> Object:
        return {"text": self._text}

    def format_logprobs(self, entries: list[Object]) -> Object:
        return {column: [entry[column] for entry in entries] for column in _COLUMNS}

    def _prompt_offsets(self) -> list[int]:
        """Counted back from the prompt's end, because the tokenizer may have put a BOS and a space before its start."""
        ruler = TextStream(self._tokenizer, SamplingParams(skip_special_tokens=False), [])
        *starts, end = accumulate((len(ruler.push(token)) for token in self.request.prompt), initial=0)
        added = end + len(ruler.flush()) - self._echo_length
        return [max(0, start - added) for start in starts]

    def _entry(self, position: TokenLogprob, offset: int) -> Object:
        top: dict[str, float] = {}
        for token, logprob in position.top:  # a letter and its fallback byte share a name, and the better one keeps it
            top.setdefault(self._name(token), logprob)
        values = self._name(position.token), position.logprob, None if position.logprob is None else top, offset
        return dict(zip(_COLUMNS, values, strict=True))

    def _name(self, token: int) -> str:
        """Parts of a character are spelled as OpenAI spells them, so that they stay apart as keys."""
        raw = self._tokenizer.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
