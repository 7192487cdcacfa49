"""Runs llama.cpp's converter for each line of its input, and answers with a line that holds any failure."""

import json
import logging
import sys
import traceback
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from io import StringIO
from unittest.mock import patch


def set_tiny_vocabulary(model):
    """The converter knows tokenizers by a hash of what they do, so it would refuse a made-up one."""
    tokenizer = json.loads((model.dir_model / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer = model.gguf_writer
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in special else 1 for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(len(tokens) - 1)
    writer.add_eos_token_id(len(tokens) - 1)
    writer.add_add_bos_token(False)
    if (template := model.dir_model / "chat_template.jinja").exists():
        writer.add_chat_template(template.read_text())


def with_subclasses(base):
    return {base}.union(*map(with_subclasses, base.__subclasses__()))


def convert(arguments, tiny, separate):
    import convert_hf_to_gguf
    from conversion import deepseek, gemma, glm, gpt_oss, granite, llama, mistral3, phi, qwen, qwen3vl  # noqa: F401
    from conversion.base import TextModel

    with ExitStack() as patches:
        patches.enter_context(patch.object(sys, "argv", ["convert_hf_to_gguf.py", *arguments]))
        for family in with_subclasses(TextModel):
            if tiny and "set_vocab" in vars(family):
                patches.enter_context(patch.object(family, "set_vocab", set_tiny_vocabulary))
            for switch in ("no_mtp", "mtp_only"):  # the converter keeps these flags on the class
                patches.enter_context(patch.object(family, switch, getattr(family, switch)))
        if separate:
            patches.enter_context(patch.object(qwen.Qwen3_5TextModel, "_SHARED_INPUT_MERGES", ()))
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    logging.disable(logging.WARNING)
    for line in sys.stdin:
        failure = None
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            try:
                convert(**json.loads(line))
            except (Exception, SystemExit):
                failure = traceback.format_exc()
        print(json.dumps(failure), flush=True)
