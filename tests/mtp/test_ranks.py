"""Real processes on gloo. NEXTN's layer has experts, so every rank takes part in its drafts and its draft-extends."""

import pytest

from tercel.core.errors import LoadError
from tercel.distributed.tensor import shard_checkpoint
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tests.distributed.test_ranks import loads, on_one_rank, ranks, serve
from tests.support.running import start

pytestmark = pytest.mark.mtp


@pytest.mark.parametrize(
    ("case", "tp_size", "attn_dp_size"), [("deepseek", 3, 3), ("glm", 2, 1), ("gemma-experts", 2, 2)]
)
def test_idle_and_uneven_ranks_give_the_answers_of_one_rank(pairs, case, tp_size, attn_dp_size):
    """Three ranks hold 2, 3 and 3 of the experts, and the middle one never gets a request."""
    pair = pairs(case, trained=True)
    last = attn_dp_size - 1
    layout = {"tp_size": tp_size, "attn_dp_size": attn_dp_size, "ep_size": tp_size}
    with ranks(pair.folder, speculative_adaptive=False, **layout, **pair.flags) as group:
        assert group.info.config.speculative_algorithm == ("FROZEN_KV_MTP" if pair.flags else "NEXTN")
        for name, arrivals in loads(last).items():
            answers = serve(group, arrivals)
            assert [answer.last.dp_rank for answer in answers] == [entry.dp_rank for _, entry in arrivals]
            assert answers == on_one_rank(pair.folder, arrivals), name
        accepted = [load.accepted_drafts for load in group.load().ranks]
        assert min(accepted[0], accepted[last]) > 10
        assert not any(accepted[1:last])
        if tp_size == attn_dp_size:
            assert group.info.numerics_fingerprint == start(pair.folder).info.numerics_fingerprint


@pytest.mark.parametrize(("case", "architecture"), [("deepseek", "DeepseekV3"), ("gemma", "Gemma4")])
def test_tensor_parallelism_is_refused_by_name(pairs, case, architecture):
    folder = pairs(case).folder
    with pytest.raises(LoadError, match=f"tensor parallelism is not supported for {architecture}"):
        shard_checkpoint(Checkpoint(folder), read_config(folder), peers=None)
