"""The gauges that are rates, on a clock that the test moves."""

from dataclasses import replace

from tercel.core.config import EngineConfig
from tercel.core.info import EngineInfo
from tercel.core.output import Load
from tercel.server.metrics import Metrics

INFO = EngineInfo(EngineConfig("m", attn_dp_size=2), "", "", "", 8, [], {}, 64, 64, "", "")


def group(*ranks):
    return replace(Load.total(ranks), ranks=[Load.total([rank]) for rank in ranks])


def test_each_rank_has_its_own_rates(monkeypatch):
    def rates():
        names = ("gen_throughput", "spec_accept_length", "spec_accept_rate")
        return [[metrics.gauges(rank)[name][0] for name in names] for rank in metrics.ranks]

    now = 0
    monkeypatch.setattr("tercel.server.rates.time", type("Clock", (), {"monotonic": lambda: now}))
    metrics = Metrics(INFO, group({}, {}), "m")
    now = 100  # idle time does not count
    metrics.observe_load(group({}, {"running": 1}))
    now = 104
    work = {"generated_tokens": 40, "verify_count": 10, "proposed_drafts": 60, "accepted_drafts": 30}
    metrics.observe_load(group({}, work | {"running": 1}))
    assert rates() == [[0, 0, 0], [10, 4, 0.5]]
    metrics.observe_load(group({}, work))
    assert rates() == [[0, 0, 0], [0, 4, 0.5]]
