"""The words for a checkpoint's formats, which a server logs at its start."""

from pathlib import Path

from tercel.backends import create_backend
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.matrix_formats import MatrixFormats, stored_format

FIXTURES = Path(__file__).parent / "fixtures"


def test_codes_are_named_as_they_are_stored_and_the_largest_share_is_first():
    checkpoint = Checkpoint(FIXTURES / "awq")
    formats = MatrixFormats(checkpoint, create_backend("cpu", 1), stored_format(checkpoint))
    assert formats.describe() == "AWQ int4 (groups of 64) + f16 + AWQ int4"
