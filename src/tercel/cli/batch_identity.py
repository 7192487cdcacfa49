"""A run's identity: everything that can change its answers. A run resumes only from a journal with that identity."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import xxhash

from tercel.cli.batch_files import json_line
from tercel.cli.batches import Batch
from tercel.core.config import EngineConfig, as_option
from tercel.protocol.chat_config import ChatConfig
from tercel.protocol.fields import Object
from tercel.protocol.model import ServedModel

# These files are hashed in place of the rendered prompts, because a template may put today's date in a prompt.
_TEXT_FILES = ("tokenizer*.json", "*_tokens*.json", "chat_template.*", "additional_chat_templates/*.jinja")


def run_identity(config: EngineConfig, chat: ChatConfig, batch: Batch, model: ServedModel, longest: int) -> Object:
    """Return the settings that can change an answer. `longest` is the result of `Batch.check`.

    The keys are stored in the journal, and are shown to the user when another run's journal differs.
    """
    info = model.info
    flags = asdict(chat) | asdict(batch.answers)
    flags["max_tokens"] = batch.defaults.max_tokens
    flags["record_settings"] = not batch.verbatim
    flags["return_original_logprob"] = info.config.return_original_logprob
    flags["sampling_defaults"] = dict(model.sampling_defaults)
    flags["chat_template"] = chat.chat_template and digest([model.chat.template.source])
    if batch.verbatim:  # such answers are not parsed, and have no logprobs
        flags |= dict.fromkeys(("tool_call_parser", "reasoning_parser", "return_original_logprob"))
    # A KV pool that is sized from free memory differs at every start, so only an explicit --max-total-tokens counts.
    room = min(info.context_length, config.max_total_tokens or info.context_length)
    return {
        "the input": digest(batch.contents()),
        "the weights, their format, the kind of processor or the release": info.numerics_fingerprint,
        "the model's tokenizer or template": _text_files_digest(Path(info.model_folder)),
        "the model's end or suppressed tokens": digest([info.eos_token_ids, info.suppressed_tokens]),
        "--context-length or --max-total-tokens": room if longest >= room else None,
        **{as_option(name): value for name, value in flags.items()},
    }


def digest(values: Iterable[object]) -> str:
    state = xxhash.xxh3_64()
    for value in values:
        state.update(json_line(value))
    return state.hexdigest()


def _text_files_digest(folder: Path) -> str:
    paths = sorted(path for pattern in _TEXT_FILES for path in folder.glob(pattern) if path.is_file())
    return digest((path.name, xxhash.xxh3_64_hexdigest(path.read_bytes())) for path in paths)
