"""Getting a model from the hub, with the hub's real client and a mock server."""

import hashlib
import io
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from tercel.backends import create_backend
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.loader import download_progress, preflight
from tercel.loader.hub import find_model, find_text_files, is_cached
from tercel.loader.placement import Placement
from tercel.loader.target import TargetSource
from tercel.text.chat_template import ChatTemplate
from tests.gguf.editing import write_file
from tests.support.fleet import route
from tests.support.heads import write_head
from tests.support.mock_hub import files_of
from tests.support.running import request, run, start
from tests.support.server import serve, wait_for
from tests.support.tiny import write_model

NAME = "acme/model"
WEIGHTS = "model.safetensors"


def find(name=NAME, revision=None, **options):
    return find_model(name, revision, None, **{"progress": False, **options})


def with_config(files, **changed):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changed).encode()}


def test_only_what_is_read_downloads_and_a_second_start_asks_nothing(hub, model, tiny):
    unused = ["pytorch_model.bin", "consolidated.safetensors", "original/config.json", "model-Q8_0.gguf", "README.md"]
    commit = hub.publish(NAME, model | dict.fromkeys(unused, b"unused"))
    asked = [request([1, 2], max_new_tokens=3)]
    assert run(start(NAME), asked) == run(start(tiny), asked)
    assert sorted(hub.downloaded) == sorted(model)
    hub.requests = 0
    assert find().name == find(revision=commit).name == commit
    assert hub.requests == 0
    assert Path(hf_hub_download(NAME, WEIGHTS, local_files_only=True)).parent == find()


def test_a_cache_that_another_program_made_is_used_and_completed(hub, model, monkeypatch):
    hub.publish(NAME, model)
    for path in ("config.json", WEIGHTS):
        folder = Path(hf_hub_download(NAME, path)).parent
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert find(is_draft=True) == folder
        with pytest.raises(LoadError, match="HF_HUB_OFFLINE forbids a download"):
            find()
    assert find() == folder
    assert sorted(hub.downloaded) == sorted(model)


@pytest.mark.parametrize("has_defaults", [True, False])
def test_a_cached_tokenizer_does_not_stand_for_the_end_tokens(hub, model, has_defaults):
    if not has_defaults:
        del model["generation_config.json"]
    hub.publish(NAME, model)
    for path in ("config.json", "tokenizer.json"):
        hf_hub_download(NAME, path)
    folder = find_text_files(NAME)
    assert (folder / "generation_config.json").exists() == has_defaults
    hub.requests = 0
    assert (find_text_files(NAME), hub.requests) == (folder, 0)


def test_a_cache_that_cannot_be_read_is_named_or_passed_over(tmp_path):
    cache = str(tmp_path / ("x" * 300))  # fails for root too, unlike a lack of permission
    assert not is_cached(NAME, None, cache)
    with pytest.raises(LoadError, match=r"cannot read .*xxx"):
        find_model(NAME, None, cache, progress=False)


def test_what_a_killed_download_left_is_deleted(hub, model):
    hub.publish(NAME, model)
    blobs = find_text_files(NAME).parents[1] / "blobs"
    just_killed = f"{hashlib.sha1(model[WEIGHTS]).hexdigest()}.1"
    for name, times in {just_killed: None, "long-dead.1": (0, 0), "running.2": None, "resumable": (0, 0)}.items():
        (blobs / f"{name}.incomplete").touch()
        os.utime(blobs / f"{name}.incomplete", times)
    find()
    assert {partial.stem for partial in blobs.glob("*.incomplete")} == {"running.2", "resumable"}


def test_a_look_at_a_newer_commit_by_another_program_hides_no_download(hub, model):
    hub.publish(NAME, model)
    folder = find()
    hub.publish(NAME, model | {"README.md": b"newer"})
    for path in ("config.json", "tokenizer.json"):
        hf_hub_download(NAME, path)
    hub.requests = 0
    assert [find(), find_text_files(NAME), hub.requests] == [folder, folder, 0]


def test_what_an_index_names_and_further_templates_download(hub, tmp_path):
    files = files_of(write_model(tmp_path / "model", shard_size="80KB"))
    for shard, name in zip(sorted(files)[2:4], ["mtp.safetensors", "extra/layer.safetensors"], strict=True):
        files[name] = files.pop(shard)
        files[f"{WEIGHTS}.index.json"] = files[f"{WEIGHTS}.index.json"].replace(shard.encode(), name.encode())
    hub.publish(NAME, files | {"additional_chat_templates/tool_use.jinja": b"{{ tools }}"})
    assert ChatTemplate(start(NAME).info.model_folder).source == "{{ tools }}"
    assert {"mtp.safetensors", "extra/layer.safetensors"} < set(hub.downloaded)

    del files["mtp.safetensors"]
    hub.publish("acme/incomplete", files)
    with pytest.raises(LoadError, match=r"lacks mtp\.safetensors, which its index names"):
        find("acme/incomplete")


