"""The tool-call and reasoning formats, found by name or from a chat template."""

from collections.abc import Collection

from tercel.core.errors import LoadError
from tercel.text.parsers.formats import (
    deepseek_r1,
    deepseek_v3,
    gemma4,
    glm,
    gpt_oss,
    granite,
    hermes,
    llama3,
    mistral,
    qwen3,
    qwen3_coder,
    smollm2,
)
from tercel.text.parsers.reasoning_format import ReasoningFormat
from tercel.text.parsers.tool_format import ToolFormat

# A chat template gets the first format of each list that matches it.
TOOL_FORMATS: list[ToolFormat] = [
    qwen3_coder.Qwen3Coder(),
    glm.Glm47(),
    glm.Glm45(),
    gemma4.Gemma4(),
    gpt_oss.Harmony(),
    mistral.MistralList(),
    mistral.Mistral(),
    deepseek_v3.DeepSeekV3(),
    deepseek_v3.DeepSeekV31(),
    hermes.Hermes(),
    granite.Granite(),
    llama3.Llama3(),
    smollm2.SmolLM2(),
]
REASONING_FORMATS: list[ReasoningFormat] = [
    gemma4.Gemma4Reasoning(),
    gpt_oss.HarmonyReasoning(),
    mistral.MistralReasoning(),
    glm.GlmReasoning(),
    granite.GraniteReasoning(),
    deepseek_v3.DeepSeekV3Reasoning(),
    deepseek_r1.DeepSeekR1(),
    qwen3.Qwen3(),
    qwen3.Qwen3Thinking(),
]

TOOL_CALL_PARSERS = {name: form for form in TOOL_FORMATS for name in (form.name, *form.aliases)}
REASONING_PARSERS = {form.name: form for form in REASONING_FORMATS}


def find_tool_format(name: str | None, template: str) -> ToolFormat | None:
    """Return the format with this name or, without a name, the one that matches the chat template."""
    matching = (form for form in TOOL_FORMATS if form.matches(template))
    if name is None:
        return next(matching, None)
    # Two formats have the name "mistral", and the template chooses between them.
    return next((form for form in matching if form.name == name), TOOL_CALL_PARSERS[name])


def find_reasoning_format(name: str | None, template: str) -> ReasoningFormat | None:
    """Return the format with this name or, without a name, the one that matches the chat template."""
    if name is not None:
        return REASONING_PARSERS[name]
    return next((form for form in REASONING_FORMATS if form.matches(template)), None)


def named_parsers(tool_call_parser: str | None, reasoning_parser: str | None) -> tuple[str | None, str | None]:
    """Check the two flags, and return them with None for "auto". An unknown name raises `LoadError`."""
    return (
        _checked("--tool-call-parser", tool_call_parser, TOOL_CALL_PARSERS),
        _checked("--reasoning-parser", reasoning_parser, REASONING_PARSERS),
    )


def _checked(flag: str, name: str | None, known: Collection[str]) -> str | None:
    if name in (None, "auto"):
        return None
    if name not in known:
        raise LoadError(f"{flag} {name} is not supported; choose from auto, {', '.join(known)}")
    return name
