"""SGLang's own fields and figures, which several wire formats have."""

from tercel.protocol.events import Output
from tercel.protocol.fields import Object, refuse
from tercel.protocol.model import check_label

# For `WireStruct.unsupported`.
UNSUPPORTED_FIELDS: dict[str, object] = {
    **dict.fromkeys(("input_embeds", "image_data", "video_data", "audio_data", "lora_path", "custom_logit_processor")),
    **dict.fromkeys(("lora_id", "positional_embed_overrides", "multi_item_delimiter_indices", "max_thinking_tokens")),
    **dict.fromkeys(("session_id", "session_params", "bootstrap_host", "bootstrap_port", "bootstrap_room")),
    **dict.fromkeys(("return_hidden_states", "return_routed_experts", "return_prompt_token_ids"), False),
    **dict.fromkeys(("priority", "disagg_prefill_dp_rank"), 0),
}
_RENDER_ARGUMENTS = ("messages", "tools", "continue_final_message")


def read_template_options(chat_template_kwargs: Object) -> Object:
    """The template variables in `chat_template_kwargs`, which may not replace those that Tercel itself passes."""
    refuse(chat_template_kwargs, dict.fromkeys(_RENDER_ARGUMENTS), "chat_template_kwargs")
    return {name: value for name, value in chat_template_kwargs.items() if name not in _RENDER_ARGUMENTS}


def joined_salt(cache_salt: str, extra_key: str) -> str:
    """The engine's one salt for these two fields. Different pairs give different salts."""
    check_label("cache_salt", cache_salt)
    check_label("extra_key", extra_key)
    if extra_key or cache_salt.startswith("\0"):
        return f"\0{len(cache_salt)}:{cache_salt}{extra_key}"
    return cache_salt  # unchanged, because KV events carry it and routers hash with it


def speculation_figures(output: Output) -> Object:
    """How well speculation did for a finished sequence."""
    stats = output.speculation
    if stats is None or stats.verify_count == 0:
        return {}
    return {
        "spec_verify_ct": stats.verify_count,
        "spec_num_correct_drafts": stats.accepted,
        "spec_num_proposed_drafts": stats.proposed,
        "spec_accept_rate": stats.accepted / stats.proposed if stats.proposed else 0.0,
        "spec_accept_length": output.completion_tokens / stats.verify_count,
        "spec_correct_drafts_histogram": stats.histogram,
    }


def salt_of(values: Object) -> int:
    """A hash of an unvalidated body's `cache_salt` and `extra_key`. In /generate, either may be a list."""
    given = (values.get("cache_salt"), values.get("extra_key"))
    lists = (each if isinstance(each, list) else [each] for each in given)
    return hash(tuple(label for labels in lists for label in labels if isinstance(label, str)))
