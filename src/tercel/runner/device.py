"""Resolves `--device`. On a machine without a GPU this imports nothing heavy, so a router may use it."""

import logging
from dataclasses import replace

from tercel.backends import Unsupported, cuda_installed, gpu_likely
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError


def choose_device(config: EngineConfig, progress: bool) -> EngineConfig:
    """Return the config with `auto` resolved: to `cuda` where a GPU can serve the model, and otherwise to `cpu`."""
    if config.device == "cuda" or (config.device == "auto" and gpu_likely()):
        if not cuda_installed():
            raise LoadError("--device cuda needs PyTorch and Triton: install Tercel with its `cuda` extra")
        from tercel.runner.graph.support import check_support

        try:
            check_support(config, progress)
            return replace(config, device="cuda")
        except Unsupported as error:
            if config.device == "cuda":
                raise
            return step_down(config, error)
    return replace(config, device="cpu") if config.device == "auto" else config


def step_down(config: EngineConfig, error: Unsupported) -> EngineConfig:
    """Fall back to the CPU, and log why."""
    logging.getLogger("tercel").warning("Running on the CPU, because %s", error)
    return replace(config, device="cpu")
