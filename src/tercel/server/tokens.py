"""POST /tokenize and /detokenize."""

from tercel.core.errors import RequestError
from tercel.protocol.fields import Fields, Object
from tercel.protocol.requests import as_batch
from tercel.server.service import Service


def tokenize(service: Service, fields: Fields) -> Object:
    prompt = fields.require("prompt", str | list[str])
    special = fields.get("add_special_tokens", bool, True)
    texts = [prompt] if isinstance(prompt, str) else prompt
    service.reader.check_count(len(texts))
    tokens = [service.reader.encode(text, add_special_tokens=special) for text in texts]
    counts = [len(ids) for ids in tokens]
    reply: Object = (
        {"tokens": tokens[0], "count": counts[0]} if texts is not prompt else {"tokens": tokens, "count": counts}
    )
    return reply | {"max_model_len": service.info.context_length}


def detokenize(service: Service, fields: Fields) -> Object:
    tokens = fields.require("tokens", list[int] | list[list[int]])
    skip = fields.get("skip_special_tokens", bool, True)
    batch = as_batch(tokens)
    texts = []
    service.reader.check_count(len(batch))
    for ids in batch:
        if len(ids) > service.info.context_length:
            raise RequestError(f"tokens is longer than the context length of {service.info.context_length}")
        if not all(0 <= token < service.info.vocab_size for token in ids):
            raise RequestError(f"tokens has an id outside the vocabulary of {service.info.vocab_size}")
        texts.append(service.tokenizer.decode(ids, skip))
    return {"text": texts if batch is tokens else texts[0]}
