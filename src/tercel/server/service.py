"""What the routes need, once the model has loaded."""

import time

from tercel.core.info import EngineInfo
from tercel.protocol.requests import RequestReader
from tercel.server.config import ServerConfig
from tercel.server.engine_client import EngineClient
from tercel.server.metrics import Metrics
from tercel.text.chat_template import ChatTemplate
from tercel.text.parsers import ChatFormat
from tercel.text.tokenizer import Tokenizer

MAX_SEQUENCES_PER_CALL = 1024


class Service:
    def __init__(self, engine_client: EngineClient, info: EngineInfo, config: ServerConfig) -> None:
        self.engine_client = engine_client
        self.info = info
        self.config = config
        self.created = int(time.time())
        self.model_name = config.served_model_name or info.config.model_path
        self.metrics = Metrics(info, engine_client.tracker.load, self.model_name)
        self.tokenizer = Tokenizer(info.model_folder)
        self.reader = RequestReader(info, self.tokenizer, min(MAX_SEQUENCES_PER_CALL, engine_client.capacity))
        self.template = ChatTemplate(info.model_folder, config.chat_template)
        self.chat_format = ChatFormat.detect(
            self.template.source, self.tokenizer, config.tool_call_parser, config.reasoning_parser
        )