def test_all_files_are_of_one_commit_though_the_branch_moves(hub, model):
    commit = hub.publish(NAME, model)
    hub.halfway = lambda path: hub.publish(NAME, dict.fromkeys(model, b"newer"))
    assert find().name == commit
    assert files_of(find()) == model


def test_each_revision_keeps_its_own_files(hub, model):
    commits = [
        hub.publish(NAME, with_config(model, rope_theta=len(branch)), branch) for branch in ("main", "refs/pr/1")
    ]
    assert [find().name, find(revision="refs/pr/1").name] == commits
    assert hub.downloaded.count(WEIGHTS) == 1
    assert [find().name, find(revision="refs/pr/1").name] == commits


@pytest.mark.parametrize(
    ("name", "revision", "token", "cause"),
    [
        ("acme/gated", None, None, "is gated: accept its licence at http.*/acme/gated, and set HF_TOKEN"),
        ("acme/gated", None, "hf_other", "is gated: accept its licence .* with the account of your token"),
        ("acme/mistyped", None, None, "nor a model on the hub: check the name. If it is private, set HF_TOKEN"),
        ("acme/mistyped", None, "hf_other", "check the name. If it is private, your token"),
        (NAME, None, "hf_expired", "refused your token"),
        (NAME, "v9", None, "has no branch, tag or commit v9"),
        ("my/models/llama", None, None, "is not a folder, nor a name of the form OWNER/REPO"),
        ("acme/model/file.gguf", None, None, "write OWNER/REPO:file.gguf"),
        ("acme/adapter", None, None, "is a LoRA or other adapter for 'acme/model'"),
        ("acme/empty", None, None, "has no config.json"),
        ("acme/onnx", None, None, "has no weights"),
        ("acme/head", None, None, "has no tokenizer.json"),
    ],
)
def test_a_name_that_cannot_be_had_says_why(hub, model, monkeypatch, name, revision, token, cause):
    hub.publish(NAME, model)
    hub.publish("acme/gated", model)
    hub.gated.add("acme/gated")
    adapter = json.dumps({"base_model_name_or_path": NAME}).encode()
    hub.publish("acme/adapter", {"adapter_config.json": adapter, "adapter_model.safetensors": b"weights"})
    hub.publish("acme/empty", {"README.md": b"soon"})
    hub.publish("acme/onnx", {path.replace("safetensors", "onnx"): content for path, content in model.items()})
    hub.publish("acme/head", {path: model[path] for path in ("config.json", WEIGHTS)})
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(LoadError, match=cause):
        find(name, revision)
    assert all(path.endswith(".json") for path in hub.downloaded)


def test_a_token_opens_a_gated_model(hub, model, monkeypatch):
    hub.publish(NAME, model)
    hub.gated.add(NAME)
    monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
    assert files_of(find()) == model


@pytest.mark.parametrize("role", ["target", "draft", "the draft of a local target"])
@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel .* is not supported"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "modelopt|NVFP4"),
    ],
)
def test_a_config_is_refused_before_any_weights_download(hub, model, tiny, role, changed, cause):
    hub.publish(NAME, model)
    hub.publish("acme/refused", with_config(model, **changed))
    target = {"target": "acme/refused", "draft": NAME}.get(role, tiny)
    with pytest.raises(LoadError, match=cause):
        start(target, speculative_draft_model_path=None if role == "target" else "acme/refused")
    assert WEIGHTS not in hub.downloaded


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        (f"{WEIGHTS}.index.json", {"weight_map": {"model.layers.0.mlp.up_proj.weight_scale_2": WEIGHTS}}),
    ],
)
def test_a_quantisation_that_the_config_does_not_mention_is_refused_as_early(hub, model, file, content):
    hub.publish(NAME, model | {file: json.dumps(content).encode()})
    with pytest.raises(LoadError, match=r"NVFP4.* not supported"):
        start(NAME)
    assert WEIGHTS not in hub.downloaded


@pytest.mark.parametrize("architectures", [["LlamaForCausalLMEagle3"], ["LlamaForCausalLM"], ["Unheard"], None])
def test_a_head_is_not_held_to_a_models_config(hub, tiny, tmp_path, architectures):
    hub.publish(NAME, files_of(write_head(tmp_path / "head", tiny, architectures=architectures)))
    assert start(tiny, speculative_draft_model_path=NAME).info.config.speculative_algorithm == "EAGLE3"


