"""Fills the input buffer: one array that describes a round, and a request slot for each running request."""

from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tercel.backends.base import Ints
from tercel.backends.cuda.device import Gpu
from tercel.backends.cuda.inputs import MODEL_DRAFTS, RECORD, Record, pack_record
from tercel.backends.cuda.round_chains import state_table
from tercel.cache.lease import Lease
from tercel.cache.states import saves_within
from tercel.core.errors import InvariantError, RequestError
from tercel.drafting.tree import DraftTree
from tercel.runner.graph.round import DeviceRound
from tercel.runner.output_processor import OutputProcessor
from tercel.sampling.grammar_state import GrammarState


@dataclass(slots=True)
class RoundEntry:
    """One request's part of a round."""

    processor: OutputProcessor
    draft_slots: int  # leased slots after the root
    model_drafts: bool = False  # whether the draft model grows the request's tree
    host_tree: DraftTree | None = None  # the tree, if the host has drafted it
    most_tokens: int = 1  # the most tokens that the round may add to the request


class InputBuffer:
    """One round's upload, while the host writes it. `requests` includes the padding."""

    def __init__(self, requests: int) -> None:
        self._requests = requests
        self._records = list[bytes]()
        self._lists = array("i")

    def add_list(self, values: Sequence[int] | bytes) -> int:
        """Add a list of words, and return its offset."""
        offset = self._requests * int(RECORD.value) + len(self._lists)
        self._lists += array("i", values)
        return offset

    def add_page_tables(self, tables: Sequence[Sequence[int]]) -> int:
        """Add a request's table of each cache group, and return the value for `Record.pages`."""
        return self.add_list([self.add_list(table) for table in tables])

    def add(self, record: Record) -> None:
        self._records.append(pack_record(*record))

    def upload(self, device: Gpu, into: torch.Tensor) -> None:
        padding = pack_record(*Record()) * (self._requests - len(self._records))
        words: Ints = np.frombuffer(bytearray().join([*self._records, padding, self._lists]), np.int32)
        if len(words) > len(into):
            raise InvariantError(f"the input buffer needs {len(words)} words, but its capacity is {len(into)}")
        device.upload(words, into[: len(words)])


