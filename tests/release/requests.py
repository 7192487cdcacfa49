"""The requests whose replies are pinned. A new release adds to them, and changes none."""

import json
import re

TEXT = "one two one two one two"
# Greedy, and of a fixed length, so that every machine's replies have the same keys.
_SHORT = {"temperature": 0, "ignore_eos": True}
GENERATE = {"text": TEXT, "sampling_params": {"max_new_tokens": 4, **_SHORT}}
COMPLETION = {"prompt": TEXT, "max_tokens": 4, **_SHORT}
CHAT = {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 4, **_SHORT}
ALL_LOGPROBS = {
    "return_logprob": True,
    "logprob_start_len": 0,
    "top_logprobs_num": 2,
    "token_ids_logprob": [5],
    "return_text_in_logprobs": True,
}

_SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"], "additionalProperties": False}
_FUNCTION = {"name": "f", "description": "Does nothing.", "parameters": _SCHEMA}
TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
_WRITTEN_CALL = re.escape('<tool_call>{"name":"f","arguments":{"a":1}}</tool_call>')
_TO_THE_END = {"ignore_eos": False, "max_tokens": 200}
_DETAILS = {"return_spec_tokens_details": True, "stream_options": {"include_usage": True}}
_ALWAYS_A = {"logit_bias": {"64": 100}}  # token 64 is the letter a

# Each is sent whole and streamed.
GENERATING = {
    "/generate": {
        "plain": GENERATE,
        "with logprobs": GENERATE | ALL_LOGPROBS,
        "a batch": GENERATE | {"text": ["a", "b"]},
        "to a stop string": {"text": TEXT, "sampling_params": {"stop": "aa", **_ALWAYS_A}},
    },
    "/v1/completions": {
        "plain": COMPLETION,
        "with details": COMPLETION | _DETAILS | {"logprobs": 2, "echo": True},
        "to a stop string": COMPLETION | _ALWAYS_A | {"stop": "aa"},
    },
    "/v1/chat/completions": {
        "plain": CHAT | _ALWAYS_A | {"stream_options": {"continuous_usage_stats": True}},
        "with details": CHAT | _ALWAYS_A | _DETAILS | {"logprobs": True, "top_logprobs": 2, "n": 2},
        "reasoning": CHAT | _ALWAYS_A | {"chat_template_kwargs": {"think": True}},
        "a tool call": CHAT | _TO_THE_END | {"tools": TOOLS, "regex": _WRITTEN_CALL},
    },
}

