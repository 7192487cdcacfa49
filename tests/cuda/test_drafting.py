"""The frozen-KV algorithm on the device, with a toy head: real ones need operations that the backend lacks."""

import torch

from tercel.backends.cuda import trees
from tercel.backends.cuda.backend import CudaBackend
from tercel.backends.cuda.device import upload_ints
from tercel.backends.cuda.inputs import MODEL_DRAFTS, Record
from tercel.cache.groups import CacheLayout, CacheSpec
from tercel.drafting.algorithms.frozen_kv import FrozenKvDraft
from tercel.drafting.buckets import TreeSize
from tercel.drafting.shape import DraftShape
from tercel.models.base import StepOutput
from tercel.models.executor import Executor
from tercel.runner.graph.drafting import DeviceDrafter
from tercel.runner.graph.packing import InputBuffer


class SpellingHead:
    """A row's state is its parent's with the row's token as one more digit. Its best tokens are 1, then 2."""

    taps = (1,)
    token_ids = None
    cache_layout = CacheLayout([CacheSpec(1, 16)])

    def __init__(self, device):
        self.backend = CudaBackend(device)
        self.rows = []  # the position and the state of each

    def forward(self, step, batches):
        states = 10 * step.features + step.token_ids()[:, None]
        self.rows += zip(batches[0].layout.positions.tolist(), states[:, 0].tolist(), strict=True)
        return StepOutput(states, states)

    def project(self, hidden):
        return hidden.new_tensor([-9.0, 0.5, 0.0, -9.0]).repeat(len(hidden), 1)


def test_frozen_kv_nodes_sit_at_the_root_and_read_their_parents_states(device):
    head = SpellingHead(device)
    draft = FrozenKvDraft(head, weight_bytes=0, state_width=1)
    shape = DraftShape(requests=1, passes=3, width=2, nodes=3, depth=3)
    drafter = DeviceDrafter(draft, Executor.alone(head, pages=1, page_size=16), shape, device)
    next_roots = upload_ints(device, [[0, 0]])

    def start_round(start, root, nodes):
        inputs = InputBuffer(requests=1)
        inputs.add(Record(0, start, root, leased=16, pages=inputs.add_page_tables([[0]]), nodes=nodes))
        words = torch.zeros(64, dtype=torch.int32, device=device.place)
        inputs.upload(device, words)
        return trees.init_trees(words, next_roots, requests=1, nodes=4)

    plain = start_round(start=4, root=2, nodes=0)
    sampled = upload_ints(device, [3, -1, -1, -1])
    path = trees.accept(plain, sampled, next_roots, upload_ints(device, [[0] * 4]), upload_ints(device, [[0] * 9]))
    drafter.extend(plain, path, features=upload_ints(device, [[7], [0], [0], [0]]).float())
    drafted = start_round(start=-1, root=0, nodes=MODEL_DRAFTS.value)
    drafter.grow(drafted, TreeSize(rows=4, depth=3, passes=3, width=2))

    assert head.rows == [(5, 73), (5, 731), (5, 732), (5, 7311), (5, 7312)]
    assert drafted.tokens.tolist() == [[3, 1, 1, 2]]
    assert drafted.parents.tolist() == [[-1, 0, 1, 0]]
