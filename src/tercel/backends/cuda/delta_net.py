"""The gated delta net. `RecurrentOperations` has its formulas.

The unit of work is a *chain*: a stored state, and a list of rows that update it in order. There are three kinds:

- A run of tokens is one chain, which writes each row's output and the final state.
- A tree node is the chain of its ancestors and itself, which writes only the node's output.
- A replay is the chain of an accepted path, which writes only the state.

One compiled kernel runs all three, so a token gets the same bits in each.
"""
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tercel.backends.cuda.activations import sigmoid
from tercel.backends.recurrent import StateSpec

_CHANNELS = 256  # in one program of the convolution
_TOKENS = 16  # likewise
_COLUMNS = 32  # of a head's state, in one program of the recurrence


class Chain(NamedTuple):
    source: int  # the slot of the first state; -1 for zeros
    target: int  # the slot for the last state; -1 for none
    rows_at: int  # where its rows start in `Chains.rows`
    length: int
    first_output: int  # the first of its rows whose output it writes; other chains write those of the earlier rows
    saves_at: int  # where its saves start in `Chains.saves`
    saves: int


CHAIN = tl.constexpr(len(Chain._fields))
SOURCE, TARGET, ROWS_AT, LENGTH, FIRST_OUTPUT, SAVES_AT, SAVES = map(tl.constexpr, range(CHAIN.value))


class Chains(NamedTuple):
    """Chains that can run side by side, as int32 on the device."""

    chains: Tensor  # [chain, the fields of `Chain`]
    rows: Tensor
    saves: Tensor  # the fields of each `Save`, in ascending order. A save beyond its chain's end is skipped
    most_outputs: int  # of one chain
    writes_states: bool


@dataclass(slots=True)
class DeltaNet:
    layer: int
    state: StateSpec
    convolution: Tensor  # [tap, channel]
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    norm_eps: float


class LayerRows(NamedTuple):
    """One layer's values for the rows of a pass. A replay reads them again."""

    net: DeltaNet
    qkvz: Tensor
    ba: Tensor
    convolved: Tensor  # [q | k | v]
    outputs: Tensor  # before the norm and the gate


def start_layer(net: DeltaNet, qkvz: Tensor, ba: Tensor) -> LayerRows:
    spec = net.state
    convolved = qkvz.new_empty(len(qkvz), spec.channels)
    return LayerRows(net, qkvz, ba, convolved, qkvz.new_empty(len(qkvz), spec.value_heads * spec.value_dim))


def run_chains(slots: Tensor, layer: LayerRows, chains: Chains) -> None:
    """Run the convolution and the recurrence of one layer along the chains.

    `slots` is [slot, layer, value], and a state's values are in the order of `export_state`.
    """
    net = layer.net
    spec = net.state
    states = slots[:, net.layer]
    count = len(chains.chains)
    channel_blocks = triton.cdiv(spec.channels, _CHANNELS)
    convolution = {
        "qkvz": layer.qkvz,
        "histories": states[:, spec.value_heads * spec.key_dim * spec.value_dim :],
        "chains": chains.chains,
        "rows": chains.rows,
        "slot_stride": slots.stride(0),
        "WIDTH": layer.qkvz.shape[1],
        "CHANNELS": spec.channels,
        "TAPS": spec.taps,
        "BLOCK": _CHANNELS,
    }
    if chains.most_outputs:
        grid = (count, channel_blocks, triton.cdiv(chains.most_outputs, _TOKENS))
        _convolve[grid](convolved=layer.convolved, weights=net.convolution, TOKENS=_TOKENS, **convolution)
    if chains.writes_states:
        tap_block = triton.next_power_of_2(spec.taps)
        _keep_histories[count, channel_blocks](saves=chains.saves, TAP_BLOCK=tap_block, **convolution)
    _recur[count, spec.value_heads, triton.cdiv(spec.value_dim, _COLUMNS)](
        convolved=layer.convolved,
        ba=layer.ba,
        outputs=layer.outputs,
        states=states,
        a_log=net.a_log,
        dt_bias=net.dt_bias,
        chains=chains.chains,
        rows=chains.rows,
        saves=chains.saves,
        slot_stride=slots.stride(0),
        query_scale=spec.key_dim**-0.5,
        KEY_HEADS=spec.key_heads,
        HEADS=spec.value_heads,
        KEY_DIM=spec.key_dim,
        VALUE_DIM=spec.value_dim,
        KEY_BLOCK=triton.next_power_of_2(spec.key_dim),
        COLUMNS=_COLUMNS,
        num_stages=1,
    )


def finish_layer(layer: LayerRows) -> Tensor:
    """Norm and gate each head's output."""
    net = layer.net
    spec = net.state
    out = layer.outputs.new_empty(layer.outputs.shape)
    if len(out):
        _norm_and_gate[(len(out),)](
            outputs=layer.outputs,
            gates=layer.qkvz[:, spec.channels :],
            weight=net.norm_weight,
            out=out,
            eps=net.norm_eps,
            WIDTH=layer.qkvz.shape[1],
            HEADS=spec.value_heads,
            DIM=spec.value_dim,
            HEAD_BLOCK=triton.next_power_of_2(spec.value_heads),
            DIM_BLOCK=triton.next_power_of_2(spec.value_dim),
            num_warps=8,
        )
    return out