class RequestSlots:
    """Gives each lease a request slot, which is free again once the lease's request has ended or been retracted."""

    def __init__(self, round_: DeviceRound) -> None:
        self._round = round_
        self._records: dict[Lease, Record] = {}  # with the fields that do not change
        self._free = list(range(len(round_.adjustments.counts)))

    def __contains__(self, lease: Lease) -> bool:
        return lease in self._records

    def pack(self, entries: Sequence[RoundEntry], requests: int) -> InputBuffer:
        """Write the inputs of a round that is padded to `requests`."""
        inputs = InputBuffer(requests)
        for entry in entries:
            processor = entry.processor
            seq = processor.seq
            lease = seq.lease
            tree = entry.host_tree
            end = len(seq.tokens) + seq.in_flight + entry.draft_slots
            if end > lease.length:
                raise InvariantError(f"the lease covers {lease.length} KV slots, but the step needs {end}")
            tokens = [tree.tokens[node] for node in tree.verified] if tree else []
            parents = [parent + 1 for parent in tree.verified_parents()] if tree else []
            masks = -1
            if grammar := processor.sampler.grammar:
                allowed = _masks(grammar, processor, tokens, parents, self._round.mask_words)
                masks = inputs.add_list(allowed.tobytes())
                del tokens[len(allowed) - 1 :]
                del parents[len(allowed) - 1 :]
            fixed = self._records.get(lease) or self._open(processor)
            record = fixed._replace(
                start=-1 if seq.in_flight else len(seq.tokens) - 1,
                token=seq.tokens[-1],
                leased=lease.length,
                pages=inputs.add_page_tables(self._tables(entry)),
                nodes=MODEL_DRAFTS.value if entry.model_drafts else len(tokens),
                tree=inputs.add_list(tokens + parents),
                masks=masks,
            )
            inputs.add(record)
        return inputs

    def _tables(self, entry: RoundEntry) -> list[list[int]]:
        """The request's table in each cache group."""
        seq = entry.processor.seq
        tables = list(seq.lease.page_tables)
        if states := self._round.executors.target.store.states:
            slots = seq.lease.states[states.group]
            root = len(seq.tokens) - 1
            saves = saves_within(slots, root, entry.most_tokens)
            tables[states.group] = state_table(states.source(slots, root), slots.live, saves)
        return tables

    def _open(self, processor: OutputProcessor) -> Record:
        """Take a request slot, fill its adjustments, and return the request's fixed fields."""
        for lease in [lease for lease in self._records if lease.empty]:
            self._free.append(self._records.pop(lease).request_slot)
        request_slot = self._free.pop()
        seq = processor.seq
        request = seq.request
        params = request.sampling
        penalised = params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1
        least_new_tokens = 0 if params.grammar else params.min_new_tokens  # with a grammar, the masks enforce this
        adjusts = bool(penalised or processor.sampler.biases or least_new_tokens)
        if adjusts:
            adjustments = self._round.adjustments
            self._fill(adjustments.counts[request_slot], Counter(seq.tokens[len(request.prompt) :]))
            self._fill(adjustments.biases[request_slot], processor.sampler.biases)
            self._fill(adjustments.ends[request_slot], dict.fromkeys(processor.end_tokens, 1))
        self._records[seq.lease] = Record(
            request_slot,
            adjusts=adjusts,
            least_length=len(request.prompt) + least_new_tokens,
            seed_low=seq.seed & 0xFFFFFFFF,
            seed_high=seq.seed >> 32 & 0xFFFFFFFF,
            choice=request.choice,
            top_k=params.top_k,
            temperature=params.temperature,
            top_p=params.top_p,
            min_p=params.min_p,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            repetition_penalty=params.repetition_penalty,
        )
        return self._records[seq.lease]

    def _fill(self, row: torch.Tensor, by_token: Mapping[int, float]) -> None:
        """Set a row over the vocabulary to these values, and to zero for all other tokens."""
        row.zero_()
        if by_token:
            tokens = self._round.device.upload(np.array(list(by_token), np.int64))
            values = self._round.device.upload(np.array(list(by_token.values()), np.float32))
            row.index_copy_(0, tokens, values.to(row.dtype))


def _masks(
    grammar: GrammarState, processor: OutputProcessor, tokens: list[int], parents: list[int], words: int
) -> NDArray[np.uint32]:
    """The allowed tokens after the root and after each node. A node that the grammar rules out allows none.

    The result stops before the first node whose mask is not ready in time. The caller must cut the tree there too.
    """
    seq = processor.seq
    masks = np.zeros((1 + len(tokens), words), np.uint32)
    states: dict[int, tuple[GrammarState, int]] = {}  # by node: the grammar after it, and the tokens generated
    for node, (token, parent) in enumerate(zip([0, *tokens], [-1, *parents], strict=True)):
        if node and not masks[parent, token // 32] >> token % 32 & 1:
            continue
        before, generated = states[parent] if node else (grammar, seq.generated - 1)
        state = before.fork() if node else before
        if node:
            state.accept(token)
            if not state.ready():
                state.close()
                return masks[:node]
        try:
            masks[node] = state.allowed(words)
        except RequestError:
            continue  # the error is raised again if the request reaches this node
        states[node] = (state, generated + 1)
        if generated + 1 < seq.request.sampling.min_new_tokens:
            without_ends = masks[node].copy()
            for barred in (*processor.end_tokens, *processor.sampler.suppressed):
                without_ends[barred // 32] &= ~np.uint32(1 << barred % 32)
            if without_ends.any():  # a complete grammar allows only end tokens
                masks[node] = without_ends
    return masks
