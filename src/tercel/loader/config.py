"""From the files to the parser of their family, with errors that name the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tercel.core.errors import LoadError
from tercel.loader.fp8 import block_size
from tercel.loader.hub import read_json
from tercel.models.config import ModelConfig
from tercel.models.parsers.deepseek import parse_deepseek, parse_glm
from tercel.models.parsers.families import ARCHITECTURES
from tercel.models.parsers.gemma import parse_gemma
from tercel.models.parsers.llama import parse_llama
from tercel.models.settings import Settings

_PARSERS = {"deepseek_v3": parse_deepseek, "glm4_moe": parse_glm} | {
    family: parse_gemma for family in ARCHITECTURES.values() if family.startswith("gemma4")
}
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    config = read_json(path)
    names = config.get("architectures")
    name = names[0] if isinstance(names, list) and names else names or config.get("model_type")
    family = ARCHITECTURES.get(str(name), name)
    if family not in ARCHITECTURES.values():
        raise LoadError(f"the architecture {name} in {path} is not supported; these are: {', '.join(ARCHITECTURES)}")
    return parse_config(config, str(family), path)


def parse_config(config: Settings, family: str, path: Path) -> ModelConfig:
    block_size(config, path)
    with naming(path):
        return _PARSERS.get(family, parse_llama)(config, family)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Whatever goes wrong with the values of a config becomes an error that names it."""
    try:
        yield
    except KeyError as error:
        raise LoadError(f"{path} lacks {error}") from error
    except (LoadError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise LoadError(f"{path}: {error}") from error


def read_generation_defaults(folder: Path) -> tuple[list[int], dict[str, float]]:
    """The end tokens, and the sampling values that the model's authors chose."""
    path = folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    ends: list[int] = []
    config = read_json(folder / "config.json")
    for source in (generation, config, config.get("text_config")):
        ids = source.get("eos_token_id") if isinstance(source, dict) else None
        ends += [token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int)]
    defaults = {key: generation[key] for key in _SAMPLING_DEFAULTS if generation.get(key) is not None}
    if defaults.get("top_k") == 0:  # transformers' way to say "no limit"
        del defaults["top_k"]
    return ends, defaults
