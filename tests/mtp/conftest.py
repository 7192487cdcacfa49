import functools

import pytest

from tests.mtp.checkpoints import CLUSTERS, GEMMA_EXPERTS, write_pair

PLAIN_DEEPSEEK = {
    "q_lora_rank": None,
    "rope_interleave": False,
    "attention_bias": True,
    "norm_topk_prob": False,
    "n_shared_experts": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
CASES = {
    "deepseek": ("deepseek_v3", {}),
    "deepseek-plain": ("deepseek_v3", PLAIN_DEEPSEEK),
    "deepseek-biased": ("deepseek_v3", {"attention_bias": True, "first_k_dense_replace": 3}),
    "glm": ("glm4_moe", {}),
    "glm-air": ("glm4_moe", {"use_qk_norm": False, "n_group": 2, "routed_scaling_factor": 2.5}),
    "gemma": ("gemma4_text", {}),
    "gemma-clusters": ("gemma4_text", {"assistant": CLUSTERS, "attention_bias": True}),
    "gemma-experts": ("gemma4_text", GEMMA_EXPERTS),
    "gemma-unified": ("gemma4_unified_text", {"tie_word_embeddings": False, "final_logit_softcapping": None}),
}


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Checkpoints by the name of their case, each written once. Do not change them."""

    @functools.cache
    def pair(case, trained=False):
        family, options = CASES[case]
        return write_pair(tmp_path_factory.mktemp(case), family, trained=trained, **options)

    return pair


@pytest.fixture(params=CASES)
def any_pair(request, pairs):
    return pairs(request.param)


@pytest.fixture(params=["deepseek", "glm", "gemma"])
def trained(request, pairs):
    return pairs(request.param, trained=True)
