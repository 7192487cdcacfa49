"""The request fields that Messages and Responses share."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import field

from tercel.core.errors import ContextLengthExceeded
from tercel.protocol.events import Generation
from tercel.protocol.extensions import UNSUPPORTED_FIELDS, joined_salt
from tercel.protocol.fields import Object
from tercel.protocol.model import ServedModel
from tercel.protocol.openai.dialects import VLLM_FIELDS, DialectSampling
from tercel.protocol.request import Chat, GenerationRequest, Prompt


class TurnBody(DialectSampling, kw_only=True):
    unsupported: ClassVar[Mapping[str, object]] = {
        **UNSUPPORTED_FIELDS,
        **VLLM_FIELDS,
        **DialectSampling.unsupported,
        "n": 1,
    }

    stream: bool = False
    # SGLang's and Tercel's extensions:
    sampling_seed: int | None = field(default=None, name="seed")
    chat_template_kwargs: Object = field(default_factory=dict)
    cache_salt: str = ""
    extra_key: str = ""
    speculate: bool = True

    def prepare(self, model: ServedModel, chat: Chat, reply_id: str) -> Generation:
        prompt = Prompt(
            chat,
            self.to_params({**model.sampling_defaults, "max_new_tokens": None}),
            cache_salt=joined_salt(self.cache_salt, self.extra_key),
            speculate=self.speculate,
            fit_to_context=True,  # agents ask for the 32,000 tokens or more that a hosted model may write
        )
        return model.prepare(GenerationRequest([prompt], reply_id))


def check_history_length(model: ServedModel, history: object) -> None:
    """Refuse a list with more entries than the context has tokens, without the time that reading it would take."""
    if isinstance(history, list) and len(history) > model.info.context_length:
        raise ContextLengthExceeded(len(history), model.info.room, note="That counts one token for each message.")
