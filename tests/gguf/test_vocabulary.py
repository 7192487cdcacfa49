"""The tokenizer, templates and end tokens from a GGUF file, against llama.cpp and against the models' own files."""

import json
import random
import re
import shutil
import unicodedata
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
import pytest
from tokenizers import pre_tokenizers

from tercel.core.errors import LoadError
from tercel.core.request import GrammarSpec, SamplingParams
from tercel.loader.gguf.header import read_header
from tercel.loader.gguf.vocabulary import end_tokens, tokenizer_files
from tercel.loader.gguf.vocabulary.pre_tokenizers import PRE_TOKENIZERS
from tercel.loader.hub import find_text_files
from tercel.sampling.grammar import GrammarCompiler
from tercel.text.chat_template import ChatTemplate
from tercel.text.parsers import ChatFormat, ToolUse
from tercel.text.stream import TextStream
from tercel.text.tokenizer import Tokenizer
from tests.support import llama_cpp

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
FRAGMENTS = [
    *"aZ07.,'/_-=(<$é中한ひカ🦙²٣。न\u093f\t\r\n ",
    *["  ", " " * 17, "\n\n", "\r\n", "1234", "'s", "'LL", " the", "The", "camelCase", "HTTP", " привет", " Việt"],
]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def random_texts(count, extra=()):
    choose = random.Random(0)
    return ["".join(choose.choices([*FRAGMENTS, *extra], k=choose.randrange(1, 30))) for _ in range(count)]


