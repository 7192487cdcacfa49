"""What is compared: the models, their files on both sides, and this machine."""

import os
import platform
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tercel import __version__
from tercel.backends.cpu import CpuBackend
from tercel.bench.machine import cpu_name
from tercel.core.errors import TercelError
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.hub import find_model
from tercel.loader.matrix_formats import packed_size

from .peers import LLAMA

SMOLLM2 = "HuggingFaceTB/SmolLM2-{}-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Tercel's formats, and the file that the peers read beside each. In Q4_K_M, Tercel reads that file too.
GGUF_TYPES = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0", "Q4_K_M": "Q4_K_M"}


@dataclass(slots=True)
class Setup:
    llama_bin: Path
    gguf_folder: Path
    backend: CpuBackend
    ik_bin: Path | None = None

    def gguf(self, model: str, fmt: str) -> Path:
        return self.gguf_of_kind(model, GGUF_TYPES[fmt])

    def gguf_of_kind(self, model: str, kind: str) -> Path:
        return _existing(self.gguf_folder / f"{Path(model).name}-{kind}.gguf")

    def program(self, name: str) -> Path:
        return _existing(self.llama_bin / name)

    def server(self, peer: str) -> Path:
        if peer == LLAMA:
            return self.program("llama-server")
        if self.ik_bin is None:
            raise TercelError(f"--ik must name the folder with {peer}'s llama-server")
        return _existing(self.ik_bin / "llama-server")

    def weight_bytes(self, model: str, fmt: str) -> int:
        if fmt == "Q4_K_M":
            return packed_size(Checkpoint(self.gguf(model, fmt)), self.backend, "bf16")
        return packed_size(Checkpoint(model_folder(model)), self.backend, fmt)

    def describe(self) -> dict[str, Any]:
        version = subprocess.run([self.program("llama-server"), "--version"], capture_output=True, text=True)
        commit = subprocess.run(
            ["git", "describe", "--always", "--dirty"], capture_output=True, text=True, cwd=Path(__file__).parent
        )
        return {
            "cpu": cpu_name(),
            "cores": os.cpu_count(),
            "threads": self.backend.threads,
            "instruction_set": self.backend.instruction_set,
            "python": platform.python_version(),
            "tercel": f"{__version__} {commit.stdout.strip()}".strip(),
            "llama.cpp": (version.stderr + version.stdout).partition("version: ")[2].partition("\n")[0],
        }


def model_folder(model: str) -> Path:
    return find_model(model, None, None, progress=False)


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise TercelError(f"{path} is missing; benchmarks/README.md lists the files that are needed")
    return path.resolve()