@triton.jit
def _inputs(
    qkvz, histories, chain, rows, slot_stride, index, channel, wanted,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """Load the convolution's inputs at `index` in a chain. A negative index reads the stored state's history."""
    source = tl.load(chain + SOURCE).to(tl.int64)
    row = tl.load(rows + tl.load(chain + ROWS_AT) + index, wanted & (index >= 0), 0).to(tl.int64)
    mask = wanted & (channel < CHANNELS)
    new = tl.load(qkvz + row * WIDTH + channel, mask & (index >= 0), 0.0)
    stored = histories + source * slot_stride + (index + TAPS - 1) * CHANNELS + channel
    return tl.where(index >= 0, new, tl.load(stored, mask & (index < 0) & (source >= 0), 0.0))


@triton.jit
def _save(chain, saves, number):
    """Return after how many rows a chain writes its state for the `number`-th time, and to which slot (-1 for none).

    The saves come first, and then the write to the chain's target.
    """
    is_save = number < tl.load(chain + SAVES)
    length = tl.load(chain + LENGTH)
    save = saves + tl.load(chain + SAVES_AT) + 2 * number
    tokens = tl.where(is_save, tl.load(save, is_save, 0), length)
    slot = tl.where(is_save, tl.load(save + 1, is_save, 0), tl.load(chain + TARGET))
    return tl.minimum(tokens, length), tl.where(tokens <= length, slot, -1).to(tl.int64)


@triton.jit
def _convolve(
    qkvz, histories, chains, rows, slot_stride, convolved, weights,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    chain = chains + tl.program_id(0) * CHAIN
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    index = tl.load(chain + FIRST_OUTPUT) + tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)[:, None]
    live = index < tl.load(chain + LENGTH)
    total = tl.zeros((TOKENS, BLOCK), tl.float32)
    for tap in tl.static_range(TAPS):
        earlier = index + tap - (TAPS - 1)
        values = _inputs(qkvz, histories, chain, rows, slot_stride, earlier, channel, live, WIDTH, CHANNELS, TAPS)
        total += values * tl.load(weights + tap * CHANNELS + channel, channel < CHANNELS, 0.0)
    row = tl.load(rows + tl.load(chain + ROWS_AT) + index, live, 0).to(tl.int64)
    tl.store(convolved + row * CHANNELS + channel, total * sigmoid(total), live & (channel < CHANNELS))


@triton.jit
def _keep_histories(
    qkvz, histories, chains, rows, slot_stride, saves,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr, TAP_BLOCK: tl.constexpr,
):  # fmt: skip
    chain = chains + tl.program_id(0) * CHAIN
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    tap = tl.arange(0, TAP_BLOCK)[:, None]
    for number in range(tl.load(chain + SAVES) + 1):
        tokens, slot = _save(chain, saves, number)
        wanted = (tap < TAPS - 1) & (slot >= 0)
        index = tokens - (TAPS - 1) + tap
        values = _inputs(qkvz, histories, chain, rows, slot_stride, index, channel, wanted, WIDTH, CHANNELS, TAPS)
        tl.debug_barrier()  # the target may be the source
        tl.store(histories + slot * slot_stride + tap * CHANNELS + channel, values, wanted & (channel < CHANNELS))


@triton.jit
def _recur(
    convolved, ba, outputs, states, a_log, dt_bias, chains, rows, saves, slot_stride, query_scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Apply a chain's rows to some columns of one head's state. The columns stay in registers throughout."""
    chain = chains + tl.program_id(0) * CHAIN
    head = tl.program_id(1)
    key = tl.arange(0, KEY_BLOCK)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    has_key = key < KEY_DIM
    has_column = column < VALUE_DIM
    mask = has_key[:, None] & has_column[None, :]
    own = states + (head * KEY_DIM + key[:, None]) * VALUE_DIM + column[None, :]
    source = tl.load(chain + SOURCE).to(tl.int64)
    state = tl.load(own + source * slot_stride, mask & (source >= 0), 0.0)
    rate = tl.exp(tl.load(a_log + head))
    bias = tl.load(dt_bias + head)
    first_output = tl.load(chain + FIRST_OUTPUT)
    rows += tl.load(chain + ROWS_AT)
    query_at = head // (HEADS // KEY_HEADS) * KEY_DIM + key
    done = 0
    for number in range(tl.load(chain + SAVES) + 1):
        end, slot = _save(chain, saves, number)
        for index in range(done, end):
            row = tl.load(rows + index).to(tl.int64)
            qkv = convolved + row * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
            k = _unit(tl.load(qkv + KEY_HEADS * KEY_DIM + query_at, has_key, 0.0))[:, None]
            v = tl.load(qkv + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column, has_column, 0.0)
            b = tl.load(ba + row * 2 * HEADS + head)
            a = tl.load(ba + row * 2 * HEADS + HEADS + head) + bias
            state *= tl.exp(-rate * tl.where(a > 20, a, tl.log(1 + tl.exp(a))))
            state += k * (sigmoid(b) * (v - tl.sum(state * k, 0)))[None, :]
            if index >= first_output:
                q = _unit(tl.load(qkv + query_at, has_key, 0.0))[:, None]
                output = outputs + (row * HEADS + head) * VALUE_DIM + column
                tl.store(output, tl.sum(state * q, 0) * query_scale, has_column)
        tl.store(own + slot * slot_stride, state, mask & (slot >= 0))
        done = end


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, 0) + 1e-6)


@triton.jit
def _norm_and_gate(
    outputs, gates, weight, out, eps,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, HEAD_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, HEAD_BLOCK)[:, None]
    column = tl.arange(0, DIM_BLOCK)[None, :]
    mask = (head < HEADS) & (column < DIM)
    offsets = head * DIM + column
    x = tl.load(outputs + row * HEADS * DIM + offsets, mask, 0.0)
    gate = tl.load(gates + row * WIDTH + offsets, mask, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None] * tl.load(weight + column, column < DIM, 0.0)
    tl.store(out + row * HEADS * DIM + offsets, x * gate * sigmoid(gate), mask)
