"""Split, foreign and damaged files, and the folder that stands for a file in the cache."""

import json
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tercel.core.errors import LoadError
from tercel.loader.gguf.header import MAX_BYTES, read_header
from tercel.loader.gguf.model import TRANSLATIONS
from tercel.loader.source import metadata_folder
from tercel.text.chat_template import ChatTemplate
from tercel.text.tokenizer import Tokenizer
from tests.gguf.editing import edited
from tests.gguf.models import WRITERS, convert, write_vocabulary
from tests.mtp.test_oracles import our_logits
from tests.support import llama_cpp
from tests.support.running import start
from tests.support.tiny import write_model


@pytest.fixture
def parts(files, tmp_path):
    return llama_cpp.split(files("llama"), tmp_path / "model", max_tensors=20)


def test_any_part_stands_for_the_whole_model(files, parts):
    assert len(parts) == 3
    assert np.array_equal(our_logits(parts[1]), our_logits(files("llama")))


def test_a_missing_a_renamed_and_a_misplaced_part_are_named(parts, tmp_path):
    with pytest.raises(LoadError, match=r"whole\.gguf is not the part that its name says"):
        start(shutil.copy(parts[0], tmp_path / "whole.gguf"))
    parts[1].replace(parts[2])
    with pytest.raises(LoadError, match=r"model-00002-of-00003\.gguf is missing"):
        start(parts[0])
    shutil.copy(parts[2], parts[1])
    with pytest.raises(LoadError, match=r"model-00003-of-00003\.gguf is not the part"):
        start(parts[0])


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "error"),
    [
        ("llama", {"general.architecture": "mamba"}, {}, "architecture 'mamba' .* not supported; these are: llama"),
        ("llama", {"general.type": "adapter"}, {}, "LoRA adapter"),
        ("llama", {"general.architecture": "clip"}, {}, "mmproj"),
        ("llama", {"general.type": "imatrix"}, {}, "importance matrix"),
        ("llama", {"prism.hadamard.version": 1}, {}, "Hadamard"),
        ("llama", {"llama.attention.causal": False}, {}, "llama.attention.causal False is not supported"),
        ("llama", {"llama.block_count": None}, {}, "llama.block_count is missing"),
        ("llama", {"llama.block_count": 2**40}, {}, "llama.block_count must be an integer from 1 to"),
        ("llama", {"llama.block_count": 2}, {}, "unknown tensor model.layers.2"),
        ("llama", {"llama.attention.head_count_kv": 4}, {}, r"k_proj.* has the shape \[32"),
        ("llama", {"llama.rope.dimension_count": 8}, {}, "partial_rotary_factor 0.5 is not supported"),
        ("llama", {"llama.rope.scaling.type": "ntk"}, {}, "'ntk' is not supported"),
        ("llama", {"general.sampling.temp": "hot"}, {}, "general.sampling.temp must be a number"),
        ("llama", {"tokenizer.ggml.model": "rwkv"}, {}, "rwkv"),
        ("llama", {}, {"blk.0.attn_q.scale": np.ones(1, np.float32)}, "unknown tensor blk.0.attn_q.scale"),
        ("llama", {}, {"blk.1.ffn_up.weight": None}, "up_proj.weight is missing"),
        ("llama", {}, {"output_norm.weight": np.ones(48, np.int32)}, "output_norm.weight has the type I32"),
        ("deepseek", {"deepseek2.expert_gating_func": 1}, {}, "expert_gating_func 1 is not supported"),
        ("deepseek", {}, dict.fromkeys(["blk.1.exp_probs_b.bias", "blk.2.exp_probs_b.bias"]), "DeepSeek-V2"),
        ("hybrid", {}, {"blk.0.ssm_out.weight": np.ones((1, 64, 64), np.float32)}, r"has the shape \[1, 64, 64\]"),
        ("hybrid", {"qwen35.ssm.group_count": 4096, "qwen35.ssm.state_size": 4096}, {}, "dimensions in all"),
        ("hybrid", {}, {"blk.0.ssm_a": np.ones(4, np.float32)}, "ssm_a has a value that is not negative"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(files, tmp_path, name, metadata, tensors, error):
    gguf = edited(files(name), tmp_path / "bad.gguf", metadata, tensors)
    with pytest.raises(LoadError, match=error) as caught:
        start(gguf)
    assert str(gguf) in str(caught.value)


def test_a_vocabulary_alone_is_refused():
    with pytest.raises(LoadError, match="only a vocabulary"):
        start(llama_cpp.source("models/ggml-vocab-llama-spm.gguf"))


def _start(tensors=0, keys=1, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


_KEY = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (b"", "not a GGUF file"),
        (b"<!doctype html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "only a Git LFS pointer"),
        (_start(version=4), "GGUF version 4"),
        (_start(version=3 << 24), "big-endian"),
        (_start(tensors=2**60), f"counts {2**60} tensors"),
        (_start() + struct.pack("<Q", 2**63), "runs past its end"),
        (_start() + struct.pack("<Q", MAX_BYTES), "longer than the limit of 64 MB"),
        (_start() + _KEY + struct.pack("<IIQ", 9, 8, 2**23), "values, and the limit"),
        (_start() + _KEY + struct.pack("<IIQ", 9, 9, 1), "unknown type 9"),
        (_start() + _KEY + struct.pack("<IQ", 8, 3) + b"\xed\xa0\x80", "is not UTF-8"),  # a lone surrogate
        (_start(keys=2) + 2 * (_KEY + struct.pack("<IB", 0, 1)), "lists k twice"),
        (_start(1, 0) + _KEY + struct.pack("<IQIQ", 1, 32, 99, 0), "type 99, which Tercel does not know"),
        (_start(1, 0) + _KEY + struct.pack("<IQIQ", 1, 33, 8, 0), r"Q8_0 tensor k cannot have the shape \[33\]"),
        (_start(1, 0) + _KEY + struct.pack("<IQIQ", 1, 32, 0, 32), "does not start where"),
        (_start(1, 0) + _KEY + struct.pack("<IQIQ", 1, 2**40, 0, 0), "is truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_named(tmp_path, content, error):
    with (tmp_path / "bad.gguf").open("wb") as file:
        file.write(content)
        file.truncate(2 * MAX_BYTES if content else 0)
    with pytest.raises(LoadError, match=error):
        read_header(tmp_path / "bad.gguf")


def test_the_first_piece_of_a_file_that_was_cut_at_any_byte_says_to_join_them(files, tmp_path):
    piece = tmp_path / "model.gguf.part1of2"
    piece.write_bytes(files("llama").read_bytes()[:100_000])
    with pytest.raises(LoadError, match="join its pieces"):
        start(piece)


def test_damage_gives_a_load_error_under_a_memory_cap(files, tmp_path):
    by_architecture = {read_header(files(name)).metadata["general.architecture"]: files(name) for name in WRITERS}
    assert by_architecture.keys() == TRANSLATIONS.keys() - {"gemma4-assistant"}
    command = [sys.executable, "-m", "tests.gguf.fuzz", "30", tmp_path, *by_architecture.values()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert outcomes["refused"] > outcomes["read"] > 20


def test_sampling_defaults_and_end_tokens_come_from_the_file(originals, tmp_path):
    folder = shutil.copytree(originals("qwen3"), tmp_path / "model")
    defaults = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    info = start(convert(folder, tmp_path / "model.gguf")).info
    assert info.sampling_defaults == defaults
    assert info.eos_token_ids == [95]


def test_suppressed_tokens_come_from_the_file(files, tmp_path):
    gguf = edited(files("llama"), tmp_path / "model.gguf", {"tokenizer.ggml.suppress_tokens": [7, 3]})
    assert start(gguf).info.suppressed_tokens == [3, 7]


@pytest.mark.parametrize("first", ["", "{{ bos_token }}"])
def test_a_chat_prompt_has_one_bos_as_in_llama_cpp(originals, tmp_path, first):
    original = shutil.copytree(originals("llama"), tmp_path / "model")
    (original / "chat_template.jinja").write_text(first + "{{ messages[-1].content }}")
    gguf = convert(original, tmp_path / "model.gguf")
    key = b"add_bos_token" + struct.pack("<I", 7)  # llama.cpp refuses the wide integers that `edited` writes
    gguf.write_bytes(gguf.read_bytes().replace(key + b"\0", key + b"\1"))
    folder = metadata_folder(gguf)
    messages = [{"role": "user", "content": "ab"}]
    ours = Tokenizer(folder).encode(ChatTemplate(folder).render(messages), add_special_tokens=False)
    with llama_cpp.serve(gguf) as server:
        usage = server.post("/v1/chat/completions", messages=messages, max_tokens=1)["usage"]
    assert ours == [95, 94]
    assert usage["prompt_tokens"] == len(ours)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_cached_folder_is_kept_mended_and_follows_the_file(files, tmp_path):
    gguf = shutil.copy(files("llama"), tmp_path / "model.gguf")
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(metadata_folder, [gguf] * 4))
    whole = contents(folder)
    written = (folder / "config.json").stat().st_ino
    assert (metadata_folder(gguf) / "config.json").stat().st_ino == written
    (folder / "config.json").write_text("{}")
    assert contents(metadata_folder(gguf)) == whole
    (folder / "tokenizer.json").unlink()
    assert contents(metadata_folder(gguf)) == whole
    (folder / ".DS_Store").touch()
    assert contents(metadata_folder(gguf)) == whole
    shutil.copy2(files("qwen3"), gguf)
    assert b"Qwen3" in contents(metadata_folder(gguf))["config.json"]


def test_a_file_is_served_without_a_cache(files, tmp_path, monkeypatch):
    expected = contents(metadata_folder(files("llama")))
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert contents(Path(start(files("llama")).info.model_folder)) == expected


def test_two_files_of_one_folder_do_not_share_quantised_weights(tmp_path):
    for seed in (0, 1):
        folder = write_model(
            tmp_path / str(seed), seed=seed, hidden_size=512, intermediate_size=512, num_hidden_layers=1
        )
        gguf = convert(write_vocabulary(folder), tmp_path / f"{seed}.gguf")
        expected = our_logits(folder, quantization="int8", disable_weight_cache=True)
        assert np.array_equal(our_logits(gguf, quantization="int8"), expected)
