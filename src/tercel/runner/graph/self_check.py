"""The start-up check of the same-answer promise, on the real model and its graphs, and of the sampler."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from tercel.backends import Unsupported
from tercel.backends.base import Draw
from tercel.backends.cuda import sampling
from tercel.backends.cuda.backend import CudaBackend, on_device
from tercel.backends.cuda.device import Region, upload_ints
from tercel.backends.cuda.inputs import RECORD, Record
from tercel.backends.cuda.round_chains import state_table
from tercel.backends.torch import sampling as twin
from tercel.core.step import ROOT, Span, StateSlots, Step
from tercel.drafting.buckets import Bucket
from tercel.models.causal_lm import CausalLM
from tercel.models.executor import Executor
from tercel.runner.graph.packing import InputBuffer
from tercel.runner.graph.round import DeviceRound
from tercel.sampling.noise import noise_key

PREFIX = 127  # so that the rows after it lie on both sides of a key tile's edge
_COMPARED = 3
_ROUND_PROMPT = (1, 0, 1)
_ROUND_SLOTS = 8
_SAMPLED = (Record(), Record(temperature=1.0), Record(temperature=1.5, top_k=5), Record(temperature=1.0, top_p=0.3))


def check_same_bits(model: CausalLM, page_size: int) -> None:
    """Raise `Unsupported` unless some rows' logits have the same bits in a prompt, alone, in a batch and in a tree."""
    leased = PREFIX + 2 * _COMPARED
    pages = -(-leased // page_size)
    executor = Executor.alone(model, 2 * pages + 1, page_size, states=2)
    groups = model.cache_layout.groups
    text = np.random.default_rng(0).integers(model.vocab_size, size=leased).tolist()
    first, second, third, *others = text[PREFIX:]

    def span(
        request: int, start: int, run: Sequence[int], nodes: Sequence[int] = (), parents: Sequence[int] = ()
    ) -> Span:
        table = range(request * pages, (request + 1) * pages)
        states = {index: StateSlots(live=request) for index, group in enumerate(groups) if group.recurrent}
        return Span([table] * len(groups), leased, start, len(run), [*run, *nodes], parents, states)

    def bits(spans: list[Span], rows: Sequence[int]) -> torch.Tensor:
        return on_device(model.project(executor.forward(Step(spans, rows)).hidden)).view(torch.int32)

    in_prompt = bits([span(0, 0, text[: PREFIX + _COMPARED])], range(PREFIX, PREFIX + _COMPARED))
    bits([span(1, 0, text[:PREFIX])], ())
    alone = bits([span(1, PREFIX, [first])], [0])
    tree = span(1, PREFIX + 1, [], [others[0], second, others[1], third], [ROOT, ROOT, 1, 1])
    in_tree = bits([tree], [1, 3])
    executor.commit([tree], [[1]])
    in_batch = bits([span(0, PREFIX + _COMPARED, others), span(1, PREFIX + 2, [third])], [len(others)])
    for place, found, expected in (
        ("alone", alone, in_prompt[:1]),
        ("in a tree", in_tree, in_prompt[1:]),
        ("in a batch", in_batch, in_prompt[2:]),
    ):
        if not torch.equal(found, expected):
            raise Unsupported(
                f"on this GPU a token has other bits {place} than in a prompt, so speculation could change an answer. "
                "--device cuda --cuda-matmul fastest runs without that promise"
            )


def check_rounds(round_: DeviceRound, graphs: Mapping[Bucket, Region]) -> None:
    """Raise `Unsupported` unless a tree's graph and then a plain one give the bits of passes outside the graphs.

    If the tree has room, a wrong node precedes the accepted one, whose KV must then move. The pool must not be in use.
    """
    pool = round_.pool_shape
    table = range(-(-_ROUND_SLOTS // pool.page_size))
    if pool.tokens < len(table) * pool.page_size:
        return
    states = {index: StateSlots(live=0) for index, group in enumerate(pool.groups) if group.recurrent}

    def logits_after(text: Sequence[int]) -> torch.Tensor:
        span = Span([table] * len(pool.groups), _ROUND_SLOTS, 0, len(text), text, states=states)
        return on_device(round_.target.project(round_.executors.target.forward(Step([span], [len(text) - 1])).hidden))

    def replay(bucket: Bucket, start: int, children: list[int]) -> None:
        inputs = InputBuffer(requests=1)
        tables = [state_table(0, 0, ()) if group.recurrent else table for group in pool.groups]
        record = Record(
            request_slot=0,
            start=start,
            token=_ROUND_PROMPT[-1],
            leased=_ROUND_SLOTS,
            pages=inputs.add_page_tables(tables),
            nodes=len(children),
            tree=inputs.add_list(children + [0] * len(children)),
        )
        inputs.add(record)
        inputs.upload(round_.device, round_.inputs)
        graphs[bucket]()

    single = sorted(bucket for bucket in graphs if bucket.requests == 1)
    drafts = min(single[-1].size.rows - 1, 2)
    text = list(_ROUND_PROMPT)
    for _ in range(2 if drafts else 1):
        text.append(int(logits_after(text).argmax()))
    expected = logits_after(text)
    right = text[len(_ROUND_PROMPT)]
    wrong = (right + 1) % round_.target.vocab_size
    logits_after(_ROUND_PROMPT[:-1])
    replay(single[-1], len(_ROUND_PROMPT) - 1, [wrong, right][2 - drafts :])
    replay(single[0], -1, [])  # from the root that the first round has left on the device
    if not torch.equal(round_.reported[:1].view(torch.int32), expected.view(torch.int32)):
        raise Unsupported("on this GPU a captured round gives other results than a pass outside the graphs")


def check_sampling(backend: CudaBackend, vocabulary: int) -> None:
    """Raise `Unsupported` unless the device samples the same tokens as the PyTorch implementation."""
    device = backend.device
    rows = len(_SAMPLED)
    logits = 3 * np.random.default_rng(0).standard_normal((rows, vocabulary), np.float32)
    inputs = InputBuffer(rows)
    draws = []
    for row, record in enumerate(_SAMPLED):
        inputs.add(record._replace(request_slot=0, choice=row))
        key = noise_key(seed=0, choice=row, position=1)
        draws.append(Draw(row, record.temperature, record.top_k, record.top_p, record.min_p, key))
    words = upload_ints(device, [0] * rows * RECORD.value)
    inputs.upload(device, words)
    zeros = upload_ints(device, [[0]] * rows)  # the roots' tokens and positions
    given = device.upload(logits)
    unread = sampling.Adjustments(zeros, given, zeros.to(torch.int8))
    sampled = sampling.sample(given, words, zeros, zeros, zeros, unread, torch.empty_like(given))
    if sampled.tolist() != twin.sample(logits, draws):
        raise Unsupported("its kernel for sampling gives wrong results on this GPU")
