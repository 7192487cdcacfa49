"""An engine in the process of `tercel generate` or `tercel chat`."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from tercel.core.config import EngineConfig
from tercel.engine.thread import EngineThread
from tercel.offline import start_engine
from tercel.protocol.chat_config import ChatConfig
from tercel.protocol.model import ServedModel


@dataclass(frozen=True, slots=True)
class Session:
    model: ServedModel
    engine: EngineThread

    def acceptance(self) -> str:
        load = self.engine.tracker.load
        per_pass = 1 + load.accepted_drafts / max(load.verify_count, 1)
        return f"{load.accepted_drafts} of {load.proposed_drafts} drafts accepted, {per_pass:.2f} tokens per pass"


@contextlib.contextmanager
def open_session(config: EngineConfig, chat: ChatConfig) -> Iterator[Session]:
    session = Session(*start_engine(config, chat, progress=True))
    try:
        yield session
    finally:
        session.engine.stop()
