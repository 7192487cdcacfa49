"""Choosing an instruction set and a thread count, and sharing a backend."""

import json
import platform
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tercel.backends import _native, threads
from tercel.backends import cpu as cpu_module
from tercel.backends.cpu import CpuBackend, instruction_sets
from tercel.core.errors import LoadError
from tests.backends.test_linear import product

ARM_TOOLS = ["cmake", "aarch64-linux-gnu-g++", "qemu-aarch64"]


def test_the_environment_forces_a_path(monkeypatch):
    monkeypatch.delenv("TERCEL_ISA", raising=False)
    assert CpuBackend(1).instruction_set == instruction_sets()[0]
    monkeypatch.setenv("TERCEL_ISA", "Portable")
    assert CpuBackend(1).instruction_set == "portable"
    for name in ["sse9", "avx2" if "neon" in instruction_sets() else "neon"]:
        monkeypatch.setenv("TERCEL_ISA", name)
        with pytest.raises(LoadError, match=f"TERCEL_ISA={name} .*portable"):
            CpuBackend(1)


@pytest.mark.parametrize("path", instruction_sets())
def test_every_path_passes_the_start_up_check(path):
    assert _native.check_path(path) == []


@pytest.mark.skipif(len(instruction_sets()) < 2, reason="needs a path to step down from")
def test_a_path_that_fails_its_check_is_not_used(monkeypatch, caplog):
    """csrc/checks/runtime_check.cpp shows that wrong kernels do fail it."""
    best, second = instruction_sets()[:2]
    monkeypatch.delenv("TERCEL_ISA", raising=False)
    monkeypatch.setattr(cpu_module, "_CHECKED_AT_START", {best})
    monkeypatch.setattr(cpu_module, "_passes_check", cpu_module._passes_check.__wrapped__)
    monkeypatch.setattr(_native, "check_path", lambda path: ["int8 linear: a relative error of 0.5"])
    assert CpuBackend(1).instruction_set == second
    assert re.search(f"The {best} kernels failed.*int8 linear", caplog.text)
    monkeypatch.setenv("TERCEL_ISA", best)
    with pytest.raises(LoadError, match=f"TERCEL_ISA={best} gives wrong results"):
        CpuBackend(1)


@pytest.mark.toolchains
@pytest.mark.parametrize("compiler", ["g++-11", "clang++"])
def test_other_compilers_accept_the_sources(tmp_path, compiler):
    if not (shutil.which("cmake") and shutil.which(compiler)):
        pytest.skip(f"needs cmake and {compiler}")
    defines = ["-DTERCEL_SELF_CHECK=ON", f"-DCMAKE_CXX_COMPILER={compiler}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    subprocess.run(["cmake", "-S", Path(__file__).parents[2], "-B", tmp_path, *defines], check=True)
    for entry in json.loads((tmp_path / "compile_commands.json").read_text()):
        if Path(entry["file"]).stem.endswith("_check"):  # no part of the extension
            continue
        # Generating the code as well would take minutes.
        subprocess.run(f"{entry['command']} -fsyntax-only", shell=True, cwd=entry["directory"], check=True)


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("g++"), reason="needs g++ on x86")
@pytest.mark.parametrize("layout", [0, 3, 10], ids=["int8", "int4", "Q4_K"])
def test_an_integer_tile_keeps_its_sums_in_registers(layout):
    """Sums that go through the stack give the same bits at half the speed, so no other test would notice."""
    kernels = ["vector", "layout", "tile", "integer_product"]
    source = [
        "#include <immintrin.h>",
        '#include "kernels.h"',
        "using namespace tercel;",
        '#include "simd/avx512.h"',
        *(f'#include "kernels/{name}.h"' for name in kernels),
        f"auto tile = IntegerProduct<{layout}>::multiply<kIntRows, kTileVectors>;",
    ]
    flags = ["-std=c++20", "-O2", "-march=cascadelake", "-mtune=generic", "-I", Path(__file__).parents[2] / "csrc"]
    assembly = subprocess.check_output(["g++", *flags, "-S", "-o-", "-xc++", "-"], input="\n".join(source), text=True)
    loop = assembly[assembly.index("vpdpbusd") : assembly.rindex("vpdpbusd")]
    spills = re.findall(r"%zmm\d+, -?\d*\(%r[sb]p\)", loop)
    assert len(spills) < loop.count("vpdpbusd") / 10


def build_self_check(folder, **settings):
    # -O1 is quicker to compile. The paths have a level of their own.
    settings |= {"TERCEL_SELF_CHECK": "ON", "CMAKE_CXX_FLAGS_RELEASE": "-O1"}
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-S", Path(__file__).parents[2], "-B", folder, *defines], check=True)
    subprocess.run(["cmake", "--build", folder, "-j2"], check=True)
    return folder / "self_check"


