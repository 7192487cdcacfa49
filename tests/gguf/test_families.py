"""Each family's file, as llama.cpp's converter writes it, against the checkpoint that it was made from."""

import numpy as np
import pytest

from tests.gguf.models import WRITERS
from tests.mtp.test_oracles import our_logits

GAP = 2e-3  # a frequency or a decay that has been through float32 can flip a rounding in the float16 cache


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gives_the_logits_of_its_original(originals, files, name):
    np.testing.assert_allclose(our_logits(files(name)), our_logits(originals(name)), atol=GAP)
