"""The engine's flags. The command line and `tercel.Engine` take these same names, which are SGLang's."""

import os
import sys
from dataclasses import dataclass, field, fields
from typing import Any

from tercel.core.algorithms import ALGORITHMS, DEFAULT_ALGORITHM, Algorithm
from tercel.core.errors import LoadError
from tercel.core.hand_off import is_host_address
from tercel.core.step import MAX_TREE_NODES

MAX_THREADS = 1024
DEFAULT_PROMPT_CACHE_GB = 20.0
DEFAULT_MEM_FRACTION = 0.8
AUTO_DRAFT = "auto"
_DTYPES = ("auto", "bfloat16", "float16", "half", "float32", "float")


def as_option(name: str) -> str:
    """The command-line spelling of a field's name."""
    return "--" + name.replace("_", "-")


def flag(default: Any, description: str, **limits: Any) -> Any:
    """A field with its help text, and optionally `choices`, `least` and `most`."""
    return field(default=default, metadata={"help": description, **limits})


def check_flags(config: Any) -> None:
    """Raise `LoadError` if a `flag` field of the dataclass is outside its limits."""
    for entry in fields(config):
        value = getattr(config, entry.name)
        limits = entry.metadata
        if value is None:
            continue
        name = as_option(entry.name)
        if "choices" in limits and value not in limits["choices"]:
            raise LoadError(f"{name} {value} is not supported; choose from {', '.join(limits['choices'])}")
        if "least" in limits and not value >= limits["least"]:
            raise LoadError(f"{name} must be at least {limits['least']}, not {value}")
        if "most" in limits and not value <= limits["most"]:
            raise LoadError(f"{name} must be at most {limits['most']}, not {value}")


