"""The flags of `tercel dynamo` that `tercel serve` lacks. The names and variables are Dynamo's."""

import re
from dataclasses import dataclass

from tercel.core.config import check_flags, flag
from tercel.core.errors import LoadError


@dataclass(slots=True)
class DynamoConfig:
    namespace: str = flag("dynamo", "Dynamo's namespace. Each model needs its own.", env="DYN_NAMESPACE")
    discovery_backend: str = flag(
        "etcd", "Where workers register.", choices=("etcd", "file", "kubernetes"), env="DYN_DISCOVERY_BACKEND"
    )
    request_plane: str = flag("tcp", "How requests travel.", choices=("tcp", "nats"), env="DYN_REQUEST_PLANE")
    use_engine_tokenizer: bool = flag(False, "Take OpenAI requests and tokenise here. No KV routing, no migration.")

    def __post_init__(self) -> None:
        check_flags(self)
        if not re.fullmatch(r"[A-Za-z0-9_-]+", self.namespace):
            raise LoadError(f"--namespace may have only letters, digits, - and _, not {self.namespace!r}")

    def endpoint(self, role: str) -> str:
        """The endpoint's name for a worker of this --disaggregation-mode."""
        return f"{self.namespace}.{'prefill' if role == 'prefill' else 'backend'}.generate"
