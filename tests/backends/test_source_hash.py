"""The extension's hash follows its sources, with no number for anyone to bump."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
REPOSITORY = Path(__file__).parents[2]
# Stands in for nanobind, which only pip's build environment has. Building `noticed` compiles nothing.
NANOBIND = """
function(nanobind_add_module name)
  add_library(${name} MODULE csrc/module.cpp)
  add_custom_target(noticed)
endfunction()
"""


class Checkout:
    def __init__(self, folder):
        self.folder = folder
        self._build = folder / "build"
        shutil.copytree(REPOSITORY / "csrc", folder / "csrc")
        shutil.copy(REPOSITORY / "CMakeLists.txt", folder)
        (folder / "nanobind-config.cmake").write_text(NANOBIND)
        options = [f"-Dnanobind_DIR={folder}", f"-DPython_EXECUTABLE={sys.executable}"]
        subprocess.run(
            ["cmake", "-S", folder, "-B", self._build, "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *options], check=True
        )

    def rebuilt_hash(self):
        """Build again, and return the hash that the extension would be compiled with."""
        subprocess.run(["cmake", "--build", self._build, "--target", "noticed"], check=True)
        return re.search(r"TERCEL_SOURCE_HASH=\W+(\w+)", (self._build / "compile_commands.json").read_text())[1]


def test_a_rebuild_notices_every_edit_and_the_folder_makes_no_difference(tmp_path):
    checkout = Checkout(tmp_path / "one")
    hashes = [checkout.rebuilt_hash()]
    assert Checkout(tmp_path / "other").rebuilt_hash() == hashes[0]
    for name in ("csrc/kernels/pack.h", "csrc/matrix.cpp", "csrc/kernels/new.h", "CMakeLists.txt"):
        with (checkout.folder / name).open("a") as file:
            file.write("\n")
        hashes.append(checkout.rebuilt_hash())
    assert len(set(hashes)) == len(hashes)
