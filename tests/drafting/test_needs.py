import pytest

from tercel.core.errors import InvariantError
from tercel.drafting.base import DraftNeeds


def test_merged_needs_serve_every_drafter():
    needs = [DraftNeeds(), DraftNeeds(taps=(1, 3)), DraftNeeds(20), DraftNeeds(8, (1, 3))]
    assert DraftNeeds.merge(needs) == DraftNeeds(20, (1, 3))


def test_drafters_that_tap_different_layers_are_refused():
    with pytest.raises(InvariantError, match=r"taps the layers \(1, 3\), and another \(2,\)"):
        DraftNeeds.merge([DraftNeeds(taps=(1, 3)), DraftNeeds(taps=(2,))])
