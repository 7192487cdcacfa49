import json

import pytest

from tercel.core.errors import TercelError
from tercel.loader.hub import find_model
from tercel.text.chat_template import ChatTemplate
from tercel.text.tokenizer import Tokenizer
from tercel.training.prompts import FilePrompts, SyntheticPrompts, is_held_out
from tests.support.running import SMALL


@pytest.fixture(scope="module")
def text():
    folder = find_model(SMALL, None, None, False)
    return Tokenizer(folder), ChatTemplate(folder)


def test_synthetic_conversations_follow_the_chat_template(text):
    tokenizer, template = text
    prompts = SyntheticPrompts(tokenizer, template, seed=0)
    lengths = set()
    for number in range(200):
        turns = prompts(number)
        assert turns == prompts(number)
        played = "".join(tokenizer.decode(turn.lead_in, False) + "..." for turn in turns).removesuffix("...")
        parts = [part.removesuffix("<|im_end|>\n").partition("\n") for part in played.split("<|im_start|>")[2:-1]]
        assert played == template.render([{"role": role, "content": content} for role, _, content in parts])
        assert (turns[-1].temperature == 0) == is_held_out(number)
        lengths.add(len(turns))
    assert lengths == {1, 2, 3, 4}


def test_a_model_without_a_template_needs_prompts(text, tmp_path):
    with pytest.raises(TercelError, match="give --prompts"):
        SyntheticPrompts(text[0], ChatTemplate(tmp_path), seed=0)


def test_every_form_of_prompt_is_used_and_held_out_ones_are_never_trained_on(text, tmp_path):
    tokenizer, template = text
    forms = [
        lambda q: {"turns": [q]},
        lambda q: {"prompt": q},
        lambda q: {"messages": [{"role": "user", "content": q}]},
    ]
    records = [forms[index % 3](f"Question {index}?") for index in range(30)] + [{"prompt": "long " * 200}]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    prompts = FilePrompts(path, tokenizer, template, room=100, seed=0)
    seen = {True: set(), False: set()}
    for number in range(30):
        seen[is_held_out(number)].add(tokenizer.decode(prompts(number)[0].lead_in, False))
    assert (len(seen[True]), len(seen[False])) == (5, 25)
    chats = {template.render([{"role": "user", "content": f"Question {i}?"}]) for i in range(30) if i % 3 != 1}
    assert seen[True] | seen[False] == chats | {f"Question {i}?" for i in range(1, 30, 3)}


def test_a_file_of_only_overlong_prompts_is_refused(text, tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("long " * 200)
    with pytest.raises(TercelError, match="no prompt of 1 to 92 tokens"):
        FilePrompts(path, *text, room=100, seed=0)
