"""The model card: what this worker tells the frontend."""

import asyncio
import json
import logging
from pathlib import Path

from dynamo.llm import (
    FpmEventSubscriber,
    ModelInput,
    ModelRuntimeConfig,
    ModelType,
    RouterConfig,
    RouterMode,
    WorkerType,
    register_model,
)
from dynamo.runtime import Endpoint

from tercel.core.errors import LoadError
from tercel.fleet.dynamo.agreement import PAIRING, check_partners, check_peers, has_bigram_keys
from tercel.protocol.fields import Object
from tercel.server.service import Service

logger = logging.getLogger("tercel")

# From Tercel's names for the parsers to the frontend's. In token mode, the frontend parses the replies.
_TOOL_CALL_PARSERS = {
    **{name: name for name in ("hermes", "qwen3_coder", "gemma4", "mistral", "glm45", "glm47")},
    "llama3": "llama3_json",
    "gpt-oss": "harmony",
    "deepseekv3": "deepseek_v3",
    "deepseekv31": "deepseek_v3_1",
}
_REASONING_PARSERS = {
    **{name: name for name in ("gemma4", "mistral", "glm45")},
    **dict.fromkeys(("qwen3", "deepseek-v3", "granite"), "qwen3"),
    **dict.fromkeys(("qwen3-thinking", "deepseek-r1"), "deepseek_r1"),
    "gpt-oss": "gpt_oss",
}
_FINGERPRINT = "tercel_numerics_fingerprint"
_SECONDS_TO_APPEAR = 60
# By --disaggregation-mode: the worker's type, and the types without which the frontend sends it nothing.
_ROLES: dict[str, tuple[WorkerType, list[list[WorkerType]]]] = {
    "null": (WorkerType.Aggregated, []),
    "prefill": (WorkerType.Prefill, [[WorkerType.Decode]]),
    "decode": (WorkerType.Decode, [[WorkerType.Prefill], [WorkerType.Decode]]),  # alone, it prefills for itself
}


class ModelCard:
    """Registers this worker's card. Create it early, because it learns the other workers' cards in the background."""

    def __init__(self, endpoint: Endpoint, text_mode: bool, partners: Endpoint | None) -> None:
        self._endpoint = endpoint
        self._text_mode = text_mode
        self._id = str(endpoint.connection_id())
        self._watch = FpmEventSubscriber(endpoint)  # the one view of the cards that works with every discovery backend
        self._watch.start_tracking()
        self._partners = partners and FpmEventSubscriber(partners)  # of the other role, if prefill and decode are apart
        if self._partners:
            self._partners.start_tracking()

    async def register(self, service: Service, publishes_events: bool, folder: Path) -> None:
        """Check the card against the other workers', and publish it. After an error it may be left registered."""
        if not (self._text_mode or service.info.eos_token_ids):  # the frontend would say so only in its own log
            raise LoadError("the model has no eos_token_id, without which Dynamo's frontend does not load it")
        self._check_others(service)
        role = service.info.config.disaggregation_mode
        worker_type, needs = _ROLES[role]
        source = service.model.chat.template.source
        routes = ModelType.Chat | ModelType.Completions if source else ModelType.Completions
        template = None
        if service.config.chat_template is not None and not self._text_mode:
            template = folder / "chat_template.jinja"
            template.write_text(source or "", encoding="utf-8")
        await register_model(
            ModelInput.Text if self._text_mode else ModelInput.Tokens,
            ModelType.Prefill if role == "prefill" else routes,
            self._endpoint,
            str(Path(service.info.model_folder).absolute()),
            service.model.name,
            worker_type=worker_type,
            needs=needs,
            kv_cache_block_size=service.info.config.page_size,
            # A frontend in KV mode would leave a text worker out, and answer 404.
            router_config=RouterConfig(RouterMode.LeastLoaded) if self._text_mode else None,
            runtime_config=self._runtime_config(service, publishes_events),
            custom_template_path=None if template is None else str(template),
        )
        async with asyncio.timeout(_SECONDS_TO_APPEAR):
            while self._id not in self._watch.get_model_cards():
                await asyncio.sleep(0.01)
        # Of two workers that start together, at least one now sees the other.
        self._check_others(service)
        peers = [card["runtime_config"] for card in self._cards(self._watch, service).values()]
        fingerprints = {peer.get("runtime_data", {}).get(_FINGERPRINT) for peer in peers}
        if fingerprints - {service.info.numerics_fingerprint}:
            logger.warning("Some peers compute with other numerics: a stream that migrates may continue differently")

    def close(self) -> None:
        self._watch.shutdown()
        if self._partners:
            self._partners.shutdown()

    def _check_others(self, service: Service) -> None:
        check_peers(service.info, self._text_mode, self._cards(self._watch, service))
        if self._partners:
            check_partners(service.info, self._cards(self._partners, service))

    def _runtime_config(self, service: Service, publishes_events: bool) -> ModelRuntimeConfig:
        info = service.info
        flags = service.info.config
        card = ModelRuntimeConfig()
        card.enable_eagle = has_bigram_keys(info)
        card.context_length = info.room
        card.total_kv_blocks = info.max_total_tokens // flags.page_size
        card.max_num_seqs = flags.max_running_requests
        card.max_num_batched_tokens = flags.chunked_prefill_size if flags.chunked_prefill_size > 0 else info.room
        card.data_parallel_start_rank = 0
        card.data_parallel_size = flags.attn_dp_size
        card.kv_event_publishing_enabled = publishes_events
        card.enable_local_indexer = publishes_events
        # The frontend only displays `context_length`. The token budget makes it refuse a request before streaming.
        budget = {"combined_limit": info.room, "reject_prompt_overflow": True, "reject_total_overflow": True}
        card.set_engine_specific("token_budget", json.dumps(budget))
        card.set_engine_specific(_FINGERPRINT, json.dumps(info.numerics_fingerprint))
        if self._partners:
            card.set_engine_specific(PAIRING, json.dumps(info.pairing))
        if not self._text_mode:
            form = service.chat_format
            card.tool_call_parser = _TOOL_CALL_PARSERS.get(form.tool_call_parser or "")
            card.reasoning_parser = _REASONING_PARSERS.get(form.reasoning_parser or "")
            if card.tool_call_parser is None and service.config.tool_call_parser not in (None, "auto"):
                raise LoadError(f"--tool-call-parser {form.tool_call_parser} needs --use-engine-tokenizer")
        return card

    def _cards(self, watch: FpmEventSubscriber, service: Service) -> dict[str, Object]:
        cards = {worker: json.loads(card) for worker, card in watch.get_model_cards().items()}
        cards.pop(self._id, None)
        return {worker: card for worker, card in cards.items() if card["display_name"] == service.model.name}
