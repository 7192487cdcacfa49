"""What the routes need, once the model has loaded."""

import time
from dataclasses import replace

from tercel.core.info import EngineInfo
from tercel.protocol.budget import MAX_CALL_TOKENS
from tercel.protocol.model import ServedModel
from tercel.server.config import ServerConfig
from tercel.server.engine_client import EngineClient
from tercel.server.held_logprobs import HeldLogprobs
from tercel.server.metrics import Metrics
from tercel.server.open_files import max_open_requests
from tercel.text.tokenizer import Tokenizer

MAX_SEQUENCES_PER_CALL = 1024


class Service:
    def __init__(
        self, engine_client: EngineClient, info: EngineInfo, config: ServerConfig, is_router: bool = False
    ) -> None:
        self.engine_client = engine_client
        self.info = info
        self.config = config
        self.created = int(time.time())
        self.held_logprobs = HeldLogprobs()
        model = ServedModel.from_config(info, Tokenizer(info.model_folder), config)
        self.chat_format = model.chat.format  # read now, so that a bad template or parser stops the start
        self.model = replace(
            model,
            name=config.served_model_name or model.name,
            incremental_streaming=config.incremental_streaming_output,
            max_call_tokens=max(MAX_CALL_TOKENS, config.max_request_bytes // 2),  # the most ids that a body can hold
            encodes_logprobs=True,
        )
        self._max_open_requests = max_open_requests(is_router)
        self.set_capacity(engine_client.capacity)
        self.metrics = Metrics(info, engine_client.tracker.load, self.model.name, is_router)

    def set_capacity(self, wanted: int) -> None:
        """Allow up to `wanted` open requests, or fewer if the limit on open files has no room for so many."""
        self.engine_client.capacity = min(wanted, self._max_open_requests)
        self.model.max_sequences = min(MAX_SEQUENCES_PER_CALL, self.engine_client.capacity)
