"""What the `cuda` backend can serve. This is checked before any weights are read."""

from tercel.backends import Unsupported
from tercel.backends.cuda import device
from tercel.core.config import EngineConfig
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tercel.loader.eagle import head_algorithm
from tercel.loader.hub import find_model

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "granitemoe", "mixtral", "qwen3_moe")


def check_support(config: EngineConfig, progress: bool) -> None:
    """Raises `Unsupported` for what only the CPU can serve."""
    for lacking, flag in (
        (config.quantization == "int4", "--quantization int4"),
        (config.speculative_draft_model_quantization == "int4", "--speculative-draft-model-quantization int4"),
        ("cuda" not in config.algorithm.devices, f"--speculative-algorithm {config.speculative_algorithm}"),
        (config.chunked_prefill_size < 0, "--chunked-prefill-size -1"),
    ):
        if lacking:
            raise Unsupported(f"it does not support {flag}")
    if (found := device.Gpu().count) < (needed := config.dp_size * config.ranks // config.nnodes):
        raise Unsupported(f"{needed} GPUs are needed, one for each rank of each replica, but there are {found}")
    folders = [find_model(config.model_path, config.revision, config.download_dir, progress)]
    if (name := config.speculative_draft_model_path) and config.algorithm.speculates:
        draft = find_model(name, config.speculative_draft_model_revision, config.download_dir, progress, is_draft=True)
        folders += [] if head_algorithm(Checkpoint(draft)) else [draft]
    for model in map(read_config, folders):
        if model.family not in _FAMILIES:
            raise Unsupported(f"it does not support {model.architecture}; its families are {', '.join(_FAMILIES)}")
