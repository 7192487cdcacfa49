"""The host's side of the inbox: lanes for the running requests, and one array that describes a step."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tercel.backends.base import Ints
from tercel.backends.cuda.device import Gpu
from tercel.backends.cuda.inbox import DRAFTS, RECORD, Record, pack_record
from tercel.cache.lease import Lease
from tercel.core.errors import InvariantError, RequestError
from tercel.drafting.tree import DraftTree
from tercel.runner.graph.round import Round
from tercel.runner.output_processor import OutputProcessor
from tercel.sampling.grammar import Grammar


@dataclass(slots=True)
class Root:
    """One request's part of a round."""

    processor: OutputProcessor
    draft_slots: int  # leased slots after the root
    drafts: bool = False  # the draft model grows its tree
    tree: DraftTree | None = None  # or else the host has
    ahead: int = 1  # the most slots that the round may commit


class Inbox:
    """One step's upload, while it is being written."""

    def __init__(self, requests: int) -> None:
        self._requests = requests
        self._records = list[bytes]()
        self._lists = array("i")

    def add_list(self, values: Sequence[int] | bytes) -> int:
        """Returns its offset."""
        offset = self._requests * int(RECORD.value) + len(self._lists)
        self._lists += array("i", values)
        return offset

    def add_page_tables(self, tables: Sequence[Sequence[int]]) -> int:
        """Add a request's table of each cache group, and return the value for `Record.pages`."""
        return self.add_list([self.add_list(table) for table in tables])

    def add(self, record: Record) -> None:
        self._records.append(pack_record(*record))

    def send(self, device: Gpu, buffer: torch.Tensor) -> None:
        padding = pack_record(*Record()) * (self._requests - len(self._records))
        words: Ints = np.frombuffer(bytearray().join([*self._records, padding, self._lists]), np.int32)
        if len(words) > len(buffer):
            raise InvariantError(f"the inbox needs {len(words)} words, but its capacity is {len(buffer)}")
        device.upload(words, buffer[: len(words)])


class Lanes:
    """A lane belongs to a lease, so it is free once its request has ended or been retracted."""

    def __init__(self, round_: Round) -> None:
        self._round = round_
        self._records: dict[Lease, Record] = {}  # the fields that do not change
        self._free = list(range(len(round_.adjustments.counts)))

    def __contains__(self, lease: Lease) -> bool:
        return lease in self._records

    def pack(self, roots: Sequence[Root], requests: int) -> Inbox:
        inbox = Inbox(requests)
        for root in roots:
            seq = root.processor.seq
            lease = root.processor.seq.lease
            tree = root.tree
            start = len(seq.tokens) - 1
            if (end := start + seq.in_flight + 1 + root.draft_slots) > lease.length:
                raise InvariantError(f"the lease covers {lease.length} KV slots, but the step needs {end}")
            tokens = [tree.tokens[node] for node in tree.verified] if tree else []
            parents = [parent + 1 for parent in tree.verified_parents()] if tree else []
            grammar = root.processor.sampler.grammar
            fixed = self._records.get(lease) or self._open(root.processor)
            masks = self._masks(grammar, root.processor, tokens, parents) if grammar else None
            inbox.add(
                fixed._replace(
                    start=-1 if seq.in_flight else start,
                    token=seq.tokens[-1],
                    leased=lease.length,
                    pages=inbox.add_page_tables(lease.page_tables),
                    nodes=DRAFTS.value if root.drafts else len(tokens),
                    tree=inbox.add_list(tokens + parents),
                    masks=-1 if masks is None else inbox.add_list(masks.tobytes()),
                )
            )
        return inbox

    def _open(self, processor: OutputProcessor) -> Record:
        for lease in [lease for lease in self._records if lease.empty]:
            self._free.append(self._records.pop(lease).lane)
        seq = processor.seq
        lane = self._free.pop()
        request = seq.request
        params = seq.request.sampling
        penalised = params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1
        least = 0 if params.grammar else params.min_new_tokens  # a grammar's masks see to it
        if adjusts := bool(penalised or params.logit_bias or least):
            seen = np.unique(np.array(seq.tokens[len(request.prompt) :], np.int64), return_counts=True)
            biases = params.logit_bias
            ends = list(processor.end_tokens)
            entries = (seen, (list(biases), list(biases.values())), (ends, [1] * len(ends)))
            for table, (tokens, values) in zip(self._round.adjustments, entries, strict=True):
                self._fill(table[lane], np.array(tokens, np.int64), np.array(values, np.float32))
        self._records[seq.lease] = record = Record(
            lane,
            adjusts=adjusts,
            least_length=len(request.prompt) + least,
            seed_low=seq.seed & 0xFFFFFFFF,
            seed_high=seq.seed >> 32 & 0xFFFFFFFF,
            choice=request.choice,
            **{name: getattr(params, name) for name in Record._fields[Record._fields.index("top_k") :]},
        )
        return record

    def _fill(self, row: torch.Tensor, tokens: NDArray[np.int64], values: NDArray[np.float32]) -> None:
        upload = self._round.backend.device.upload
        row.zero_()
        if len(tokens):
            row.index_copy_(0, upload(tokens), upload(values).to(row.dtype))

    def _masks(
        self, grammar: Grammar, processor: OutputProcessor, tokens: list[int], parents: list[int]
    ) -> NDArray[np.uint32]:
        """For the root and each node. Where the grammar rules a node out, or fails, no token is allowed."""
        seq = processor.seq
        masks = np.zeros((1 + len(tokens), -(-self._round.target.vocab_size // 32)), np.uint32)
        states: dict[int, tuple[Grammar, int]] = {}
        for node, (token, parent) in enumerate(zip([0, *tokens], [-1, *parents], strict=True)):
            if node and not masks[parent, token // 32] >> token % 32 & 1:
                continue
            before, generated = states[parent] if node else (grammar, seq.generated - 1)
            state = before.fork()
            try:
                if node:
                    state.accept(token)
                masks[node] = state.allowed(masks.shape[1])
            except RequestError:
                continue  # it is raised again if the request gets this far
            states[node] = state, generated + 1
            if generated + 1 < seq.request.sampling.min_new_tokens:
                others = masks[node].copy()
                for end in processor.end_tokens:
                    others[end // 32] &= ~np.uint32(1 << end % 32)
                if others.any():  # a complete grammar leaves nothing else
                    masks[node] = others
        return masks