@dataclass(slots=True)
class EngineConfig:
    """One field for each flag. Where a value is None, the engine chooses."""

    model_path: str = field(metadata={"help": "A folder, a GGUF file, or OWNER/REPO[:TAG] on the hub."})
    revision: str | None = flag(None, "The model's branch, tag or commit on the hub.")
    download_dir: str | None = flag(None, "Where downloads are kept. Default: the Hugging Face cache.")
    load_format: str = flag("auto", "dummy: random weights, to measure what a model costs.", choices=("auto", "dummy"))
    device: str = flag(
        "auto",
        "cpu: the native kernels. cuda: an NVIDIA GPU. auto: cuda if it can run. torch: their slow twin in PyTorch.",
        choices=("auto", "cpu", "cuda", "torch"),
    )
    cuda_matmul: str = flag(
        "same-answer",
        "fastest: allow cuBLAS, whose last bits depend on the batch and the tree.",
        choices=("same-answer", "fastest"),
    )
    disable_cuda_graph: bool = flag(False, "On a GPU, launch each kernel from Python.")
    disable_overlap_schedule: bool = flag(False, "On a GPU, wait for each step before planning the next.")
    threads: int | None = flag(
        None, "Compute threads. Default: the cores this process may use.", least=1, most=MAX_THREADS
    )
    dp_size: int = flag(1, "Whole replicas behind a router, for `tercel serve`.", least=1, most=256)
    tp_size: int | None = flag(None, "Ranks in all. Default: --attn-dp-size.", least=1, most=1024)
    attn_dp_size: int = flag(1, "Groups of ranks that each serve their own requests.", least=1, most=1024)
    enable_dp_attention: bool = flag(False, "The older way to say --attn-dp-size, with --dp-size.")
    ep_size: int | None = flag(None, "Ranks that share the experts: always all of them.", least=1, most=1024)
    moe_a2a_backend: str = flag("none", "Either value selects Tercel's own all-to-all.", choices=("none", "deepep"))
    nnodes: int = flag(1, "Machines that the ranks are spread over.", least=1, most=1024)
    node_rank: int = flag(0, "This machine's number. Machine 0 takes the requests.", least=0)
    dist_init_addr: str | None = flag(None, "HOST:PORT on machine 0 at which the ranks meet.")
    dist_timeout: float = flag(120.0, "Seconds after which a silent rank ends the group.", least=0.1, most=1e6)
    dtype: str = flag("auto", "The weights' float format. auto keeps the checkpoint's.", choices=_DTYPES)
    quantization: str | None = flag(None, "Quantise the weights at load, in groups.", choices=("int8", "int4"))
    disable_weight_cache: bool = flag(False, "Do not keep quantised weights in ~/.cache/tercel for the next start.")
    context_length: int | None = flag(None, "The most tokens in one request. Default: the model's.", least=2)
    max_total_tokens: int | None = flag(None, "The size of the KV pool. Default: from free memory.", least=1)
    mem_fraction_static: float = flag(
        DEFAULT_MEM_FRACTION, "The KV pool's share of the memory left by the weights.", least=0.01, most=1.0
    )
    max_running_requests: int = flag(48, "The most requests in one step.", least=1, most=4096)
    max_mamba_cache_size: int | None = flag(
        None, "A hybrid model's recurrent states, live and cached. Default: up to half of the pool's memory.", least=3
    )
    page_size: int = flag(16, "Tokens in a KV page.", least=1, most=1024)
    chunked_prefill_size: int = flag(
        512, "The most prompt tokens in one step; a CPU takes fewer to keep steps short. -1: whole prompts.", least=-1
    )
    schedule_conservativeness: float = flag(1.0, "Scales the output room that admission reserves.", least=0.0)
    disable_radix_cache: bool = flag(False, "Do not reuse the KV of earlier requests.")
    prompt_cache_dir: str | None = flag(None, "A private folder that keeps the KV of prompts for later runs too.")
    prompt_cache_gb: float = flag(DEFAULT_PROMPT_CACHE_GB, "The most that this folder may hold.", least=1e-6, most=1e6)
    kv_events_config: str | None = flag(None, 'Publish the changes of the cache for routers: {"publisher": "zmq"}.')
    return_original_logprob: bool = flag(False, "Report logprobs before temperature, penalties, bias and grammar.")
    speculative_algorithm: str | None = flag(
        None, "Default: what the draft checkpoint is; without one, the best at hand.", choices=tuple(ALGORITHMS)
    )
    speculative_draft_model_path: str | None = flag(
        None, "A smaller model, head or assistant: a name or a folder. auto: download a known one, if need be."
    )
    speculative_draft_model_revision: str | None = flag(None, "The draft's branch, tag or commit on the hub.")
    speculative_draft_model_quantization: str = flag(
        "int8", "The draft's weight format.", choices=("int8", "int4", "unquant")
    )
    speculative_token_map: str | None = flag(None, "A file, or OWNER/REPO/FILE, of the ids that the draft may propose.")
    speculative_num_steps: int | None = flag(None, "The most draft passes in a round.", least=1, most=MAX_TREE_NODES)
    speculative_eagle_topk: int | None = flag(None, "The most branches per draft pass.", least=1, most=16)
    speculative_num_draft_tokens: int | None = flag(
        None, "The most rows verified per request, the root included.", least=2, most=MAX_TREE_NODES
    )
    speculative_dspark_block_size: int | None = flag(
        None, "The most drafts in a DSPARK block. Default: the checkpoint's.", least=1, most=MAX_TREE_NODES - 1
    )
    disable_draft_search: bool = flag(False, "Do not look on this machine for a trained head or a known draft.")
    disable_draft_sharing: bool = flag(False, "Do not draft from earlier requests, even with the same cache_salt.")
    speculative_adaptive: bool = flag(True, "Size trees by measured cost, within the three shape flags.")
    disaggregation_mode: str = flag("null", "This worker's role under a router.", choices=("null", "prefill", "decode"))
    disaggregation_host: str = flag("127.0.0.1", "The IP address at which decode workers reach this prefill worker.")
    disaggregation_bootstrap_port: int = flag(0, "Its port for that. 0: any free port.", least=0, most=65535)
    disaggregation_timeout: float = flag(60.0, "Seconds to collect a hand-off, or to fetch one.", least=0.01, most=1e6)

    def __post_init__(self) -> None:
        if self.speculative_algorithm is not None:
            self.speculative_algorithm = self.speculative_algorithm.upper()
        check_flags(self)
        if self.chunked_prefill_size == 0:
            raise LoadError("--chunked-prefill-size must be positive, or -1 for no limit")
        self._settle_ranks()
        self._check_disaggregation()
        self._check_device()
        self._check_prompt_cache()

    def _check_device(self) -> None:
        if self.cuda_matmul != "same-answer" and self.device != "cuda":
            raise LoadError(f"--cuda-matmul {self.cuda_matmul} needs --device cuda")
        if self.ranks > 1 and self.load_format == "dummy":
            raise LoadError("--load-format dummy takes one rank")

    def _check_prompt_cache(self) -> None:
        if self.prompt_cache_dir is None:
            if self.prompt_cache_gb != DEFAULT_PROMPT_CACHE_GB:
                raise LoadError("--prompt-cache-gb needs --prompt-cache-dir")
            return
        self.prompt_cache_dir = os.fspath(self.prompt_cache_dir)
        if not self.prompt_cache_dir:
            raise LoadError("--prompt-cache-dir must name a folder")
        if self.disable_radix_cache:
            raise LoadError("--prompt-cache-dir excludes --disable-radix-cache")
        if self.ranks > 1:
            raise LoadError("--prompt-cache-dir takes one rank: --tp-size and --attn-dp-size must be 1")

    def _check_disaggregation(self) -> None:
        mode = self.disaggregation_mode
        address = (self.disaggregation_host, self.disaggregation_bootstrap_port)
        if mode != "prefill" and address != ("127.0.0.1", 0):
            raise LoadError("--disaggregation-host and --disaggregation-bootstrap-port are for a prefill worker only")
        if not is_host_address(self.disaggregation_host):
            raise LoadError(f"--disaggregation-host must be one IP address of this machine, not {address[0]!r}")
        if mode != "null" and self.ranks * self.dp_size > 1:
            raise LoadError("--disaggregation-mode takes one rank: --tp-size, --attn-dp-size and --dp-size must be 1")

    @property
    def algorithm(self) -> Algorithm:
        """The `ALGORITHMS` entry of --speculative-algorithm. Loading sets that flag from the draft checkpoint."""
        return ALGORITHMS[self.speculative_algorithm] if self.speculative_algorithm else DEFAULT_ALGORITHM

    @property
    def named_draft(self) -> str | None:
        """The value of --speculative-draft-model-path, or None if that is `auto`."""
        return None if self.speculative_draft_model_path == AUTO_DRAFT else self.speculative_draft_model_path

    @property
    def shares_drafts(self) -> bool:
        """Whether lookup may draft from what the target computed for other requests."""
        return not (self.disable_draft_sharing or self.disable_radix_cache)

    @property
    def chunk_size(self) -> int:
        """The most prompt tokens in one step."""
        return self.chunked_prefill_size if self.chunked_prefill_size > 0 else sys.maxsize

    @property
    def ranks(self) -> int:
        return self.tp_size or self.attn_dp_size

    @property
    def ranks_per_node(self) -> int:
        return self.ranks // self.nnodes

    def _settle_ranks(self) -> None:
        if self.enable_dp_attention and self.attn_dp_size == 1:
            self.attn_dp_size = self.dp_size
            self.dp_size = 1
        self.tp_size = self.ranks
        self.ep_size = self.ep_size or self.ranks
        for broken, problem in (
            (
                self.dp_size > 1 and self.attn_dp_size * self.nnodes > 1,
                "--dp-size excludes --attn-dp-size and --nnodes",
            ),
            (self.ranks % self.attn_dp_size, f"--attn-dp-size must divide --tp-size {self.ranks}"),
            (self.ep_size != self.ranks, f"--ep-size must equal --tp-size {self.ranks}: every rank holds some experts"),
            (self.ranks % self.nnodes, f"--nnodes must divide --tp-size {self.ranks}"),
            (self.node_rank >= self.nnodes, f"--node-rank must be below --nnodes {self.nnodes}"),
            (self.nnodes > 1 and not self.dist_init_addr, "--nnodes needs --dist-init-addr"),
        ):
            if broken:
                raise LoadError(problem)
