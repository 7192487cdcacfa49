import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tercel.core.errors import LoadError, RequestError
from tercel.text.tokenizer import Tokenizer


def test_ids_equal_those_of_transformers(smol_folder, byte_level):
    reference = AutoTokenizer.from_pretrained(smol_folder)
    text = "<|im_start|>user\nNaïve  cafés, 1234 東京 🦅\r\n\tdon't<|im_end|>"
    ids = byte_level.encode(text)
    assert ids == reference.encode(text)
    assert byte_level.decode(ids) == reference.decode(ids, skip_special_tokens=True)
    assert byte_level.decode(ids, skip_special_tokens=False) == text
    assert byte_level.eos_token_id == reference.eos_token_id


@settings(derandomize=True, deadline=None)
@given(
    st.text(st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="▁<", max_codepoint=0x1FFFF), min_size=1)
)
def test_token_bytes_join_to_the_text(byte_level, sentencepiece, text):
    for tokenizer, lead in ((byte_level, ""), (sentencepiece, " ")):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert b"".join(map(tokenizer.token_bytes, ids)) == (lead + text).encode()


def test_bos_is_optional_and_saved_truncation_is_ignored(sentencepiece):
    assert sentencepiece.encode("a b a b a b") == [1, *sentencepiece.encode("a b", add_special_tokens=False) * 3]
    assert sentencepiece.eos_token_id == 2


def test_padding_ids_are_empty(byte_level):
    assert byte_level.token_bytes(50_000) == b""
    assert byte_level.decode([*byte_level.encode("hi"), 50_000]) == "hi"


def test_bad_input_is_a_request_error(byte_level):
    with pytest.raises(RequestError, match="lone surrogate at character 1"):
        byte_level.encode("a\ud800")
    with pytest.raises(RequestError, match="token id"):
        byte_level.decode([-1])


def test_missing_and_damaged_files_are_named(smol_folder, tmp_path):
    with pytest.raises(LoadError, match=r"cannot read .*tokenizer\.json"):
        Tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_bytes((smol_folder / "tokenizer.json").read_bytes()[:1000])
    with pytest.raises(LoadError, match=r"tokenizer\.json is damaged"):
        Tokenizer(tmp_path)