# Each list holds (field, value). A value is tried on its own, in the route's plain request.
_SAMPLING = [
    ("temperature", 0.5),
    ("temperature", 1),
    ("top_p", 0.9),
    ("top_k", 5),
    ("top_k", -1),
    ("top_k", 5.0),
    ("min_p", 0.1),
    ("frequency_penalty", -0.5),
    ("presence_penalty", 0.5),
    ("repetition_penalty", 1.1),
    ("stop", "x"),
    ("stop", ["x", "y"]),
    ("stop", []),
    ("stop_token_ids", [5]),
    ("ignore_eos", False),
    ("no_stop_trim", True),
    ("skip_special_tokens", False),
    ("spaces_between_special_tokens", False),
    ("stream_interval", 2),
    ("logit_bias", {"5": 2, "6": -1.5}),
    ("regex", "[a-z]+"),
    ("regex", ""),
    ("ebnf", 'root ::= "a"+'),
    ("json_schema", _SCHEMA),
    ("json_schema", json.dumps(_SCHEMA)),
    ("n", 2),
    ("n", 2.0),
    # What Tercel lacks is accepted while it is off or empty.
    ("stop_regex", []),
    ("structural_tag", ""),
    ("beam_width", 1),
    ("custom_params", {}),
    ("watermark", False),
]
SAMPLING_PARAMS = [*_SAMPLING, ("max_new_tokens", 0), ("min_new_tokens", 2), ("sampling_seed", 2**63)]
_EVERY_ROUTE = [
    ("stream", False),
    ("rid", "name"),
    ("rid", ["name"]),
    ("cache_salt", "salt"),
    ("extra_key", "key"),
    ("speculate", False),
    ("routed_dp_rank", 0),
    ("a_field_that_nobody_knows", 1),
    *[(name, []) for name in ("input_embeds", "image_data", "video_data", "audio_data")],
    *[(name, "") for name in ("lora_path", "custom_logit_processor", "session_id", "bootstrap_host")],
    *[(name, None) for name in ("session_params", "bootstrap_port", "bootstrap_room")],
    *[(name, False) for name in ("return_hidden_states", "return_routed_experts", "return_prompt_token_ids")],
    ("priority", 0),
    ("disagg_prefill_dp_rank", 0),
]
GENERATE_FIELDS = [
    *_EVERY_ROUTE,
    *ALL_LOGPROBS.items(),
    ("text", ["a", "b"]),
    ("sampling_params", [{"max_new_tokens": 1}]),
    ("return_logprob", [True]),
    ("logprob_start_len", [-1]),
    ("top_logprobs_num", [1]),
    ("token_ids_logprob", [[5]]),
    ("cache_salt", ["salt"]),
    ("extra_key", ["key"]),
    ("speculate", [False]),
    ("routed_dp_rank", [0]),
    ("prediction", "one"),
    ("prediction", ["one"]),
]
_OPENAI_FIELDS = [
    *_EVERY_ROUTE,
    *_SAMPLING,
    ("model", "any name"),
    ("user", "someone"),
    ("max_tokens", 2.0),
    ("min_tokens", 2),
    ("seed", -1),
    ("stream_options", {"include_usage": True, "continuous_usage_stats": False, "include_obfuscation": False}),
    ("return_spec_tokens_details", True),
    ("return_token_ids", False),
    ("return_cached_tokens_details", False),
    ("prediction", {"type": "content", "content": "one"}),
    ("prediction", {"content": [{"type": "text", "text": "one"}]}),
    ("response_format", {}),
    ("response_format", {"type": "text"}),
    ("response_format", {"type": "json_object"}),
    ("response_format", {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": _SCHEMA}}),
]
COMPLETION_FIELDS = [
    *_OPENAI_FIELDS,
    ("prompt", ["a", "b"]),
    ("prompt", [1, 2]),
    ("prompt", [[1, 2], [3]]),
    ("max_tokens", 0),
    ("echo", True),
    ("logprobs", 0),
    ("logprobs", 20),
    ("suffix", ""),
    ("best_of", 1),
]
_USER = {"role": "user", "content": "a"}
CHAT_FIELDS = [
    *_OPENAI_FIELDS,
    ("messages", [{"role": "system", "content": "a"}, {"role": "developer", "content": "a"}, _USER]),
    ("messages", [{"role": "user", "name": "someone", "content": [{"type": "text", "text": "a"}]}]),
    ("messages", [_USER, {"role": "assistant", "content": [{"type": "refusal", "refusal": "no"}]}, _USER]),
    ("messages", [_USER, {"role": "assistant", "reasoning_content": "a", "tool_calls": None}, _USER]),
    ("messages", [_USER, {"role": "assistant", "tool_calls": [_CALL]}, {"role": "tool", "content": "1"}]),
    ("max_completion_tokens", 2),
    ("logprobs", True),
    ("top_logprobs", 0),
    ("tools", []),
    ("tools", [{"function": {"name": "f"}}]),
    ("tools", [{"type": "function", "function": _FUNCTION | {"strict": True}}]),
    ("tool_choice", "auto"),
    ("tool_choice", "none"),
    ("tool_choice", "required"),
    ("tool_choice", {"type": "function", "function": {"name": "f"}}),
    ("parallel_tool_calls", False),
    ("separate_reasoning", False),
    ("stream_reasoning", True),
    ("reasoning_effort", "low"),
    ("chat_template_kwargs", {"enable_thinking": False}),
    ("continue_final_message", True),
    ("add_generation_prompt", False),
    ("modalities", ["text"]),
    ("return_meta_info", False),
    ("echo", False),
    *[(name, None) for name in ("functions", "function_call", "audio", "web_search_options", "moderation")],
    ("input_ids", []),
]
