"""What vLLM and llama.cpp add to OpenAI's requests. A field that changes the answer is honoured, or refused by name."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import field

from tercel.core.errors import RequestError
from tercel.core.request import MAX_GRAMMAR_CHARACTERS, GrammarSpec
from tercel.protocol.fields import Object, WireStruct, field_path
from tercel.protocol.sampling import ANY_OBJECT, SamplingFields, schema_grammar

# The other servers' names for fields that Tercel has. Tercel's name wins if a body has both.
ALIASES = {
    "include_stop_str_in_output": "no_stop_trim",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
}

# For `WireStruct.unsupported`.
VLLM_FIELDS: dict[str, object] = {
    **dict.fromkeys(("allowed_token_ids", "bad_words", "logits_processors", "repetition_detection", "vllm_xargs")),
    **dict.fromkeys(("guided_whitespace_pattern", "guided_structural_tag", "logprob_token_ids", "prompt_embeds")),
    **dict.fromkeys(("use_beam_search", "watermarking", "return_tokens_as_token_ids"), False),
    "truncate_prompt_tokens": None,
    "thinking_token_budget": -1,
}
LLAMA_CPP_FIELDS: dict[str, object] = {
    "lora": None,
    **dict.fromkeys(("mirostat", "dry_multiplier", "dynatemp_range", "xtc_probability", "n_indent"), 0),
    **dict.fromkeys(("typical_p", "tfs_z"), 1),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), 0),
    **dict.fromkeys(("adaptive_target", "reasoning_budget_tokens", "thinking_budget_tokens")),
    **dict.fromkeys(("grammar_lazy", "post_sampling_probs"), False),
    "min_keep": (0, 1),
}

_OFF_IF_NEGATIVE = (
    "top_n_sigma",
    "t_max_predict_ms",
    "adaptive_target",
    "reasoning_budget_tokens",
    "thinking_budget_tokens",
)
_RANDOM_SEED = -1
_USUAL_WINDOWS = (None, -1, 64)  # accepted values of `repeat_last_n`: absent, all of the text, llama.cpp's default
# The samplers of llama.cpp that Tercel always runs, in their default order there, by the letters that also name them.
_SAMPLERS = {"k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature"}


class StructuredOutputs(WireStruct):
    """vLLM's `structured_outputs`."""

    unsupported: ClassVar[Mapping[str, object]] = {
        **dict.fromkeys(("whitespace_pattern", "structural_tag")),
        "disable_additional_properties": False,
    }

    json: str | Object = ""
    regex: str = ""
    choice: list[str] = field(default_factory=list)
    grammar: str = ""
    json_object: bool = False

    def grammars(self, schema_name: str) -> list[GrammarSpec]:
        sources = (self.regex, choice_regex(self.choice) if self.choice else "")
        grammars = [GrammarSpec("regex", source) for source in sources if source]
        if self.json != "":
            grammars.append(schema_grammar(schema_name, self.json))
        if self.grammar:
            grammars.append(GrammarSpec("ebnf", self.grammar))
        if self.json_object:
            grammars.append(ANY_OBJECT)
        return grammars


class DialectSampling(SamplingFields, kw_only=True):
    """The sampling fields, with the other servers' ways to ask for a grammar."""

    structured_outputs: StructuredOutputs = field(default_factory=StructuredOutputs)
    guided_json: str | Object = ""  # these four are vLLM's older spelling
    guided_regex: str = ""
    guided_choice: list[str] = field(default_factory=list)
    guided_grammar: str = ""
    grammar: str = ""  # llama.cpp's

    def grammars(self, path: str) -> list[GrammarSpec]:
        schema = self.guided_json or ""  # SillyTavern sends {} for none
        guided = StructuredOutputs(schema, self.guided_regex, self.guided_choice, self.guided_grammar)
        return [
            *super().grammars(path),
            *self.structured_outputs.grammars(field_path(path, "structured_outputs.json")),
            *guided.grammars(field_path(path, "guided_json")),
            *([GrammarSpec("ebnf", self.grammar)] if self.grammar else []),
        ]


def in_own_names(given: Object) -> Object:
    """A copy of a body, in which the other servers' fields and values have become Tercel's."""
    values = {name: value for name, value in given.items() if not (name in _OFF_IF_NEGATIVE and _is_negative(value))}
    if values.get("repeat_last_n") == 0:  # llama.cpp's way to turn its penalty off
        values |= {"repeat_last_n": None, "repeat_penalty": None}
    for alias, name in ALIASES.items():
        if values.get(name) is None and values.get(alias) is not None:
            values[name] = values[alias]
    if values.get("seed") == _RANDOM_SEED:
        del values["seed"]
    _check_penalty_window(values)
    _check_samplers(values.get("samplers"))
    return values


def choice_regex(choices: list[str]) -> str:
    """A regular expression that matches exactly one of these texts."""
    size = len(choices) + sum(map(len, choices))
    if size > (limit := MAX_GRAMMAR_CHARACTERS["regex"]):
        raise RequestError(f"the choices come to {size} characters; the limit is {limit}")
    return "(" + "|".join(map(_literal, choices)) + ")"


def _literal(text: str) -> str:
    return "".join(f"\\x{ord(char):02x}" if char.isascii() and not char.isalnum() else char for char in text)


def _is_negative(value: object) -> bool:
    return isinstance(value, int | float) and value < 0


def _check_penalty_window(values: Object) -> None:
    """Refuse an unusual `repeat_last_n` that could change the answer.

    llama.cpp's penalties look at that many of the last tokens, and Tercel's at all of the output.
    """
    has_penalty = values.get("repetition_penalty") not in (None, 1)
    has_penalty |= any(values.get(name) for name in ("frequency_penalty", "presence_penalty"))
    window = values.get("repeat_last_n")
    limit = values.get("max_completion_tokens") or values.get("max_tokens")
    covers_output = isinstance(window, int) and isinstance(limit, int) and 0 <= limit <= window
    if has_penalty and window not in _USUAL_WINDOWS and not covers_output:
        raise RequestError("repeat_last_n is not supported, because penalties have no window here")


def _check_samplers(samplers: object) -> None:
    """Refuse a llama.cpp `samplers` list unless it has Tercel's samplers in Tercel's order.

    Clients send the default list with every request. Other samplers in it are ignored, since the fields that would
    turn them on are checked separately.
    """
    if isinstance(samplers, str):
        samplers = [_SAMPLERS.get(letter, letter) for letter in samplers]
    usual = list(_SAMPLERS.values())
    if samplers and not (isinstance(samplers, list) and [name for name in samplers if name in usual] == usual):
        raise RequestError(f"samplers is not supported, unless it has {', '.join(usual)} in that order")
