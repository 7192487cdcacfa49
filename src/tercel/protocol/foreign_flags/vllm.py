"""vLLM's common flags, other than those that it shares with SGLang."""

from tercel.protocol.foreign_flags.table import Table

ALIASES = {
    "max_model_len": "context_length",
    "max_num_seqs": "max_running_requests",
    "max_num_batched_tokens": "chunked_prefill_size",
    "gpu_memory_utilization": "mem_fraction_static",
    "block_size": "page_size",
    "enforce_eager": "disable_cuda_graph",
    "no_enable_prefix_caching": "disable_radix_cache",
    "speculative_model": "speculative_draft_model_path",
    "num_speculative_tokens": "speculative_num_steps",
    "enable_log_requests": "log_requests",
    "uvicorn_log_level": "log_level",
    "-tp": "tp_size",
    "-dp": "dp_size",
    "-pp": "pp_size",
    "-q": "quantization",
    "-i": "input",
    "input_file": "input",
    "-o": "output",
    "output_file": "output",
}
AUTOMATIC_VALUES = {"max_model_len": ("-1", "auto")}

REFUSED: Table = {
    "use --speculative-draft-model-path, --speculative-algorithm and --speculative-num-steps": {
        "speculative_config": None
    },
    "use --max-total-tokens, which counts tokens": dict.fromkeys(("kv_cache_memory_bytes", "num_gpu_blocks_override")),
    "use --chunked-prefill-size -1": {"no_enable_chunked_prefill": False},
    "use --sampling-defaults model or openai": {"generation_config": "auto", "override_generation_config": None},
    "send chat_template_kwargs with each request": {"default_chat_template_kwargs": None},
    "use --dist-init-addr HOST:PORT": dict.fromkeys(("master_addr", "master_port")),
    "--allowed-origins allows GET and POST, with every header and no cookies": {
        **dict.fromkeys(("allowed_methods", "allowed_headers")),
        "allow_credentials": False,
    },
    "use --disaggregation-mode": {"kv_transfer_config": None},
    "the model's own files are used as they are": {
        "tokenizer_mode": "auto",
        **dict.fromkeys(("tokenizer", "hf_overrides", "rope_scaling")),
    },
    "the whole model is on one --device": {"cpu_offload_gb": 0},
    "LoRA adapters are not supported": dict.fromkeys(("lora_modules", "max_loras", "max_lora_rank")),
    "only text generation is supported": {"task": "generate", "runner": "generate"},
}
IGNORED: Table = {
    "this is always on": {
        **dict.fromkeys(("enable_prefix_caching", "enable_chunked_prefill", "enable_auto_tool_choice"), False),
        **dict.fromkeys(("enable_prompt_tokens_details", "enable_expert_parallel", "async_scheduling"), False),
    },
    "--log-level and --log-requests say what is logged": dict.fromkeys(
        ("disable_log_requests", "disable_log_stats", "disable_uvicorn_access_log"), False
    ),
    "Tercel has its own kernels and processes": {
        "disable_custom_all_reduce": False,
        **dict.fromkeys(("compilation_config", "distributed_executor_backend")),
    },
    "grammars always use llguidance": {"guided_decoding_backend": "guidance"},
    "a request that loses its pages computes them again": {"swap_space": 0},
    "only the text model is loaded": {"language_model_only": False, "limit_mm_per_prompt": None},
    "a request's own seed makes it repeatable": {"seed": None},
}
