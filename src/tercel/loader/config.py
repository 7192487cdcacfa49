"""Reads a model's config.json, with errors that name the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tercel.core.errors import LoadError
from tercel.layers.rotary import SERVED_CONTEXT
from tercel.loader.quantised.methods import read_method
from tercel.loader.source import config_file, read_settings
from tercel.models.config import ModelConfig
from tercel.models.registry import ARCHITECTURES, architecture_name, find_architecture


def read_config(source: Path, context_length: int | None = None) -> ModelConfig:
    """Read a model's shape. `context_length` is the one that will be served, if that is less than the model's."""
    path = config_file(source)
    config = read_settings(source)
    architecture = find_architecture(config)
    if architecture is None:
        name = architecture_name(config)
        supported = ", ".join(entry.name for entry in ARCHITECTURES)
        raise LoadError(f"the architecture {name} in {path} is not supported; these are: {supported}")
    with naming(path):
        model = architecture.parse(config | {SERVED_CONTEXT: context_length})
    read_method(config, path)  # refuses the quantised formats that cannot be read
    return model


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn any error in reading a config's values into a `LoadError` that names the file."""
    try:
        yield
    except KeyError as error:
        raise LoadError(f"{path} lacks {error}") from error
    except (LoadError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise LoadError(f"{path}: {error}") from error