def test_a_gguf_architecture_is_refused_before_the_file_downloads(hub, tmp_path):
    for tag, architecture in {"Q4_0": "gpt2", "Q8_0": "llama"}.items():
        write_file(tmp_path / f"m-{tag}.gguf", {"general.name": "m", "general.architecture": architecture}, {})
    hub.publish(NAME, {file.name: file.read_bytes() for file in tmp_path.glob("*.gguf")})
    with pytest.raises(LoadError, match=r"'gpt2' in acme/model:m-Q4_0\.gguf is not supported"):
        find(f"{NAME}:Q4_0")
    find(f"{NAME}:Q8_0")
    assert hub.downloaded == ["m-Q8_0.gguf"]


def test_no_gguf_draft_downloads_for_a_model_that_cannot_fit(hub, model, monkeypatch):
    hub.publish(NAME, model | {"draft-Q8_0.gguf": b"weights"})
    monkeypatch.setattr(preflight, "available_memory", lambda: 1)
    with pytest.raises(LoadError, match="too little memory"):
        start(NAME, speculative_draft_model_path=f"{NAME}:Q8_0")
    assert all(path.endswith(".json") for path in hub.downloaded)


def test_a_download_that_the_disk_cannot_hold_does_not_start(hub, model):
    hub.publish(NAME, model)
    hub.claimed_sizes[WEIGHTS] = 10**18
    with pytest.raises(LoadError, match=r"too little disk space: .* pass --download-dir"):
        find()
    assert WEIGHTS not in hub.downloaded


@pytest.mark.parametrize(
    ("flags", "fits"),
    [
        ({}, False),
        ({"quantization": "int8"}, True),
        ({"device": "cuda"}, True),
        ({"tp_size": 2}, False),
        ({"tp_size": 2, "nnodes": 2, "dist_init_addr": "127.0.0.1:1"}, True),
    ],
)
@pytest.mark.parametrize("tag", ["", ":BF16"])
def test_weights_that_memory_cannot_hold_do_not_download(hub, model, monkeypatch, flags, fits, tag):
    hub.publish(NAME, model | {"model-BF16.gguf": model[WEIGHTS]})
    monkeypatch.setattr(preflight, "available_memory", lambda: int(0.6 * len(model[WEIGHTS])))
    config = EngineConfig(NAME + tag, **flags)
    if fits:
        preflight.find_target(config, progress=False)
    else:
        with pytest.raises(LoadError, match=r"too little memory: .* were not downloaded"):
            preflight.find_target(config, progress=False)
    assert any(path.startswith("model") for path in hub.downloaded) == fits


@pytest.mark.parametrize("flags", [{}, {"dtype": "float32"}, {"quantization": "int8"}, {"quantization": "int4"}])
def test_the_memory_check_asks_for_no_more_than_the_weights_take(tmp_path, flags):
    folder = write_model(tmp_path, "mixtral", hidden_size=64, intermediate_size=128, tie_word_embeddings=True)
    config = EngineConfig(str(folder), **flags)
    taken = TargetSource(config, Placement(create_backend("cpu", 1)), progress=False).weight_bytes
    assert 0.4 * taken < preflight.least_memory(config, folder, weight_bytes=10**12) <= taken


def test_dummy_weights_and_a_router_download_no_weights(hub, model):
    hub.publish(NAME, model)
    assert Path(start(NAME, load_format="dummy").info.model_folder) == find_text_files(NAME)
    assert sorted(hub.downloaded) == sorted(set(model) - {WEIGHTS})


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "partway"), [(io.StringIO, "acme/model: 0.01 GB of 0.02 GB, "), (Terminal, "10.5/24.0 MB")]
)
def test_a_download_shows_bytes_and_time_left(hub, monkeypatch, stream, partway):
    hub.publish(NAME, {"model-Q8_0.gguf": bytes(24_000_000)})
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 10_500_000)
    monkeypatch.setattr(download_progress, "_LINE_SECONDS", 0.01)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "stderr", output := stream())
    hub.halfway = lambda path: wait_for(lambda: partway in output.getvalue(), "the progress", timeout=20)
    find(f"{NAME}:Q8_0", progress=True)
    assert re.search(r"\d:\d\d:\d\d", output.getvalue().split(partway, 1)[1])


def test_a_token_map_comes_from_the_hub(hub, tiny, tmp_path):
    torch.save([3, 5, 8], tmp_path / "map.pt")
    hub.publish("acme/maps", {"llama/map.pt": (tmp_path / "map.pt").read_bytes(), "other.pt": b""})

    def proposable(name):
        loop = start(tiny, speculative_draft_model_path=str(tiny), speculative_token_map=name)
        return loop.runner.speculator.drafters[-1].model.token_ids.tolist()

    assert proposable("acme/maps/llama/map.pt") == [3, 5, 8]
    hub.requests = 0
    assert proposable("acme/maps/llama/map.pt") == [3, 5, 8]
    assert (hub.requests, hub.downloaded) == (0, ["llama/map.pt"])
    with pytest.raises(LoadError, match=r"--speculative-token-map acme/maps/map\.pt is not a file, here or in"):
        proposable("acme/maps/map.pt")


