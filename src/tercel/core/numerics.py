"""A hash of the Python code that can change an answer's bits. CMakeLists.txt hashes the C++ in the same way."""

from pathlib import Path

import xxhash

# The other packages only choose which rows run together, which changes no bit of an answer.
NUMERIC_PACKAGES = ("backends", "layers", "loader", "models", "sampling")


def hash_numeric_sources(root: Path) -> str:
    """Hash the relative paths and the contents of the Python files in `NUMERIC_PACKAGES` under `root`."""
    files = [file for package in NUMERIC_PACKAGES for file in (root / package).rglob("*.py")]
    listing = [f"{file.relative_to(root).as_posix()} {xxhash.xxh3_64_hexdigest(file.read_bytes())}" for file in files]
    return xxhash.xxh3_64_hexdigest("\n".join(sorted(listing)).encode())


# Read at import, since an upgrade may replace the files under a running process.
NUMERICS_HASH = hash_numeric_sources(Path(__file__).parents[1])
