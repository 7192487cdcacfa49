import json

import pytest
from safetensors.numpy import load_file, save_file

from tests.support.tiny import write_model

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + m.content + 'z' }}{% endfor %}{% if add_generation_prompt %}a{% endif %}"
)


@pytest.fixture(scope="package")
def toy(tmp_path_factory):
    """A random target with a chat template. Its tokens are the letters from `a` on."""
    folder = write_model(tmp_path_factory.mktemp("toy"), num_hidden_layers=4, eos_token_id=25)
    # As in a real model, the last token then tells much about the next. Otherwise there is little to learn in seconds.
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"] *= 60
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder
