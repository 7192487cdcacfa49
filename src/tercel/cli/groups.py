"""The headings under which --help lists flags."""

from dataclasses import fields

from tercel.cli.answer_flags import AnswerFlags
from tercel.core.config import EngineConfig
from tercel.fleet.config import RouterConfig
from tercel.fleet.dynamo.config import DynamoConfig
from tercel.protocol.chat_config import ChatConfig
from tercel.server.config import ServerConfig

# A field gets the heading of the first dataclass that has it, so a base class must come before its subclasses.
_BY_DATACLASS: dict[type, str] = {
    AnswerFlags: "Answers",
    ChatConfig: "Chat format",
    ServerConfig: "Server",
    RouterConfig: "Workers",
    DynamoConfig: "Dynamo",
    EngineConfig: "Memory, caching and scheduling",
}
# The engine has too many flags for one heading. Each heading here takes the flags that start with its prefixes.
_BY_PREFIX = {
    "Model": ("model_", "revision", "download_", "load_", "dtype", "quantization", "disable_weight_", "context_"),
    "Device": ("device", "threads", "cuda_", "disable_cuda_", "disable_overlap_"),
    "Speculation": ("speculative_", "disable_draft_"),
    "Parallelism": ("dp_", "tp_", "ep_", "attn_dp_", "enable_dp_", "moe_", "nnodes", "node_", "dist_"),
    "Disaggregation": ("disaggregation_",),
    "Answers": ("return_",),
}

ORDER = (
    "Arguments",
    "Options",
    "Workers",
    "Dynamo",
    "Model",
    "Server",
    "Answers",
    "Chat format",
    "Device",
    "Speculation",
    "Memory, caching and scheduling",
    "Parallelism",
    "Disaggregation",
)


def group_of(config: type, name: str) -> str | None:
    """The heading for a field of a dataclass, or None for the plain "Options"."""
    if config not in _BY_DATACLASS:
        return None
    if config is EngineConfig:
        for heading, prefixes in _BY_PREFIX.items():
            if name.startswith(prefixes):
                return heading
    return next(heading for owner, heading in _BY_DATACLASS.items() if name in {entry.name for entry in fields(owner)})
