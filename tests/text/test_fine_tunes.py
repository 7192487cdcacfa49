"""Tokenizers whose tokenizer.json does not tell the whole story."""

import json

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer

from tercel.core.errors import LoadError
from tercel.core.request import GrammarSpec
from tercel.text.tokenizer import Tokenizer
from tests.support.running import request, run, start
from tests.support.tiny import write_model

TEXT = "<s>Hi <tag> <pad><end>  <new> [X]<|a|>!</s>"
CONFIG = "tokenizer_config.json"
SIZE = 260


def write(folder, files, post_processor=None):
    """Bytes, two special tokens, an added one that is not special, and one that only the vocabulary has."""
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    native = tokenizers.Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    native.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    native.decoder = decoders.ByteLevel()
    native.post_processor = post_processor or processors.ByteLevel()
    native.add_special_tokens(["<s>", "</s>"])
    native.add_tokens(["<tag>"])
    native.save(str(folder / "tokenizer.json"))
    files = files | {CONFIG: {"tokenizer_class": "PreTrainedTokenizerFast", **files.get(CONFIG, {})}}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def declared(tokens):
    plain = {"lstrip": False, "rstrip": False, "single_word": False, "normalized": False, "special": False}
    return {"added_tokens_decoder": {index: plain | token for index, token in tokens.items()}}


FINE_TUNES = {
    "declared": {CONFIG: declared({261: {"content": "<new>"}, 260: {"content": "<pad>", "special": True}})},
    "options changed": {CONFIG: declared({259: {"content": "<tag>", "special": True, "lstrip": True}})},
    "named": {CONFIG: {"pad_token": "<pad>", "eos_token": "<new>"}},
    "named from the vocabulary": {CONFIG: {"eos_token": "<end>"}},
    "named and added": {CONFIG: {"eos_token": "<tag>"}},
    "named and declared": {CONFIG: {"eos_token": "<new>", **declared({260: {"content": "<new>"}})}},
    "additional": {CONFIG: {"additional_special_tokens": ["[X]", "<tag>", "<|a|>"], "pad_token": "<pad>"}},
    "extra": {CONFIG: {"extra_special_tokens": ["[X]"]}},
    "extra by name": {CONFIG: {"extra_special_tokens": {"image_token": "[X]"}}},
    "old files": {
        "added_tokens.json": {"<pad>": 261, "<new>": 260},
        "special_tokens_map.json": {"pad_token": "<pad>", "eos_token": {"content": "[X]", "lstrip": True}},
    },
}


@pytest.mark.parametrize("kind", FINE_TUNES)
def test_a_fine_tune_tokenises_as_in_transformers(tmp_path, kind):
    base = Tokenizer(write(tmp_path, {}))
    ours = Tokenizer(write(tmp_path, FINE_TUNES[kind]))
    reference = AutoTokenizer.from_pretrained(tmp_path)
    ids = ours.encode(TEXT)
    assert (ids, ours.decode(ids)) != (base.encode(TEXT), base.decode(base.encode(TEXT)))
    assert ids == reference.encode(TEXT)
    assert ours.decode(ids) == reference.decode(ids, skip_special_tokens=True)
    assert ours.eos_token_id == reference.eos_token_id


def test_ordinary_text_that_serves_as_padding_stays_in_replies(tmp_path):
    tokenizer = Tokenizer(write(tmp_path, {CONFIG: {"pad_token": "!"}}))
    assert tokenizer.decode(tokenizer.encode("Hi!")) == "Hi!"


@pytest.mark.parametrize(
    "config",
    [{"added_tokens_decoder": [1]}, {"added_tokens_decoder": {"1": {}}}, {"additional_special_tokens": [7]}],
)
def test_damaged_declarations_are_named(tmp_path, config):
    with pytest.raises(LoadError, match=r"special tokens of .* are damaged"):
        Tokenizer(write(tmp_path, {CONFIG: config}))


@pytest.mark.parametrize(
    ("name", "add_bos_token", "file_adds_bos", "count"),
    [
        ("LlamaTokenizerFast", True, False, 1),  # DeepSeek-V3
        ("LlamaTokenizerFast", False, False, 0),
        ("LlamaTokenizer", True, True, 1),
        ("GemmaTokenizer", None, False, 1),
        ("Qwen2Tokenizer", True, False, 0),
        ("PreTrainedTokenizerFast", None, True, 1),
    ],
)
def test_a_raw_prompt_gets_the_bos_that_sglang_gives_it(tmp_path, name, add_bos_token, file_adds_bos, count):
    config = {"tokenizer_class": name, "add_bos_token": add_bos_token, "bos_token": {"content": "<s>"}}
    adding = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 257)])
    tokenizer = Tokenizer(write(tmp_path, {CONFIG: config}, adding if file_adds_bos else None))
    bare = tokenizer.encode("Hi", add_special_tokens=False)
    assert (len(bare), tokenizer.encode("Hi")) == (2, [257] * count + bare)


def test_grammars_work_with_a_token_that_the_weights_lack(tmp_path):
    folder = write(write_model(tmp_path, vocab_size=SIZE), {CONFIG: {"eos_token": "</s>", "pad_token": "<pad>"}})
    loop = start(folder)
    assert loop.tokenizer.encode("<pad>") == [SIZE]
    (answer,) = run(loop, [request([1], max_new_tokens=9, grammar=GrammarSpec("regex", "yes|no"))])
    assert answer.text in ("yes", "no")
