from pathlib import Path

import numpy as np

from benchmarks.quantisation import compare
from tercel.models.hub import find_model
from tercel.text.tokenizer import Tokenizer


def test_real_weights_lose_no_more_than_in_llama_cpp():
    folder = find_model("HuggingFaceTB/SmolLM2-135M-Instruct", None, None, progress=False)
    tokens = Tokenizer(folder).encode(" ".join((Path(__file__).parents[2] / "LICENSE").read_text().split()))
    results = compare(folder, np.reshape(tokens[:384], (3, 128)))
    divergence = {name: result[0] for name, result in results.items()}
    assert results["bf16"][1] < 0.02
    assert 0 < divergence["int8"] < divergence["Q8_0"]
    assert 0 < divergence["int4 with int8 embeddings"] < divergence["Q4_0"]
