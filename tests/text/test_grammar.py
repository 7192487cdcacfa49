import json
import re

import numpy as np
import pytest

from tercel.core.errors import RequestError
from tercel.core.request import GrammarSpec
from tercel.sampling.grammar import GrammarCompiler

VOCAB_SIZE = 49_200  # padded, and not a multiple of 32
EOS = [2, 0]
OK = json.dumps(
    {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
)


@pytest.fixture(scope="module")
def compiler(byte_level):
    return GrammarCompiler(byte_level.native, VOCAB_SIZE, EOS)


def allowed(grammar):
    logits = np.zeros(VOCAB_SIZE, np.float32)
    grammar.mask(logits)
    return np.flatnonzero(logits == 0).tolist()


@pytest.mark.parametrize(
    ("kind", "source", "pattern"),
    [
        ("json_schema", OK, r'\{"ok": ?(true|false)\}'),
        ("regex", r"\d{3}-é[a/]", r"[0-9]{3}-é[a/]"),
        ("ebnf", 'root ::= greeting " " [0-9]{2}\ngreeting ::= "hi" | "ho"  # either', r"h[io] [0-9]{2}"),
        ("lark", 'start: "x" | "(" start ")"', r"\(*x\)*"),
    ],
)
def test_any_allowed_tokens_match_and_end(compiler, byte_level, kind, source, pattern):
    random = np.random.default_rng(0)
    for _ in range(5):
        grammar = compiler.compile(GrammarSpec(kind, source))
        ids = []
        while (choices := allowed(grammar)) != sorted(EOS):
            ids.append(int(random.choice(choices)))
            grammar.accept(ids[-1])
        assert re.fullmatch(pattern, byte_level.decode(ids))
        for token in EOS:  # as under `ignore_eos`
            grammar.accept(token)
            assert allowed(grammar) == sorted(EOS)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ('root ::= line "."\nline ::= [^\\n]+', "It is so."),
        ('  root ::= "a" "bd" | "ab" "c"  # root ::= either', "abd"),
        ('root ::= "(" root ")" | "x"', "((x))"),
    ],
)
def test_an_ebnf_rule_does_not_swallow_what_follows_it(compiler, byte_level, source, text):
    grammar = compiler.compile(GrammarSpec("ebnf", source))
    for token in byte_level.encode(text):
        assert token in allowed(grammar)
        grammar.accept(token)
    assert EOS[0] in allowed(grammar)


def test_forced_tokens_are_allowed_and_change_nothing(compiler, byte_level):
    spec = GrammarSpec("regex", "The final answer is: (yes|no), and that is all of it")
    asked = compiler.compile(spec)
    unasked = compiler.compile(spec)
    drafts = []
    for token in byte_level.encode("The final answer is: no, and that is all of it"):
        forced = asked.forced_tokens()
        drafts.append(byte_level.decode(forced))
        assert allowed(asked) == allowed(unasked)
        assert set(forced[:1]) <= set(allowed(asked))
        asked.accept(token)
        unasked.accept(token)
    assert drafts[0] == "The final answer is:"


def test_the_constraint_starts_after_the_reasoning(compiler, byte_level):
    grammar = compiler.compile(GrammarSpec("regex", "yes", after_token=100))
    grammar.accept(500)
    assert (len(allowed(grammar)), grammar.forced_tokens()) == (VOCAB_SIZE - len(EOS), [])
    grammar.accept(100)
    assert all("yes".startswith(byte_level.token_text(token)) for token in allowed(grammar))


def test_reasoning_that_the_model_must_open_may_be_skipped(compiler, byte_level):
    plain = compiler.compile(GrammarSpec("regex", "yes, it is"))
    thinking = compiler.compile(GrammarSpec("regex", "yes, it is", after_token=100, reasoning_token=31))
    assert (allowed(thinking), thinking.forced_tokens()) == ([31, *allowed(plain)], [])
    bits = np.unpackbits(thinking.allowed(VOCAB_SIZE // 32).view(np.uint8), bitorder="little")
    assert np.flatnonzero(bits).tolist() == allowed(thinking)

    skipping = thinking.fork()
    thinking.accept(31)
    assert len(allowed(thinking)) == VOCAB_SIZE - len(EOS)
    thinking.accept(100)
    assert allowed(thinking) == allowed(plain)

    for grammar in (plain, skipping):
        grammar.accept(byte_level.token_id("yes"))
    assert (allowed(skipping), skipping.forced_tokens()) == (allowed(plain), plain.forced_tokens())


def test_a_long_chain_of_references_does_not_crash(compiler, byte_level):
    chain = {str(index): {"items": {"$ref": f"#/$defs/{(index + 1) % 3000}"}} for index in range(3000)}
    schema = json.dumps({"$ref": "#/$defs/0", "$defs": chain}, separators=(",", ":"))
    assert byte_level.token_id("[") in allowed(compiler.compile(GrammarSpec("json_schema", schema)))


@pytest.mark.parametrize(
    ("kind", "source", "cause"),
    [
        ("regex", "(", "unclosed group"),
        ("regex", "a" * 20_000, "the limit is 16384"),
        ("regex", r"[^\s\S]", "allows no token"),
        ("ebnf", 'other ::= "a"', "root"),
        ("ebnf", 'root ::= "a"\n | "b"', 'root ::= "a"'),
        ("json_schema", "{", "not valid"),
        ("json_schema", "[]", "must be an object"),
        ("json_schema", '{"type": "text"}', "text"),
        ("json_schema", '{"items":' * 500 + "{}" + "}" * 500, "recursion"),
        ("json_schema", "[" * 100_000, "not valid"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_grammars_name_the_cause(compiler, kind, source, cause):
    with pytest.raises(RequestError, match=cause):
        compiler.compile(GrammarSpec(kind, source))


def test_a_forbidden_token_is_a_request_error(compiler, byte_level):
    grammar = compiler.compile(GrammarSpec("regex", "yes"))
    grammar.accept(byte_level.token_id("no"))
    with pytest.raises(RequestError, match="grammar"):
        allowed(grammar)


def test_a_tokenizer_may_have_tokens_that_the_model_lacks(byte_level):
    *known, lacking = byte_level.encode("it is photosynthesis")
    grammar = GrammarCompiler(byte_level.native, lacking, EOS).compile(GrammarSpec("regex", "it is photosynthesis"))
    assert grammar.forced_tokens() == known
    logits = np.zeros(lacking, np.float32)
    grammar.mask(logits)
    assert logits[known[0]] == 0
    assert logits[known[1]] == -np.inf