def keyed(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def small_byte_level(added=(), **keys):
    """The metadata of every byte, "ab", and the `added` pairs of a text and a type, from id 257 on."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", *(text for text, _ in added)]
    types = [NORMAL] * 257 + [kind for _, kind in added]
    return keyed(model="gpt2", pre="gpt-2", tokens=tokens, token_type=types, merges=["a b"]) | keyed(**keys)


def small_sentencepiece(added=(), **keys):
    pieces = ["▁", "a", "b", "▁a", "ab"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    tokens += [text for text, _ in added]
    types = [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * len(pieces) + [kind for _, kind in added]
    scores = [-float(token) for token in range(len(tokens))]
    return keyed(model="llama", tokens=tokens, token_type=types, scores=scores) | keyed(**keys)


def published(name):
    return read_header(llama_cpp.source(f"models/ggml-vocab-{name}.gguf")).metadata


def published_cases(name):
    texts = llama_cpp.source(f"models/ggml-vocab-{name}.gguf.inp").read_bytes().decode()
    lines = llama_cpp.source(f"models/ggml-vocab-{name}.gguf.out").read_text().splitlines()
    ids = [list(map(int, line.split())) for line in lines]
    return list(zip(texts.removesuffix("\n__ggml_vocab_test__\n").split("\n__ggml_vocab_test__\n"), ids, strict=True))


@pytest.fixture
def write(tmp_path_factory):
    def write(metadata):
        folder = tmp_path_factory.mktemp("vocabulary")
        for name, text in tokenizer_files(metadata).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        return folder

    return write


@pytest.fixture
def load(write):
    return lambda metadata: Tokenizer(write(metadata))


def pieces(tokenizer, text, add_special_tokens=False):
    return [tokenizer.native.id_to_token(token) for token in tokenizer.encode(text, add_special_tokens)]


def streamed(tokenizer, ids):
    stream = TextStream(tokenizer, SamplingParams(), [])
    return "".join(map(stream.push, ids)) + stream.flush()


def llama_cpp_tokens(path, text, folder):
    (folder / "text").write_bytes(text.encode())
    flags = ("--ids", "--no-bos", "--no-escape", "--log-disable")
    return json.loads(llama_cpp.run("llama-tokenize", "--model", path, "--file", folder / "text", *flags))


@pytest.mark.parametrize(
    ("name", "start", "ends"),
    [
        ("deepseek-coder", ["<\uff5cbegin▁of▁sentence\uff5c>"], ["<\uff5cend▁of▁sentence\uff5c>"]),
        ("deepseek-llm", ["<\uff5cbegin▁of▁sentence\uff5c>"], ["<\uff5cend▁of▁sentence\uff5c>"]),
        ("gemma-4", ["<bos>"], ["<eos>", "<turn|>", "<|tool_response>"]),
        ("gpt-2", [], ["<|endoftext|>"]),
        ("llama-bpe", ["<|begin_of_text|>"], ["<|end_of_text|>", "<|eot_id|>"]),
        ("llama-spm", ["<s>"], ["</s>"]),
        ("mpt", [], ["<|endoftext|>"]),
        ("phi-3", ["<s>"], ["<|endoftext|>", "<|end|>"]),
        ("qwen2", [], ["<|endoftext|>", "<|im_end|>"]),
        ("qwen35", [], ["<|endoftext|>", "<|im_end|>"]),
        ("refact", [], ["<|endoftext|>", "<fim_pad>", "<reponame>"]),
        ("starcoder", [], ["<|endoftext|>", "<fim_pad>"]),
    ],
)
def test_llama_cpps_vocabularies(load, name, start, ends):
    metadata = published(name)
    if name == "qwen35":  # its cases have combining accents, and were recorded without Qwen's normaliser
        metadata = metadata | {"tokenizer.ggml.normalizer.nfc": False}
    tokenizer = load(metadata)
    for text, ids in published_cases(name):
        assert tokenizer.encode(text, add_special_tokens=False) == ids
        if name != "deepseek-coder" or text.isascii():  # its own tokenizer.json also decodes the added "ü" as a byte
            assert streamed(tokenizer, ids) == text
    assert pieces(tokenizer, "", add_special_tokens=True) == start
    assert [tokenizer.native.id_to_token(token) for token in end_tokens(metadata)] == ends


@pytest.mark.parametrize("scores", ["true", "all the same"])
def test_merges_from_scores_give_sentencepieces_tokens(load, tmp_path, scores):
    metadata = published("llama-spm")
    if scores == "all the same":
        metadata = metadata | keyed(scores=[-1000.0] * 32_000)
    text = "".join(random_texts(300)) + Path(__file__).read_text().encode("ascii", "ignore").decode().replace("<", "")
    expected = llama_cpp_tokens(llama_cpp.source("models/ggml-vocab-llama-spm.gguf"), text, tmp_path)
    assert load(metadata).encode(text, add_special_tokens=False) == expected


def one_name_for_each_rule():
    names = {rules.patterns: name for name, rules in reversed(PRE_TOKENIZERS.items())}
    return sorted(set(names.values()) - {"tekken-num3"})  # newer than the oracle


@pytest.mark.parametrize("name", one_name_for_each_rule())
def test_text_is_split_as_llama_cpp_splits_it(load, tmp_path, name):
    """Any two neighbouring bytes have a merge, so a cut that is missing or extra changes the tokens."""
    text = "".join(random_texts(300))
    if name in ("gpt-4o", "tekken", "kimi-k2"):  # llama.cpp only approximates the rules that go by a letter's case
        text = re.sub("[^\0-\x7f🦙²٣。]", "", text.lower() if name == "kimi-k2" else text)
    ((letters, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    pairs = sorted(set(pairwise(letters)))
    random.Random(0).shuffle(pairs)
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs)]
    writer = gguf.GGUFWriter(tmp_path / "pairs.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list(tokens)
    writer.add_token_types([NORMAL] * len(tokens))
    writer.add_token_merges(list(map(" ".join, pairs)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    tokenizer = load(read_header(tmp_path / "pairs.gguf").metadata)
    assert tokenizer.encode(text, add_special_tokens=False) == llama_cpp_tokens(tmp_path / "pairs.gguf", text, tmp_path)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tekken", ["école", "École", "'s", " Привет", "Мир中", "1", "2"]),
        ("tekken-num3", ["1", "234", "567", "x", "12"]),
        ("gpt-4o", ["école", "École's", " Привет", "Мир中", "123", "4"]),
        ("kimi-k2", ["école", "École's", " Привет", "Мир", "中文", "ひa", "123", "4"]),
    ],
)
def test_rules_that_llama_cpp_cannot_check(load, name, words):
    splitter = load(small_byte_level(pre=name)).native.pre_tokenizer
    text = "".join(words)
    assert [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)] == words


@pytest.mark.parametrize(
    "model",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"],
)
def test_a_converted_model_reads_and_writes_as_its_own_files_do(write, tmp_path, model):
    original = find_text_files(model)
    shutil.copytree(original, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors*"))
    metadata = read_header(llama_cpp.convert(tmp_path / "model", tmp_path / "a.gguf", "f16", "--vocab-only")).metadata
    folder = write(metadata)
    ours = Tokenizer(folder)
    theirs = Tokenizer(original)
    assert ours.vocabulary() == theirs.vocabulary()
    assert ours.special_ids == theirs.special_ids
    assert ours.eos_token_id == theirs.eos_token_id == end_tokens(metadata)[0]

    added = [token.content for token in theirs.native.get_added_tokens_decoder().values()][:20]
    texts = [text for text, _ in published_cases("qwen35")] + random_texts(500, [*added, "e\u0301", "\0", "\xa0"])
    for text in texts:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        assert streamed(ours, ids) == theirs.decode(ids)

    def chat(folder, tokenizer):
        template = ChatTemplate(folder)
        form = ChatFormat.detect(template.source, tokenizer)
        use = ToolUse.read(TOOLS)
        messages = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant", "user")]
        prompts = [template.render(messages, tools=tools, strftime_now=str) for tools in (None, TOOLS)]
        return prompts, form.tool_call_parser, form.reasoning_parser, form.for_parsing(SamplingParams(), use, "never")

    assert chat(folder, ours) == chat(original, theirs)


def test_types_decide_what_is_matched_whole_and_what_replies_show(load):
    added = [("<c>", CONTROL), ("[PAD258]", UNUSED), ("", NORMAL), ("<think>", USER_DEFINED), ("<n>", NORMAL)]
    tokenizer = load(small_byte_level([*added, ("[PAD262]", USER_DEFINED), ("[PAD263]", UNUSED)]))
    assert pieces(tokenizer, "a<c><think><n>") == ["a", "<c>", "<think>", "<", "n", ">"]
    assert streamed(tokenizer, range(256, 264)) == "ab<think><n>"
    assert len(tokenizer.vocabulary()) == 262


def test_spaces_that_gemma_3_defines_as_tokens_are_matched_whole(load):
    tokenizer = load(small_sentencepiece([("  ", USER_DEFINED), ("\n", USER_DEFINED)], add_space_prefix=False))
    assert pieces(tokenizer, "a  b\n   a") == ["a", "  ", "b", "\n", "  ", "▁a"]
    assert streamed(tokenizer, tokenizer.encode(" a  b\n")) == " a  b\n"


def test_gemma_3_without_its_tokenizer_model_merges_into_runs_that_are_stored_as_spaces(load):
    keys = {"model": "gpt2", "pre": "granite-embed-multi-311m", "merges": ["▁ ▁", "▁▁ ▁", "▁ a"], "bos_token_id": 1}
    tokenizer = load(small_sentencepiece([("  ", USER_DEFINED), ("   ", USER_DEFINED)], **keys))
    assert tokenizer.encode("a  b   b a") == [1, 260, 264, 261, 265, 261, 262]
    assert streamed(tokenizer, tokenizer.encode(" a  b")) == " a  b"


@pytest.mark.parametrize(
    ("marker", "keys", "expected"),
    [
        ("<m>", {}, "▁a <m> ▁ ▁a <m> ▁a"),
        ("<m>", {"add_space_prefix": False}, "a <m> ▁a <m> a"),
        ("<m>", {"metaspace.prepend_scheme": "always"}, "▁a <m> ▁a <m> ▁a"),
        ("<m>", {"metaspace.prepend_scheme": "first"}, "▁a <m> ▁a <m> a"),
        ("<m>", {"metaspace.prepend_scheme": "never"}, "a <m> ▁a <m> a"),
        ("[INST]", {}, "▁a [INST] ▁a [INST] a"),
    ],
)
def test_where_sentencepiece_adds_a_space(load, marker, keys, expected):
    tokenizer = load(small_sentencepiece([(marker, CONTROL)], **keys))
    assert pieces(tokenizer, f"a{marker} a{marker}a") == expected.split()
    assert tokenizer.decode(tokenizer.encode("a b")) == "a b"


def test_phi_3s_markers_swallow_whitespace_whatever_the_model_is_called(load, tmp_path):
    text = "<s> a<|user|>\nHello<|end|>\n<|assistant|>\n Hi</s> b<|endoftext|>\nc"
    expected = llama_cpp_tokens(llama_cpp.source("models/ggml-vocab-phi-3.gguf"), text, tmp_path)
    assert load(published("phi-3") | {"general.name": "tuned"}).encode(text, add_special_tokens=False) == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ["ab"]),
        ({"pre": "llama-bpe"}, ["$A: 1", "ab"]),
        ({"pre": "llama-bpe", "add_bos_token": False}, ["ab"]),
        ({"add_bos_token": True, "add_eos_token": True}, ["$A: 1", "ab", "<e>"]),
        ({"model": "gemma4", "add_bos_token": False}, ["$A: 1", "ab"]),
        ({"pre": "gemma4"}, ["$A: 1", "ab"]),
    ],
)
def test_bos_and_eos_are_added(load, keys, expected):
    metadata = small_byte_level([("$A: 1", CONTROL), ("<e>", CONTROL)], bos_token_id=257, eos_token_id=258, **keys)
    assert pieces(load(metadata), "ab", add_special_tokens=True) == expected


@pytest.mark.parametrize(
    ("keys", "form"),
    [({}, "NFD"), ({"pre": "qwen2"}, "NFC"), ({"pre": "qwen35"}, "NFC"), ({"normalizer.nfc": True}, "NFC")],
)
def test_accents_are_composed_for_the_models_that_expect_it(load, keys, form):
    tokenizer = load(small_byte_level(**keys))
    assert tokenizer.decode(tokenizer.encode("e\u0301")) == unicodedata.normalize(form, "é")


@pytest.mark.parametrize(("name", "count"), [("llama-bpe", 1), ("smaug-bpe", 1), ("gpt-4o", 1), ("qwen2", 3)])
def test_a_word_without_merges_is_one_token_for_tiktoken_models(load, name, count):
    assert len(load(small_byte_level([("xyz", NORMAL)], pre=name)).encode("xyz")) == count


@pytest.mark.parametrize(
    ("added", "keys", "expected"),
    [
        ([("<a>", CONTROL), ("<b>", CONTROL), ("<c>", CONTROL)], {"eos": 259, "eot": 257, "eom": 258}, [259, 257, 258]),
        ([("<|end|>", CONTROL), ("<|return|>", CONTROL), ("<|call|>", CONTROL)], {"eos": 258, "eot": 257}, [258, 259]),
        ([("<|end|>", CONTROL), ("<|call|>", CONTROL)], {}, [257, 258]),
        ([("</s>", USER_DEFINED), ("<end_of_turn>", NORMAL), ("<eos>", CONTROL)], {}, [258, 259]),
        ([], {"eos": 2**32 - 1}, []),
    ],
)
def test_end_tokens(load, added, keys, expected):
    metadata = small_byte_level(added, **{f"{role}_token_id": token for role, token in keys.items()})
    assert end_tokens(metadata) == expected
    assert load(metadata).special_ids >= set(expected)


def test_templates_have_their_names_and_the_models_tokens(write):
    templates = {
        "tokenizer.chat_template": "{{ bos_token }}é{{ eos_token }}",
        "tokenizer.chat_template.tool_use": "tools",
    }
    template = ChatTemplate(write(small_sentencepiece() | templates))
    messages = [{"role": "user", "content": "Hi"}]
    assert template.render(messages) == "<s>é</s>"
    assert template.render(messages, tools=TOOLS) == "<s>tools"
    assert ChatTemplate(write(small_sentencepiece())).source is None


@pytest.mark.parametrize(
    ("source", "add_bos", "expected"),
    [
        ("a", True, "<s>a"),
        (" a", True, "<s> a"),
        ("  {% if true %}\na{% endif %}", True, "<s>a"),
        ("{{ bos_token }}a", True, "<s>a"),
        ("<s>a", True, "<s>a"),
        ("a", False, "a"),
    ],
)
def test_a_template_that_lacks_bos_gets_it_if_the_file_adds_one(write, source, add_bos, expected):
    templates = dict.fromkeys(["tokenizer.chat_template", "tokenizer.chat_template.tool_use"], source)
    template = ChatTemplate(write(small_sentencepiece(add_bos_token=add_bos) | templates))
    messages = [{"role": "user", "content": "Hi"}]
    assert template.render(messages) == template.render(messages, tools=TOOLS) == expected


ADDED = [("[PAD]", CONTROL), ("", NORMAL), ("<|im_end|>", CONTROL), ("  ", USER_DEFINED), ("<tool_call>", USER_DEFINED)]
KINDS = {
    "byte-level": small_byte_level(ADDED, pre="qwen2"),
    "Llama 2": small_sentencepiece(ADDED),
    "Mistral": small_sentencepiece([*ADDED, ("[INST]", CONTROL)]),
    "Gemma 3": small_sentencepiece(ADDED, add_space_prefix=False),
    "Gemma 4": small_sentencepiece(ADDED, model="gemma4", merges=["▁ a", "a b"], bos_token_id=1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_grammars_work(load, kind):
    tokenizer = load(KINDS[kind])
    ends = end_tokens(KINDS[kind])
    compiler = GrammarCompiler(tokenizer.native, 300, ends)
    tag = tokenizer.token_id("<tool_call>")
    choose = random.Random(0)
    for _ in range(10):
        grammar = compiler.compile(GrammarSpec("lark", f'start: <[{tag}]> "ab a" /[ abé]{{5}}中/'))
        ids = []
        while not ids or ids[-1] not in ends:
            logits = np.zeros(300, np.float32)
            grammar.mask(logits)
            allowed = np.flatnonzero(logits == 0).tolist()
            assert set(grammar.forced_tokens()[:1]) <= set(allowed)
            ids.append(choose.choice(allowed))
            grammar.accept(ids[-1])
        assert re.fullmatch("<tool_call>ab a[ abé]{5}中", streamed(tokenizer, ids))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "tokens is missing"),
        (small_byte_level(model="bert"), "model is 'bert'"),
        (small_byte_level(pre="new"), "pre is 'new'"),
        (small_byte_level(pre="default"), "pre is missing or 'default'"),
        ({key: value for key, value in small_byte_level().items() if "pre" not in key}, "pre is missing"),
        (small_byte_level(tokens=[]), "tokens is empty"),
        (small_byte_level([("ab", NORMAL)]), "tokens has 'ab' twice, as 256 and 257"),
        (small_byte_level([("a" * 5000, NORMAL)]), "tokens has a token of more than"),
        (small_byte_level([("x1", 9)]), "token_type has the unknown type 9"),
        (small_byte_level(token_type=[NORMAL]), "token_type has 1 entries for 257 tokens"),
        (small_byte_level(merges=["a c"]), "merges has 'a c'"),
        (small_byte_level(merges=["ab"]), "merges has 'ab'"),
        (small_byte_level(eos_token_id=257), "eos_token_id is 257"),
        (small_byte_level(eos_token_id=True), "eos_token_id must be an integer"),
        (small_byte_level(add_bos_token=True), "bos_token_id is missing"),
        (small_byte_level(**{"normalizer.lowercase": True}), "lowercase is set"),
        (small_byte_level() | {"tokenizer.chat_template./../x": "a"}, "the name in 'tokenizer.chat_template./../x'"),
        (small_sentencepiece(scores=[float("nan")] * 264), "scores has an entry that is not a number"),
        (small_sentencepiece(**{"metaspace.prepend_scheme": "legacy"}), "prepend_scheme is 'legacy'"),
    ],
)
def test_an_error_names_the_key(metadata, message):
    with pytest.raises(LoadError, match=re.escape(message)):
        tokenizer_files(metadata)


def test_damaged_metadata_is_refused_or_gives_a_tokenizer_that_works(tmp_path):
    choose = random.Random(0)
    values = [-1, 0, 3, 5, 258, 2**64 - 1, 1.5, float("inf"), float("nan"), True, False, [], [1], ["a"], b"a", None]
    values += ["", " ", "▁", "a b", "a  b", "\0", "<0xZZ>", "[PAD3]", "gpt2", "llama", "gemma4", "first"]
    roles = ("bos", "eos", "eot", "unknown", "padding")
    names = [*(f"{role}_token_id" for role in roles), "add_bos_token", "add_eos_token", "metaspace.prepend_scheme"]
    optional = [*keyed(**dict.fromkeys(names)), "tokenizer.chat_template", "tokenizer.chat_template.a"]
    errors = []
    for _ in range(1000):
        metadata = dict(choose.choice(list(KINDS.values())))
        for _ in range(choose.randint(1, 2)):
            key = choose.choice([*metadata, *metadata, *optional])
            value = choose.choice(values)
            if isinstance(old := metadata.get(key), list) and old and choose.random() < 0.8:
                index = choose.choice([0, len(old) - 1, choose.randrange(len(old))])
                metadata[key] = [*old[:index], value, *old[index + 1 :]]
            elif value is None:
                metadata.pop(key, None)
            else:
                metadata[key] = value
        try:
            files = tokenizer_files(metadata)
        except LoadError as error:
            errors.append(str(error))
            continue
        (tmp_path / "tokenizer.json").write_text(files["tokenizer.json"], encoding="utf-8")
        tokenizer = Tokenizer(tmp_path)
        count = len(metadata["tokenizer.ggml.tokens"])
        assert max(tokenizer.encode(" ab a\0中<tool_call>  ") + end_tokens(metadata)) < count
        assert tokenizer.decode(range(count))
        assert all(tokenizer.decode([token]) is not None for token in (0, 259, count - 1))
    assert 500 < len(errors) < 950
    assert all(error.startswith("tokenizer.") for error in errors)
