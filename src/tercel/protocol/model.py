"""The model as the wire formats see it: it tokenises and checks a `GenerationRequest`."""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from tercel.core.errors import ContextLengthExceeded, RequestError
from tercel.core.info import EngineInfo
from tercel.core.reading import stop_if_abandoned
from tercel.core.request import Request, SamplingParams
from tercel.protocol.budget import MAX_CALL_TOKENS, CallBudget
from tercel.protocol.chat import ChatRenderer
from tercel.protocol.chat_config import ChatConfig
from tercel.protocol.events import Generation, Output
from tercel.protocol.request import Chat, GenerationRequest, Prompt
from tercel.text.parsers import ReplyParser
from tercel.text.tokenizer import Tokenizer

MAX_LABEL_LENGTH = 256
MAX_CHARACTERS_PER_TOKEN = 32  # a prompt with more than this per token of context is refused without being tokenised
_SAMPLE_CHARACTERS = 16 << 10  # how much of such a prompt is tokenised, to estimate its length for the error


@dataclass(slots=True)
class ServedModel:
    name: str
    info: EngineInfo
    tokenizer: Tokenizer
    chat: ChatRenderer
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)  # for chats
    max_sequences: int | None = None  # in one call: prompts times choices. None lifts every limit on a call.
    incremental_streaming: bool = False  # whether /generate streams only what is new
    max_call_tokens: int = MAX_CALL_TOKENS
    encodes_logprobs: bool = False  # whether replies hold logprobs as JSON text, which only a server can use

    @classmethod
    def from_config(cls, info: EngineInfo, tokenizer: Tokenizer, config: ChatConfig) -> Self:
        """The model with the chat flags applied. It has no limits on a call until a server sets them."""
        return cls(
            info.config.model_path,
            info,
            tokenizer,
            ChatRenderer.from_config(info.model_folder, tokenizer, config),
            info.sampling_defaults if config.sampling_defaults == "model" else {},
        )

    def prepare(self, request: GenerationRequest) -> Generation:
        """Make a checked engine request for each choice of each prompt. Raises `RequestError`."""
        sequences = sum(prompt.choices for prompt in request.prompts)
        self.check_count(sequences)
        call = uuid.uuid4().hex if sequences > 1 else ""
        budget = CallBudget(request.prompts, self.info.room, self.max_call_tokens) if self.max_sequences else None
        predictions = {  # prompts often share one
            text: self._encode_prediction(text)
            for text in dict.fromkeys(prompt.prediction for prompt in request.prompts)
        }
        outputs: list[Output] = []
        for name, prompt in zip(_prompt_names(request), request.prompts, strict=True):
            first, new_parser = self._first_choice(prompt, predictions[prompt.prediction])
            self.info.check(first)
            if budget:
                budget.admit(first, prompt.choices)
            for choice in range(prompt.choices):
                rid = name if prompt.choices == 1 else f"{name}_{choice}"
                hand_off = None if choice else first.hand_off  # later choices wait for the pages of the first
                sequence = replace(first, rid=rid, choice=choice, hand_off=hand_off, call=call)
                outputs.append(Output(len(outputs), sequence, new_parser() if new_parser else None))
        if len({output.request.rid for output in outputs}) < len(outputs):
            raise RequestError("rid has duplicates")
        return Generation(outputs)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenise a prompt, unless it has far too many characters to fit."""
        stop_if_abandoned()
        self._check_characters(text)
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def chat_tokens(self, chat: Chat) -> list[int]:
        """The prompt that `prepare` makes of this chat, whether or not it fits."""
        return self._first_choice(Prompt(chat, SamplingParams()), [])[0].prompt

    def check_count(self, sequences: int) -> None:
        """Refuse a call with too many sequences. Call this before any work that grows with their number."""
        if self.max_sequences is not None and sequences > self.max_sequences:
            raise RequestError(f"prompts times n is {sequences}; the limit for one call is {self.max_sequences}")

    @property
    def _max_characters(self) -> int:
        return self.info.context_length * MAX_CHARACTERS_PER_TOKEN

    def _check_characters(self, text: str) -> None:
        if len(text) > self._max_characters:
            sample = text[:_SAMPLE_CHARACTERS]
            estimate = len(self.tokenizer.encode(sample, add_special_tokens=False)) * len(text) // len(sample)
            note = f"That count is an estimate, since {len(text)} characters are too many to tokenise."
            raise ContextLengthExceeded(max(estimate, self.info.room + 1), self.info.room, note=note)

    def _encode_prediction(self, text: str) -> list[int]:
        stop_if_abandoned()
        if len(text) > self._max_characters:
            raise RequestError(f"prediction has {len(text)} characters; the limit is {self._max_characters}")
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _first_choice(self, prompt: Prompt, prediction: list[int]) -> tuple[Request, Callable[[], ReplyParser] | None]:
        """The prompt as an engine request with no `rid` yet, and a parser factory if its replies are to be parsed."""
        sampling = prompt.sampling
        new_parser = None
        if isinstance(prompt.content, Chat):
            rendered = self.chat.render(prompt.content, sampling)
            stop_if_abandoned()
            self._check_characters(rendered.text)
            tokens = self.chat.encode(prompt.content, rendered)
            sampling = rendered.sampling
            new_parser = rendered.new_parser
        elif isinstance(prompt.content, str):
            tokens = self.encode(prompt.content)
        else:
            tokens = list(prompt.content)
        if prompt.fit_to_context and sampling.max_new_tokens is not None:
            room = max(self.info.room - len(tokens), 1)
            sampling = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, room))
        request = Request(
            rid="",
            prompt=tokens,
            sampling=sampling,
            logprobs=prompt.logprobs,
            cache_salt=prompt.cache_salt,
            speculate=prompt.speculate,
            dp_rank=prompt.dp_rank,
            prediction=prediction,
            hand_off=prompt.hand_off,
        )
        return request, new_parser


def check_label(name: str, value: str) -> None:
    if len(value) > MAX_LABEL_LENGTH:
        raise RequestError(f"{name} may have at most {MAX_LABEL_LENGTH} characters")


def _prompt_names(request: GenerationRequest) -> list[str]:
    rid = request.rid
    count = len(request.prompts)
    if isinstance(rid, str):
        check_label("rid", rid)
        return [rid] if count == 1 else [f"{rid}_{index}" for index in range(count)]
    if len(rid) != count:
        raise RequestError(f"rid has {len(rid)} values for {count} prompts")
    for name in rid:
        check_label("rid", name)
    return rid
