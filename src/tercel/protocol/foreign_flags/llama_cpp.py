"""The commonest flags of llama.cpp's `llama-server` and `llama-cli`."""

from tercel.protocol.foreign_flags.table import Table

ALIASES = {
    **dict.fromkeys(("-m", "-hf", "hf_repo"), "model_path"),
    **dict.fromkeys(("-c", "ctx_size"), "context_length"),
    "-t": "threads",
    **dict.fromkeys(("-np", "parallel"), "max_running_requests"),
    **dict.fromkeys(("-ub", "ubatch_size"), "chunked_prefill_size"),
    **dict.fromkeys(("-md", "model_draft", "spec_draft_model", "-hfd"), "speculative_draft_model_path"),
    **dict.fromkeys(("draft_max", "spec_draft_n_max"), "speculative_num_steps"),
    **dict.fromkeys(("-a", "alias"), "served_model_name"),
    "chat_template_file": "chat_template",
    "no_cache_prompt": "disable_radix_cache",
    **dict.fromkeys(("-sys", "system_prompt"), "system"),
    **dict.fromkeys(("-n", "n_predict"), "max_tokens"),
    "temp": "temperature",
    "-s": "seed",
}
AUTOMATIC_VALUES = {
    **dict.fromkeys(("-c", "ctx_size"), ("0",)),
    **dict.fromkeys(("-t", "-np", "parallel", "-s"), ("-1",)),
}
FLASH_ATTENTION = ("-fa", "flash_attn")  # older releases take no value after these
FLASH_ATTENTION_VALUES = ("on", "off", "auto", "0", "1")

REFUSED: Table = {
    "use --speculative-algorithm, or only name a draft": {"spec_type": None},
    "use --prompt-cache-dir": {"slot_save_path": None},
    "use --reasoning-parser": {"reasoning_format": "auto"},
    "use --tp-size": dict.fromkeys(("-ts", "tensor_split", "-sm", "split_mode")),
    "use --log-level debug": dict.fromkeys(("-v", "verbose"), False),
    "use --api-key, or set TERCEL_API_KEY": {"api_key_file": None},
    "set HF_HUB_OFFLINE=1": {"offline": False},
    "name the file by its tag, as in --model-path OWNER/REPO:Q4_K_M": dict.fromkeys(("-hff", "hf_file")),
    "give `tercel generate` the prompt after the model, or on standard input": dict.fromkeys(
        ("-p", "prompt", "-f", "file")
    ),
    "a request has its own repetition_penalty, chat_template_kwargs and reasoning_effort": {
        "repeat_penalty": 1,
        "chat_template_kwargs": None,
        "reasoning_budget": -1,
    },
    "the KV cache is float16": dict.fromkeys(("-ctk", "cache_type_k", "-ctv", "cache_type_v"), "f16"),
    "the whole model is on one --device": dict.fromkeys(("-ot", "override_tensor", "n_cpu_moe")),
    "a prompt is never cut": {"context_shift": False},
    "LoRA adapters are not supported": {"lora": None},
    "only text generation is supported": {"mmproj": None, "embedding": False, "embeddings": False},
}
IGNORED: Table = {
    "this is always on": dict.fromkeys(
        ("jinja", "metrics", "-cb", "cont_batching", "kv_unified", "no_context_shift"), False
    ),
    "the whole model is on one --device": dict.fromkeys(("-ngl", "n_gpu_layers", "gpu_layers", "-ngld")),
    "--chunked-prefill-size and --threads apply to prompts": dict.fromkeys(
        ("-b", "batch_size", "-tb", "threads_batch")
    ),
    "Tercel has its own kernels and memory": {
        **dict.fromkeys((*FLASH_ATTENTION, "mlock", "no_mmap", "no_warmup"), False),
        **dict.fromkeys(("cache_ram", "cache_reuse")),
    },
    "drafts are sized by their measured cost": dict.fromkeys(("draft_min", "draft_p_min", "spec_draft_p_min")),
    "the chat page is always served": {"no_webui": False},
}
