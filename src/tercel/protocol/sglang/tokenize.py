"""POST /tokenize and /detokenize."""

from tercel.core.errors import RequestError
from tercel.protocol.budget import MAX_CALL_CHARACTERS, Total
from tercel.protocol.fields import Object, WireStruct
from tercel.protocol.model import ServedModel
from tercel.protocol.openai.chat import ChatBody
from tercel.protocol.openai.thinking import ThinkingFields
from tercel.protocol.request import split_prompts


class TokenizeBody(WireStruct):
    prompt: str | list[str]
    add_special_tokens: bool = True


class DetokenizeBody(WireStruct):
    tokens: list[int] | list[list[int]]
    skip_special_tokens: bool = True


def tokenize(model: ServedModel, values: Object) -> Object:
    limit = {"max_model_len": model.info.room}
    if values.get("prompt") is None and values.get("messages") is not None:
        ids = _chat_tokens(model, values)
        return {"tokens": ids, "count": len(ids), **limit}
    body = TokenizeBody.read(values)
    texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    model.check_count(len(texts))
    total = Total("tokens", model.max_call_tokens)
    tokens = []
    for text in texts:
        tokens.append(model.encode(text, add_special_tokens=body.add_special_tokens))
        total.add(len(tokens[-1]))
    if isinstance(body.prompt, str):
        return {"tokens": tokens[0], "count": len(tokens[0]), **limit}
    return {"tokens": tokens, "count": [len(ids) for ids in tokens], **limit}


def detokenize(model: ServedModel, values: Object) -> Object:
    body = DetokenizeBody.read(values)
    batch, is_batch = split_prompts(body.tokens)
    model.check_count(len(batch))
    total = Total("characters", MAX_CALL_CHARACTERS)  # one token may have hundreds of characters
    texts = []
    for ids in batch:
        assert not isinstance(ids, str)
        if len(ids) > model.info.context_length:
            raise RequestError(f"tokens is longer than the context length of {model.info.context_length}")
        if not all(0 <= token < model.info.vocab_size for token in ids):
            raise RequestError(f"tokens has an id outside the vocabulary of {model.info.vocab_size}")
        texts.append(model.tokenizer.decode(ids, body.skip_special_tokens))
        total.add(len(texts[-1]))
    return {"text": texts if is_batch else texts[0]}


def _chat_tokens(model: ServedModel, values: Object) -> list[int]:
    body = ChatBody.read(values | {"add_special_tokens": None})  # ignored: the template adds special tokens
    return model.chat_tokens(body.to_chat(model, ThinkingFields.read(values).resolve()))