def test_an_offline_router_starts_from_its_workers_download(hub, model, tmp_path, monkeypatch):
    hub.publish(NAME, model | {"vocab.json": b"{}"})
    with serve("--download-dir", tmp_path / "downloads", "--max-total-tokens", 256, model=NAME) as worker:
        assert f"Downloading {NAME}" in worker.log()
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        with route([worker.url]) as router:
            body = {"text": "abc", "sampling_params": {"temperature": 0, "max_new_tokens": 3}}
            routed, direct = (server.http.post("/generate", json=body).json()["text"] for server in (router, worker))
    assert routed == direct


SPLIT = [f"Q6_K/m-Q6_K-0000{part}-of-00002.gguf" for part in (1, 2)]
GGUF_FILES = [
    *(f"m-{tag}.gguf" for tag in ("Q4_K_M", "UD-Q4_K_M", "UD-Q2_K_XL", "Q4_0", "Q4_0_4_4", "BF16", "IQ4_XS", "Q3_K_L")),
    *("m.f16.gguf", "small-Q8_0.gguf", "large-Q8_0.gguf", "m-Q5_0-00002-of-00002.gguf", *SPLIT),
    *("mmproj-F16.gguf", "m-mmproj-F32.gguf", "imatrix_m.gguf", "m-BF16.imatrix.gguf", "mtp-m-Q4_0.gguf"),
]


@pytest.fixture
def ggufs(hub):
    """A repository of GGUF files, with the stub of a config that some have."""
    files = {path: path.encode() for path in GGUF_FILES} | {"config.json": b'{"model_type": "llama"}'}
    hub.publish(NAME, files)
    return files


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("ud-q4_k_m", ["m-UD-Q4_K_M.gguf"]),
        ("Q2_K_XL", ["m-UD-Q2_K_XL.gguf"]),
        ("q4_0", ["m-Q4_0.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("BF16", ["m-BF16.gguf"]),
        ("Q6_K", SPLIT),
        (SPLIT[1], SPLIT),
        ("small-Q8_0.gguf", ["small-Q8_0.gguf"]),
    ],
)
def test_a_tag_downloads_only_its_files_and_only_once(hub, ggufs, tag, files):
    first = find(f"{NAME}:{tag}")
    assert hub.downloaded == files
    assert first.match(files[0])
    assert [first.with_name(Path(path).name).read_text() for path in files] == files
    hub.requests = 0
    assert find(f"{NAME}:{tag}", is_draft=True) == find_text_files(f"{NAME}:{tag}") == first
    assert hub.requests == 0
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


@pytest.mark.parametrize(
    ("tag", "cause"),
    [
        ("", "ask for acme/model:TAG, with one of Q6_K, large-Q8_0.gguf, BF16, IQ4_XS, Q3_K_L, Q4_0, Q4_0_4_4, Q4_K_M"),
        (":Q4_K", "no GGUF file for Q4_K; it has Q6_K, .* UD-Q4_K_M, f16, small-Q8_0.gguf$"),
        (":Q4_XS", "no GGUF file"),
        (":F32", "no GGUF file"),
        (":Q8_0", "several files for Q8_0; .*: large-Q8_0.gguf, small-Q8_0.gguf"),
        (":Q5_0", "lacks m-Q5_0-00001-of-00002.gguf"),
    ],
)
def test_a_tag_that_names_no_single_model_lists_what_there_is(hub, ggufs, tag, cause):
    with pytest.raises(LoadError, match=cause):
        find(NAME + tag)
    assert not hub.downloaded


def test_a_cached_file_stands_only_for_its_own_tag_and_with_all_its_parts(hub, ggufs):
    for path in ("m-UD-Q4_K_M.gguf", SPLIT[0]):
        hf_hub_download(NAME, path)
    hub.requests = 0
    assert find(f"{NAME}:UD-Q4_K_M").name == "m-UD-Q4_K_M.gguf"
    assert hub.requests == 0
    assert find(f"{NAME}:Q4_K_M").name == "m-Q4_K_M.gguf"
    find(f"{NAME}:Q6_K")
    assert hub.downloaded[2:] == ["m-Q4_K_M.gguf", SPLIT[1]]


def test_a_tag_from_a_later_commit_hides_no_earlier_one(hub, ggufs):
    earlier = find(f"{NAME}:Q4_0")
    hub.publish(NAME, ggufs | {"m-Q4_1.gguf": b"new"})
    later = find(f"{NAME}:Q4_1")
    hub.requests = 0
    assert [find(f"{NAME}:Q4_0"), find(f"{NAME}:Q4_1"), hub.requests] == [earlier, later, 0]
    shutil.rmtree(later.parent)
    assert find(f"{NAME}:Q4_1").read_text() == "new"
