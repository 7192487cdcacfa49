"""Logs the settings in effect at start-up, as resolved from the flags and the model's files."""

import logging

from tercel.core.config import EngineConfig
from tercel.core.info import EngineInfo
from tercel.server.config import ServerConfig
from tercel.server.origins import read_origins
from tercel.server.service import Service

logger = logging.getLogger("tercel")


def log_settings(service: Service) -> None:
    log_engine_settings(service.info)
    logger.info("Chat: %s", describe_chat(service))
    logger.info("Access: %s", describe_access(service.config))


def log_engine_settings(info: EngineInfo) -> None:
    logger.info("Model: %s", _model(info))
    logger.info("Backend: %s", _backend(info))
    logger.info("Speculation: %s", _speculation(info.config))
    if info.drafter_reason:
        logger.info("Drafter: %s", info.drafter_reason)
    if info.drafter_advice:
        logger.info("For more speed: %s", info.drafter_advice)
    logger.info("Limits: %s", _limits(info))
    logger.info("Prompt cache: %s", _prompt_cache(info.config))


def _model(info: EngineInfo) -> str:
    weights = "random weights" if info.config.load_format == "dummy" else "weights"
    return f"{info.config.model_path} ({info.architecture}), {weights} in {info.weight_format}"


def _backend(info: EngineInfo) -> str:
    config = info.config
    words = f"{config.device} ({info.instruction_set}), threads {config.threads}"
    if config.ranks > 1:
        words += f", ranks {config.ranks}"
    if config.disaggregation_mode != "null":
        words += f", as a {config.disaggregation_mode} worker"
    return words


def _speculation(config: EngineConfig) -> str:
    if config.speculative_algorithm == "NONE":
        return "off"
    draft = f" with {config.speculative_draft_model_path}" if config.speculative_draft_model_path else ""
    return f"{config.speculative_algorithm}{draft}, {'adaptive' if config.speculative_adaptive else 'fixed'} trees"


def _limits(info: EngineInfo) -> str:
    words = f"context length {info.context_length}, KV pool {info.max_total_tokens} tokens"
    if states := info.config.max_mamba_cache_size:
        words += f" and {states} recurrent states"
    if info.room < info.context_length:
        words += f" (so a request may have only {info.room} tokens)"
    return f"{words}, running requests {info.config.max_running_requests}"


def describe_chat(service: Service) -> str:
    if service.config.chat_template is not None:
        template = "the template of --chat-template"
    elif service.model.chat.template.source is not None:
        template = "the model's template"
    else:
        return "the model has no template, so only plain prompts work (--chat-template)"
    tools = service.chat_format.tool_call_parser or "none"
    reasoning = service.chat_format.reasoning_parser or "none"
    return f"{template}, tool-call parser {tools}, reasoning parser {reasoning}"


def _prompt_cache(config: EngineConfig) -> str:
    if config.disable_radix_cache:
        return "off"
    if config.prompt_cache_dir is None:
        return "in memory only (--prompt-cache-dir)"
    return f"in memory, and up to {config.prompt_cache_gb:g} GB in {config.prompt_cache_dir}"


def describe_access(config: ServerConfig) -> str:
    origins = ", ".join(read_origins(config.allowed_origins)) or "none"
    return f"{'no API key' if config.api_key is None else 'by API key'}, allowed origins {origins}"
