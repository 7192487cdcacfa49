"""The stand-in for a graph must fail wherever a real one would."""

import numpy as np
import pytest
import torch

from tercel.backends.cuda import rowwise
from tests.support.interpreter import CaptureError, interpreting

pytestmark = pytest.mark.triton


@pytest.mark.parametrize(
    "wait",
    [
        lambda device, x: x.sum().item(),
        lambda device, x: x.tolist(),
        lambda device, x: x[x > 0],
        lambda device, x: x + torch.tensor([1.0, 2.0]),
        lambda device, x: device.upload(np.ones(2)),
    ],
    ids=["item", "list", "mask", "constant", "upload"],
)
def test_waiting_for_the_other_side_fails_to_capture(wait):
    x = torch.ones(2, 2)
    with interpreting() as device, pytest.raises(CaptureError):
        device.capture([lambda: wait(device, x)])


@pytest.mark.parametrize("changed", [{"weight": torch.ones(2)}, {"eps": 0.5}], ids=["address", "number"])
def test_a_changed_launch_fails_to_replay(changed):
    arguments = {"weight": torch.ones(2), "eps": 0.1}
    x = torch.ones(2, 2)
    with interpreting() as device:
        (replay,) = device.capture([lambda: rowwise.rms_norm(x, rowwise.Norm(**arguments), torch.float32)])
        replay()
        arguments |= changed
        with pytest.raises(CaptureError, match="the graph holds"):
            replay()
