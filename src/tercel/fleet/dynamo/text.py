"""Text mode: the frontend passes OpenAI's request on, and the server's own code reads and answers it."""

from tercel.fleet.dynamo.guided import grammar_fields
from tercel.protocol.fields import Fields
from tercel.server.openai.chat import ChatCall
from tercel.server.openai.common import OpenAICall
from tercel.server.openai.completions import CompletionCall
from tercel.server.service import Service

# Dynamo's names for fields, and the server's.
_RENAMED = {"chat_template_args": "chat_template_kwargs", "include_stop_str_in_output": "no_stop_trim"}
_UNSUPPORTED_EXTENSIONS = dict.fromkeys(
    ("greed_sampling", "use_raw_prompt", "token_data", "max_thinking_tokens"), False
)


def read_text_call(service: Service, fields: Fields) -> OpenAICall:
    extensions = fields.child("nvext")
    extensions.refuse(_UNSUPPORTED_EXTENSIONS)
    fields.refuse({"prompt_logprobs": None})
    values = {_RENAMED.get(name, name): value for name, value in fields.values.items()}
    values |= grammar_fields(fields, "guided_")
    values["cache_salt"] = extensions.get("cache_salt", str, values.get("cache_salt"))
    if not fields.get("stream", bool, False):  # the frontend always takes chunks, and joins them itself
        values |= {"stream": True, "stream_options": {"include_usage": True}}
    return (ChatCall if "messages" in values else CompletionCall)(service, Fields(values))
