"""`tercel train` reads these targets too."""

import json
import shutil
from types import SimpleNamespace

import pytest

from tercel.training import run as run_module
from tercel.training.settings import TrainingSettings
from tests.mtp.checkpoints import pattern
from tests.support.running import accepted, request, run, start
from tests.training.conftest import TEMPLATE

pytestmark = pytest.mark.mtp


@pytest.mark.parametrize("case", ["deepseek", "gemma"])
def test_an_eagle_head_can_be_trained_and_served(pairs, tmp_path, monkeypatch, case):
    folder = shutil.copytree(pairs(case, trained=True).folder, tmp_path / "target")
    now = [0.0]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    monkeypatch.setattr(run_module, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def tick(report):
        now[0] += 0.1 if report.loss is None else 0.4

    assert run_module.Run(case, folder, tmp_path / "head", TrainingSettings(threads=1, minutes=0.2)).complete(tick, 0)
    loop = start(folder, speculative_draft_model_path=str(tmp_path / "head"), speculative_adaptive=False)
    assert loop.info.config.speculative_algorithm == "EAGLE3"
    asked = [request(pattern(0, 20), max_new_tokens=40)]
    answers = run(loop, asked)
    assert answers == run(start(folder, speculative_algorithm="NONE"), asked)
    assert accepted(answers) > 0
