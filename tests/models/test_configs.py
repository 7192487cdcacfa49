"""What a config.json means, with no weights: real files, and files that leave keys out."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig

from tercel.core.errors import LoadError
from tercel.loader.config import read_config
from tests.models.cases import CASES, publish
from tests.support.tiny import edit_config

# Other people's files are not in the repository.
REAL = Path(__file__).parents[3] / "shared" / "data" / "model-files" / "configs"
needs_real_configs = pytest.mark.skipif(not REAL.is_dir(), reason=f"{REAL} is missing")
# Layers, hidden size and context length.
LOADED = {
    "Qwen--Qwen3-0.6B": (28, 1024, 40960),
    "Qwen--Qwen3-8B": (36, 4096, 40960),
    "Qwen--Qwen3-30B-A3B": (48, 2048, 40960),
    "Qwen--Qwen3-30B-A3B-FP8": (48, 2048, 40960),
    "Qwen--Qwen3-VL-4B-Instruct": (36, 2560, 262144),
    "Qwen--Qwen3.5-27B": (64, 5120, 262144),
    "Qwen--Qwen3.5-35B-A3B": (40, 2048, 262144),
    "deepseek-ai--DeepSeek-V3": (61, 7168, 163840),
    "google--gemma-4-26B-A4B": (30, 2816, 262144),
    "meta-llama--Meta-Llama-3.1-8B": (32, 4096, 131072),
    "mistralai--Mixtral-8x7B-v0.1": (32, 4096, 32768),
    "openai--gpt-oss-20b": (24, 2880, 131072),
    "Qwen--Qwen3-32B-FP8-Static-PerTensor": (64, 5120, 40960),
    # These two configs do not mention their quantisation, which hf_quant_config.json and the tensors tell.
    "nvidia--Llama-3.1-70B-Instruct-FP8": (80, 8192, 131072),
    "nvidia--Qwen3-235B-A22B-NVFP4": (94, 4096, 40960),
}
REFUSED = {
    "nvidia--Gemma-4-31B-IT-NVFP4": "quantised with 'modelopt NVFP4'",
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "the architecture NemotronHForCausalLM",
}


def real(name, folder):
    shutil.copyfile(REAL / f"{name}_config.json", folder / "config.json")
    return folder


def completed(folder):
    """Read a config after transformers has filled in its defaults, and given its keys today's spelling."""
    AutoConfig.from_pretrained(folder).to_json_file(folder / "config.json", use_diff=False)
    return read_config(folder)


@needs_real_configs
@pytest.mark.parametrize("name", LOADED)
def test_a_real_config_loads(tmp_path, name):
    config = read_config(real(name, tmp_path))
    assert (config.num_layers, config.hidden_size, config.context_length) == LOADED[name]
    assert config == completed(tmp_path)


@needs_real_configs
@pytest.mark.parametrize("name", REFUSED)
def test_a_real_config_is_refused_by_name(tmp_path, name):
    with pytest.raises(LoadError, match=REFUSED[name]):
        read_config(real(name, tmp_path))


@needs_real_configs
def test_the_real_gpt_oss_loads_without_its_quantisation(tmp_path):
    edit_config(real("openai--gpt-oss-20b", tmp_path), "quantization_config")
    config = read_config(tmp_path)
    assert [layer.cache.window for layer in config.layers] == [128, None] * 12
    assert config == completed(tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_a_missing_key_is_refused_or_means_what_it_does_to_transformers(cases, tmp_path, name):
    path = publish(shutil.copytree(cases(name), tmp_path, dirs_exist_ok=True), name) / "config.json"
    whole = json.loads(path.read_text())
    text = whole.get("text_config", whole)
    # A wrong number of KV heads does not get past the shapes of the tensors.
    for key in text.keys() - {"architectures", "model_type", "num_key_value_heads"}:
        rest = {other: value for other, value in text.items() if other != key}
        path.write_text(json.dumps(rest if text is whole else whole | {"text_config": rest}))
        try:
            config = read_config(tmp_path)
        except LoadError:  # it has no default here, or the default does not fit a tiny model
            continue
        assert config == completed(tmp_path), key


def test_gemma_3s_published_text_config_has_few_keys(tmp_path):
    text = {"model_type": "gemma3_text", "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    whole = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(whole))
    assert read_config(tmp_path) == completed(tmp_path)


def test_the_served_context_reaches_a_wrapped_text_model(cases, tmp_path):
    whole = json.loads((cases("mistral-vision") / "config.json").read_text())
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    whole["text_config"]["rope_scaling"] = {"rope_type": "longrope", "original_max_position_embeddings": 32} | factors
    (tmp_path / "config.json").write_text(json.dumps(whole))
    assert [read_config(tmp_path, served).layers[0].mixer.rotary.frequencies[0] for served in (32, 33)] == [1, 0.5]


@pytest.mark.parametrize("old_name", ["su", "yarn"])
def test_phi_3_knows_the_old_names_of_longrope(cases, tmp_path, old_name):
    folder = publish(shutil.copytree(cases("phi4-mini"), tmp_path, dirs_exist_ok=True), "phi4-mini")
    rope = json.loads((folder / "config.json").read_text())["rope_scaling"]
    edit_config(folder, rope_scaling={"type": old_name} | {key: rope[key] for key in ("short_factor", "long_factor")})
    assert read_config(folder) == read_config(cases("phi4-mini"))
