"""The numerics fingerprint changes with everything that can change a bit, and with nothing else."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import tercel
from tercel.backends.cpu import CpuBackend, instruction_sets
from tercel.backends.torch import TorchBackend
from tercel.core.numerics import NUMERICS_HASH, hash_numeric_sources
from tercel.loader import fingerprint as module
from tercel.loader import matrices
from tercel.loader.quantization import input_gains
from tests.support.heads import write_head
from tests.support.running import start
from tests.support.tiny import edit_config, write_model

PACKAGE = Path(tercel.__file__).parent


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def package(tmp_path):
    """A copy of the Python files, as an installed wheel has."""
    return shutil.copytree(PACKAGE, tmp_path / "tercel", ignore=shutil.ignore_patterns("__pycache__", "*.so"))


def fingerprint(model, **flags):
    return start(model, **{"device": "cpu"} | flags).info.numerics_fingerprint


def append(file, text):
    with file.open("a") as opened:
        opened.write(text)


def test_it_changes_with_the_weights_the_config_the_format_and_the_backend(model, tmp_path):
    other_config = shutil.copytree(model, tmp_path / "config")
    edit_config(other_config, rms_norm_eps=0.01)
    found = [
        fingerprint(model),
        fingerprint(write_model(tmp_path / "weights", seed=1)),
        fingerprint(other_config),
        fingerprint(model, dtype="bfloat16"),
        fingerprint(model, quantization="int8"),
        fingerprint(model, quantization="int4"),
        fingerprint(model, device="torch"),
    ]
    assert len(set(found)) == len(found)


def test_it_changes_with_the_instruction_set(model, monkeypatch):
    found = set()
    for name in instruction_sets():
        monkeypatch.setenv("TERCEL_ISA", name)
        found.add(fingerprint(model))
    assert len(found) == len(instruction_sets())


@pytest.mark.parametrize(
    ("device", "owner", "name", "value"),
    [
        ("cpu", CpuBackend, "kernel_version", "other"),
        ("torch", TorchBackend, "kernel_version", "other"),
        ("cpu", module, "NUMERICS_HASH", "other"),
        ("cpu", module, "__version__", "other"),
        ("cpu", np, "__version__", "1.0.0"),
        ("cpu", module.platform, "libc_ver", lambda: ("glibc", "2.0")),
    ],
)
def test_it_changes_with_the_version_of_any_code_that_computes(model, monkeypatch, device, owner, name, value):
    before = fingerprint(model, device=device)
    monkeypatch.setattr(owner, name, value)
    assert fingerprint(model, device=device) != before


def test_it_changes_with_the_last_bit_of_the_quantisers_gains(model, tmp_path, monkeypatch):
    """On a CPU with other features, NumPy's power may round the other way."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(matrices, "_WORTH_CACHING", 0)

    def without_the_cache_then_writing_and_reading_it():
        return {fingerprint(model, quantization="int8", disable_weight_cache=off) for off in (True, False, False)}

    (before,) = without_the_cache_then_writing_and_reading_it()
    monkeypatch.setattr(matrices, "input_gains", lambda *args: np.nextafter(input_gains(*args), np.float32(0)))
    (after,) = without_the_cache_then_writing_and_reading_it()
    assert after != before


def test_it_ignores_the_schedule_the_drafter_and_the_models_path(model, tmp_path):
    moved = shutil.copytree(model, tmp_path / "moved")
    edit_config(moved, _name_or_path="elsewhere")
    found = {
        fingerprint(model),
        fingerprint(moved),
        fingerprint(model, threads=3, page_size=4, chunked_prefill_size=32, max_running_requests=2),
        fingerprint(model, speculative_algorithm="NONE"),
        fingerprint(model, speculative_draft_model_path=str(model), speculative_adaptive=False),
        fingerprint(model, speculative_draft_model_path=str(write_head(tmp_path / "head", model))),
    }
    assert len(found) == 1


def test_another_process_agrees_until_its_quantiser_is_edited(model, package, tmp_path):
    """The other process runs a copy of the package, from another folder."""
    shutil.copy(sys.modules["tercel.backends._native"].__file__, package / "backends")
    script = f"""
import tercel
from tercel.backends.cpu import CpuBackend
from tercel.core.config import EngineConfig
from tercel.engine.build import build_engine

assert tercel.__file__.startswith({str(package)!r})
config = EngineConfig({str(model)!r}, device="cpu", quantization="int4", max_total_tokens=64)
print(build_engine(config).info.numerics_fingerprint, CpuBackend.packed_layout, sep="\\n")
"""
    # Without `site`, an editable install cannot redirect the import.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}

    def in_copy():
        command = [sys.executable, "-S", "-c", script]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    ours = [fingerprint(model, quantization="int4"), CpuBackend.packed_layout]
    assert in_copy() == ours
    append(package / "loader" / "quantization.py", "EDITED = True\n")
    assert set(in_copy()).isdisjoint(ours)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("backends/cuda/attention.py", True),
        ("layers/rotary.py", True),
        ("models/new_family.py", True),
        ("sampling/sampler.py", True),
        ("server/new_route.py", False),
        ("drafting/new_drafter.py", False),
        ("models/notes.txt", False),
    ],
)
def test_only_the_packages_that_compute_are_hashed(package, file, changes):
    append(package / file, "EDITED = True\n")
    assert (hash_numeric_sources(package) != NUMERICS_HASH) == changes


def test_a_config_is_described_by_its_types_and_all_its_values():
    @dataclass
    class Gelu:
        table: object

    @dataclass
    class Silu:
        table: object

    def of(config):
        return module.numerics_fingerprint("", config, "f32", CpuBackend(1))

    table = np.zeros(5000)
    changed = table.copy()
    changed[2500] = 1e-30  # `repr` would show neither this place nor this digit
    assert of(Gelu(table)) == of(Gelu(table.copy()))
    assert len({of(Gelu(table)), of(Gelu(changed)), of(Silu(table))}) == 3
    with pytest.raises(TypeError, match="holds a function"):
        of(Gelu(lambda: None))
