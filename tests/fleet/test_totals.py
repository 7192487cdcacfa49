from tercel.core.output import Load
from tercel.fleet.totals import FleetTotals


def test_the_fleets_counters_follow_the_work_as_workers_come_and_go():
    totals = FleetTotals()

    def report(**generated):
        loads = {url: Load.total([{"generated_tokens": tokens, "running": 1}]) for url, tokens in generated.items()}
        fleet = totals.update(loads)
        return fleet.generated_tokens, fleet.running

    assert report(a=1000) == (1000, 1)
    assert report(a=1010) == (1010, 1)
    assert report(a=1020, b=5000) == (1020, 2)  # b joins with a history
    assert report(a=1020, b=5007) == (1027, 2)
    assert report(b=5007) == (1027, 1)  # a is down
    assert report(a=1021, b=5007) == (1028, 2)
    assert report(a=3, b=5007) == (1031, 2)  # a has restarted
    totals.forget("b")
    assert report(a=3, b=9000) == (1031, 2)  # b worked for another router meanwhile