@pytest.mark.toolchains
@pytest.mark.skipif(not all(map(shutil.which, ARM_TOOLS)), reason=f"needs {', '.join(ARM_TOOLS)}")
def test_arm_paths_agree_with_the_portable_path_under_emulation(tmp_path):
    program = build_self_check(
        tmp_path,
        CMAKE_SYSTEM_NAME="Linux",
        CMAKE_SYSTEM_PROCESSOR="aarch64",
        CMAKE_CXX_COMPILER=ARM_TOOLS[1],
        CMAKE_EXE_LINKER_FLAGS="-static",
    )
    # The older CPUs also show that no newer instruction leaks into shared code. One size of chunk does for the portable
    # path, which also runs without an emulator. In chunks of 3, neon_i8mm runs the code of neon.
    runs = [
        ("max", "neon_i8mm", ["3", "5"]),
        ("neoverse-n1", "neon", ["1", "2", "7"]),
        ("cortex-a72", "portable", ["7"]),
    ]
    for model, path, chunks in runs:
        result = subprocess.run(["qemu-aarch64", "-cpu", model, program, path, *chunks], capture_output=True, text=True)
        assert result.stdout.splitlines() == [f"the best path is {path}", f"{path} agrees"], result.stderr


@pytest.mark.toolchains
@pytest.mark.skipif("avx2" not in instruction_sets() or not shutil.which("cmake"), reason="needs AVX2 and cmake")
def test_newer_x86_paths_agree_with_the_portable_path_on_models_of_their_instructions(tmp_path):
    program = build_self_check(tmp_path, TERCEL_MODELS="ON")
    for path in ("amx_bf16", "amx", "avx512_zen5", "avx_vnni"):
        result = subprocess.run([program, path, "1", "11"], capture_output=True, text=True)
        assert result.stdout.splitlines()[1:] == [f"{path} agrees"], result.stderr


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "250000 100000\n"}, [2.5]),
        ("0::/outside/the/container", {"cpu.max": "50000 100000\n"}, [0.5]),
        ("2:cpuacct,cpu:/", {"cpu,cpuacct/cpu.cfs_quota_us": "200", "cpu,cpuacct/cpu.cfs_period_us": "100"}, [2]),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "200"}, []),
        (
            "3:memory:/a\n2:cpu,cpuacct:/a",
            {
                "cpu,cpuacct/a/cpu.cfs_quota_us": "300000\n",
                "cpu,cpuacct/a/cpu.cfs_period_us": "100000\n",
                "cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
                "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            [3],
        ),
    ],
)
def test_cgroup_quotas_are_read(tmp_path, membership, files, quotas):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(threads.cpu_quotas(tmp_path)) == quotas


def test_no_threads_is_refused():
    with pytest.raises(LoadError, match="thread count"):
        CpuBackend(0)


def test_callers_share_a_backend_whose_workers_fall_asleep(normal):
    backend = CpuBackend(4)
    matrix = backend.make_matrix([normal(512, 512)], "int8")
    inputs = [normal(rows, 512) for rows in (1, 3, 20, 40)]

    def distinct_results(x):
        results = set()
        for i in range(300):
            results.add(backend.to_numpy(backend.linear(backend.from_numpy(x), matrix)).tobytes())
            time.sleep(0.002 * (i % 10 == 0))
        return len(results)

    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(distinct_results, inputs)) == [1] * 4


@pytest.mark.skipif("avx512_zen5" not in instruction_sets(), reason="needs AVX-512 BF16")
def test_the_zen5_path_is_preferred_on_zen5_alone():
    cpu = dict(re.findall(r"^(vendor_id|cpu family)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    zen5 = cpu["vendor_id"] == "AuthenticAMD" and int(cpu["cpu family"]) >= 26
    assert (instruction_sets().index("avx512_zen5") < instruction_sets().index("avx512_bf16")) == zen5


@pytest.mark.skipif("avx512_zen5" not in instruction_sets(), reason="needs AVX-512 BF16")
@pytest.mark.parametrize("weights", ["bf16", "int8", "int4"])
def test_the_zen5_path_has_the_bits_of_avx512_bf16(normal, weights):
    x = normal(20, 800)
    part = normal(70, 800)
    results = []
    for path in ("avx512_zen5", "avx512_bf16"):
        backend = CpuBackend(2, path)
        results.append(product(backend, x, backend.make_matrix([part], weights)).tobytes())
    assert results[0] == results[1]
