"""What the `cuda` backend can serve. This is checked before any weights are read."""

from dataclasses import replace

from tercel.backends import Unsupported
from tercel.backends.cuda import device
from tercel.backends.cuda.backend import CudaBackend
from tercel.backends.cuda.self_check import check_kernels
from tercel.core.config import EngineConfig
from tercel.loader.config import read_config
from tercel.loader.hub import find_text_files
from tercel.loader.preflight import find_target


def check_support(config: EngineConfig, progress: bool) -> None:
    """Raise `Unsupported` for what only the CPU can serve."""
    for lacking, flag in (
        (config.quantization == "int4", "--quantization int4"),
        (config.speculative_draft_model_quantization == "int4", "--speculative-draft-model-quantization int4"),
        (config.chunked_prefill_size < 0, "--chunked-prefill-size -1"),
        (config.prompt_cache_dir, "--prompt-cache-dir"),  # copying a page from the device would wait for a step
    ):
        if lacking:
            raise Unsupported(f"it does not support {flag}")
    gpu = device.Gpu()
    needed = config.dp_size * config.ranks_per_node
    if gpu.count < needed:
        raise Unsupported(f"{needed} GPUs are needed, one for each rank of each replica, but there are {gpu.count}")
    model = read_config(find_text_files(config.model_path, config.revision, config.download_dir, progress=progress))
    if all(group.recurrent for group in model.cache_layout.groups):
        raise Unsupported("it does not support a model with no attention layer")
    if needed > 1:  # a replica or a rank whose own check fails cannot move to the CPU without the others
        with device.reporting_failures(compiling=True):
            check_kernels(CudaBackend(gpu, config.threads))
    find_target(replace(config, device="cuda"), progress)  # once, before ranks or replicas start
