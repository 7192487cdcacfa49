"""Converts a made-up Qwen3.5 checkpoint with llama.cpp's own converter."""

import subprocess
import sys
from pathlib import Path

from tokenizers import Tokenizer, decoders, models

from tercel.core.errors import TercelError

_CONVERTER = "convert_hf_to_gguf.py"
# The converter knows tokenizers by a hash of what they do, and looks for SentencePiece first. Prompts are sent as
# token ids, so only those two steps are replaced. Its handling of the config and the tensors is its own.
_SETUP = """
import sys
sys.path.insert(0, sys.argv.pop(1))
import convert_hf_to_gguf
from conversion.qwen import Qwen2MoeModel
Qwen2MoeModel.set_vocab = Qwen2MoeModel._set_vocab_gpt2
Qwen2MoeModel.get_vocab_base_pre = lambda self, tokenizer: "qwen35"
"""
# The converter joins a delta net's input projections, but ik_llama.cpp reads only the older, separate tensors.
_KEEP_SEPARATE = """
from conversion.qwen import Qwen3_5TextModel
Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
"""


def find_file(folder: Path, name: str) -> Path:
    """Find a program or a script, wherever a peer's folder has it."""
    found = min((path for path in folder.rglob(name) if path.is_file()), key=lambda path: len(path.parts), default=None)
    if found is None:
        raise TercelError(f"{folder} has no {name}; benchmarks/README.md lists the files that are needed")
    return found.resolve()


def write_word_tokenizer(folder: Path, vocab_size: int) -> None:
    """Write a tokenizer that both sides accept. Every token is plain text, and the last one ends a reply."""
    words = ["H", "i", "Hi", *(f"t{index}" for index in range(3, vocab_size - 1)), "<|endoftext|>"]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [("H", "i")]))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(words[-1:])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')


def convert(llama_folder: Path, checkpoint: Path, gguf: Path, gguf_type: str, for_ik: bool = False) -> None:
    """Write a checkpoint, without its MTP layer, as a GGUF file of a type such as F32 or Q8_0."""
    unfinished = gguf.with_suffix(".partial")
    code = _SETUP + (_KEEP_SEPARATE if for_ik else "") + "convert_hf_to_gguf.main()"
    command = [sys.executable, "-c", code, str(find_file(llama_folder, _CONVERTER).parent), str(checkpoint)]
    command += ["--outfile", str(unfinished), "--outtype", gguf_type.lower(), "--no-mtp"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise TercelError(f"{_CONVERTER} failed:\n{done.stderr[-2000:]}")
    unfinished.replace(gguf)
