import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, processors

from tercel.loader.hub import find_text_files
from tercel.text.tokenizer import Tokenizer
from tests.text.chats import Vocabulary


@pytest.fixture(scope="session")
def smol_folder():
    return find_text_files("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def byte_level(smol_folder):
    return Tokenizer(smol_folder)


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    """A small vocabulary with the pipeline of Llama 2 and Mistral: byte fallback, a leading space, and BOS."""
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b"), ("▁", "▁")]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", *map("".join, merges)]
    vocabulary = {name: index for index, name in enumerate(names)}
    native = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    native.add_special_tokens(names[:3])
    native.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    native.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    native.decoder = decoders.Sequence(steps)
    native.enable_truncation(4)
    folder = tmp_path_factory.mktemp("sentencepiece")
    native.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "</s>"}}))
    return Tokenizer(folder)


@pytest.fixture(scope="session")
def tagged(smol_folder, tmp_path_factory):
    """A byte-level vocabulary with added tokens for the tags, as Qwen3 has."""
    native = tokenizers.Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    native.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    folder = tmp_path_factory.mktemp("tagged")
    native.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


@pytest.fixture(scope="session")
def vocabularies(tmp_path_factory):
    return {tags: Vocabulary(tmp_path_factory.mktemp(tags), tags) for tags in ("special", "added", "spelled")}


@pytest.fixture(params=["special", "added", "spelled"])
def any_vocabulary(request, vocabularies):
    return vocabularies[request.param]


@pytest.fixture
def vocabulary(vocabularies):
    return vocabularies["special"]
