"""Rotary frequencies, from the old (`rope_theta`, `rope_scaling`) or new (`rope_parameters`) config keys."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel.core.errors import LoadError

SERVED_CONTEXT = "served_context_length"  # a key that the loader adds to a config
# Other values of these would give frequencies that are not numbers.
_POSITIVE = ("rope_theta", "factor", "attention_factor", "original_max_position_embeddings", "beta_fast", "beta_slow")


@dataclass(frozen=True, slots=True)
class Rotary:
    frequencies: tuple[float, ...]
    scale: float = 1.0  # on the cosines and sines

    @classmethod
    def identity(cls, head_dim: int) -> "Rotary":
        """The rotation of a layer without positions. An angle of zero changes no bit, on any backend."""
        return cls((0.0,) * (head_dim // 2))


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Merge a config's rotary keys.

    Users add the old `rope_scaling` to new configs, as model cards tell them to, so that key has the last word.
    """
    rope: dict[str, Any] = {"rope_type": "default"}
    for given in (config.get("rope_parameters") or {}, config.get("rope_scaling") or {}):
        rope |= given | {"rope_type": given.get("rope_type") or given.get("type") or rope["rope_type"]}
    trained_context = config.get("original_max_position_embeddings")
    if trained_context:
        rope["original_max_position_embeddings"] = trained_context
    rope |= {
        "rope_theta": float(rope.get("rope_theta") or config.get("rope_theta") or 10000.0),
        "partial_rotary_factor": rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) or 1.0,
    }
    for key in _POSITIVE:
        value = rope.get(key)
        if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise LoadError(f"the RoPE setting {key} must be a positive number, not {value!r}")
    return rope


def read_rotary(config: dict[str, Any], head_dim: int, context_length: int, partial: bool = False) -> Rotary:
    """Compute a head's frequencies. With `partial`, the config may rotate only the first dimensions of a head."""
    rope = rope_settings(config)
    theta = rope["rope_theta"]
    share = rope["partial_rotary_factor"]
    proportional = rope["rope_type"] == "proportional"
    rotated = head_dim if proportional else int(head_dim * share)
    valid_part = (partial or proportional) and 0 < share < 1 and rotated > 0 and rotated % 2 == 0
    if share != 1 and not valid_part:
        raise LoadError(f"partial_rotary_factor {share} is not supported")
    frequencies = theta ** -(np.arange(0, rotated, 2) / rotated)
    trained_context = rope.get("original_max_position_embeddings") or context_length
    match rope["rope_type"]:
        case "proportional":  # the pairs of the lowest frequencies do not rotate
            frequencies[int(share * head_dim // 2) :] = 0
            return Rotary(tuple(frequencies / rope.get("factor", 1.0)))
        case "default":
            return Rotary(tuple(frequencies))
        case "linear":
            return Rotary(tuple(frequencies / rope["factor"]))
        case "llama3":
            turns = trained_context * frequencies / (2 * math.pi)
            kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
            return Rotary(_blend(frequencies, kept, rope["factor"]))
        case "yarn":
            return _yarn(frequencies, rope, theta, trained_context)
        case "longrope":
            served = config.get(SERVED_CONTEXT) or context_length
            return _longrope(frequencies, rope, context_length, trained_context, long=served > trained_context)
        case kind:
            raise LoadError(
                f"RoPE scaling of type {kind!r} is not supported; linear, llama3, longrope, proportional and yarn are"
            )


def stretched_context(config: dict[str, Any], context_length: int) -> int:
    """The context length that YaRN gives, which configs do not state. Without YaRN, it is `context_length`."""
    rope = rope_settings(config)
    if rope["rope_type"] != "yarn":
        return context_length
    trained_context = rope.get("original_max_position_embeddings") or context_length
    return max(context_length, int(rope["factor"] * trained_context))


def yarn_magnitude(factor: float, weight: float) -> float:
    """YaRN's correction to the size of queries and keys."""
    return 1.0 + 0.1 * weight * math.log(max(factor, 1.0))


def _yarn(frequencies: NDArray[np.float64], rope: dict[str, Any], theta: float, trained_context: int) -> Rotary:
    factor = rope["factor"]
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained_context / (2 * math.pi * times)) / math.log(theta)

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    kept = 1 - (np.arange(pairs) - first) / max(last - first, 1e-3)
    scale = yarn_magnitude(factor, 1.0)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = yarn_magnitude(factor, rope["mscale"]) / yarn_magnitude(factor, rope["mscale_all_dim"])
    return Rotary(_blend(frequencies, kept, factor), rope.get("attention_factor") or scale)


def _longrope(
    frequencies: NDArray[np.float64], rope: dict[str, Any], context_length: int, trained_context: int, long: bool
) -> Rotary:
    """Stretch each pair by a factor of its own.

    transformers changes from the short factors to the long ones as a text grows. Here one set serves every request,
    since a cached key must not depend on what follows it.
    """
    for key in ("short_mscale", "long_mscale"):
        if rope.get(key) is not None:
            raise LoadError(f"LongRoPE with {key} is not supported")
    for key in ("short_factor", "long_factor"):
        factors = rope[key]
        valid = isinstance(factors, list) and all(type(f) in (int, float) and 0 < f < math.inf for f in factors)
        if not valid or len(factors) != len(frequencies):
            raise LoadError(f"{key} must be a list of {len(frequencies)} positive numbers")
    stretch = max(rope.get("factor") or context_length / trained_context, 1)
    scale = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch) / math.log(trained_context))
    return Rotary(tuple(frequencies / np.array(rope["long_factor" if long else "short_factor"])), scale)


def _blend(frequencies: NDArray[np.float64], kept: NDArray[np.floating[Any]], factor: float) -> tuple[float, ...]:
    """Divide the frequencies by `factor` where `kept` is 0, keep them where it is 1, and interpolate in between."""
    kept = np.clip(kept, 0, 1)
    return tuple(frequencies * (kept + (1 - kept) / factor))
