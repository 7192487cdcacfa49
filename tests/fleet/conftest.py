import json

import pytest

from tests.support.tiny import write_model, write_tokenizer


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random model that starts and answers fast. Routing does not care what the tokens mean."""
    folder = write_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=4096)
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return write_tokenizer(folder, 96, first_letter="一")
