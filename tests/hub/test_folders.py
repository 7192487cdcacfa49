"""A path that is not plainly a model loads, or is told for what it is."""

import shutil

import pytest

from tercel.core.errors import LoadError
from tercel.loader.hub import find_model
from tests.support.running import start
from tests.support.tiny import write_model

ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]
SPLIT = ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"]


def find_among(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"base_model_name_or_path": "acme/base"}')
    return find_model(str(folder), None, None, progress=False)


@pytest.mark.parametrize(
    ("names", "found"),
    [
        (["m.gguf", "mmproj-F16.gguf", "imatrix.gguf", ".cache/old.gguf"], "m.gguf"),
        (["m.GGUF", "config.json"], "m.GGUF"),
        (SPLIT, SPLIT[0]),
        (["m.gguf", "config.json", "model.safetensors"], ""),
    ],
)
def test_a_folders_one_model_is_found(tmp_path, names, found):
    assert find_among(tmp_path, names) == tmp_path / found


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (ADAPTER, "is a LoRA or other adapter for 'acme/base'.* merge it"),
        ([*ADAPTER, "config.json", "checkpoint-5/config.json"], "is a LoRA"),
        (["m-Q4_0.gguf", *SPLIT], f"give the path of one of them: {SPLIT[0]}, m-Q4_0.gguf$"),
        (["a/config.json", "acme/b/config.json", "c.gguf"], "is a folder of models; .*: a, acme/b, c.gguf$"),
        ([f"{number}.gguf" for number in range(25)], "and 5 more$"),
    ],
)
def test_any_other_folder_is_named_for_what_it_is(tmp_path, names, cause):
    with pytest.raises(LoadError, match=cause):
        find_among(tmp_path, names)


def test_a_gguf_file_keeps_the_name_that_it_was_given_by(tmp_path):
    (tmp_path / "blob").write_bytes(b"GGUF")
    link = tmp_path / "m.gguf"
    link.symlink_to("blob")
    assert find_model(str(link), None, None, progress=False) == link
    assert find_model(str(link.resolve()), None, None, progress=False).name == "blob"


def test_one_file_of_a_model_points_to_its_folder(tiny):
    with pytest.raises(LoadError, match="give the model's folder"):
        start(tiny / "model.safetensors")


def test_an_adapter_beside_a_model_is_not_passed_over_in_silence(tiny, tmp_path, caplog):
    folder = find_among(shutil.copytree(tiny, tmp_path / "model"), ADAPTER)
    assert start(folder).info.numerics_fingerprint == start(tiny).info.numerics_fingerprint
    assert caplog.text.count("is NOT applied") == 1


def test_loose_weights_load_beside_macos_files_but_not_beside_another_models(tmp_path):
    weights = (write_model(tmp_path) / "model.safetensors").rename(tmp_path / "base.safetensors")
    (tmp_path / "._base.safetensors").write_bytes(b"\0\5\26\7")
    start(tmp_path)
    shutil.copy(weights, tmp_path / "tuned.safetensors")
    with pytest.raises(LoadError, match=r"is in tuned\.safetensors and another file"):
        start(tmp_path)
