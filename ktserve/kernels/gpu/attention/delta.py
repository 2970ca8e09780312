"""A gated delta net. Single tokens take one launch, and prompts go to delta_prefill.py."""

from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl

from ktserve.kernels.batch import Batch
from ktserve.kernels.gpu.attention import delta_prefill
from ktserve.kernels.gpu.attention.convolution import load_taps, slide, store_taps, unit
from ktserve.kernels.gpu.attention.delta_heads import (
    DeltaInputs,
    head_sizes,
    key_head_of,
    log_decay,
    normalise_and_gate,
)
from ktserve.kernels.gpu.attention.state_slots import (
    CHAIN_ROWS,
    follow,
    is_slot,
    launches_of_rows,
    read_links,
    starts_chain,
)
from ktserve.kernels.gpu.launch import StartsEarly, await_inputs
from ktserve.kernels.gpu.rowwise import sigmoid
from ktserve.kernels.layers import DeltaLayer

# For each row and key head, how many value heads have read its history. Zero between launches.
_readers: WeakKeyDictionary[DeltaLayer, torch.Tensor] = WeakKeyDictionary()


@triton.jit
def _is_last_reader(count: tl.tensor, READERS: tl.constexpr) -> tl.tensor:
    """Value heads share the history of their keys. The last to have read it may overwrite it."""
    last = tl.full((), True, tl.int1)
    if READERS > 1:
        tl.debug_barrier()
        last = tl.atomic_add(count, 1, sem="acq_rel") == READERS - 1
        tl.store(count, 0, last)
    return last


@triton.jit
def _state_offsets(KEY_DIM: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """A head's matrix as [8, columns / 16, rows / 8, 16].

    Loaded in this shape, each warp gets 16 whole columns, so sums over rows need no shared memory,
    which would take most of the time. The outer two axes must fill a warp, and the second must
    count the warps: Triton 3.6 sums wrongly along an axis whose threads alternate with another's.
    """
    row = KEY_DIM // 8 * tl.arange(0, 8)[:, None, None, None] + tl.arange(0, KEY_DIM // 8)[:, None]
    return row * DIM + 16 * tl.arange(0, DIM // 16)[:, None, None] + tl.arange(0, 16)


@triton.jit
def _as_matrix(x: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(x, 0, 2, 1, 3), (8 * x.shape[2], 16 * x.shape[1]))


@triton.jit
def _as_stored(x: tl.tensor) -> tl.tensor:
    return tl.permute(tl.reshape(x, (8, x.shape[0] // 8, x.shape[1] // 16, 16)), 0, 2, 1, 3)


@triton.jit
def _load_row(pointers: tl.tuple, strides: tl.tuple, row: tl.tensor) -> tl.tuple:
    values: tl.tuple = ()
    for n in tl.static_range(len(pointers)):
        values += (tl.load(pointers[n] + row * strides[n]),)
    return values


@StartsEarly
@triton.jit(do_not_specialize=["rows"])
def _delta_chains(
    qkv: tl.tensor,
    z: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    qkv_stride: tl.tensor,
    z_stride: tl.tensor,
    b_stride: tl.tensor,
    a_stride: tl.tensor,
    filter: tl.tensor,
    rates: tl.tensor,
    rate_biases: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: tl.tensor,
    histories: tl.tensor,
    memory: tl.tensor,
    readers: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    TILED: tl.constexpr,
    LEAST: tl.constexpr,
    TAPS: tl.constexpr,
    SIGMOID: tl.constexpr,
) -> None:
    """A program keeps one head's state in registers along a chain. Those of later rows just end.

    It reads the batch and the state before it awaits its inputs, as both are older than the step.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    PAST: tl.constexpr = (TAPS - 1) * CHANNELS
    SLOT: tl.constexpr = HEADS * KEY_DIM * DIM
    head, row = tl.program_id(0), tl.program_id(1)
    links, read = read_links(states, rows), tl.load(states + 4 * row).to(tl.int64)
    if starts_chain(links, row, read):
        key_head = key_head_of(head, KEY_HEADS, HEADS, TILED)
        key_at, at = tl.arange(0, KEY_DIM)[:, None], tl.arange(0, DIM)[None, :]
        # The channels of the query and the key, side by side, and those of the value.
        qk_at = (tl.arange(0, 2)[None, :] * KEY_HEADS + key_head) * KEY_DIM + key_at
        v_at = 2 * KEY_HEADS * KEY_DIM + head * DIM + at
        a_at = head * KEY_DIM + key_at if LEAST != 0 else head
        own = memory + head * (KEY_DIM * DIM) + _state_offsets(KEY_DIM, DIM)
        qk_past = load_taps(
            histories + read * PAST + qk_at, is_slot(read, qk_at), TAPS - 1, CHANNELS
        )
        v_past = load_taps(histories + read * PAST + v_at, is_slot(read, v_at), TAPS - 1, CHANNELS)
        state = _as_matrix(tl.load(own + read * SLOT, is_slot(read, own), other=0.0))
        qk_filter = load_taps(filter + qk_at, None, TAPS, CHANNELS)
        v_filter = load_taps(filter + v_at, None, TAPS, CHANNELS)
        rate, bias = tl.load(rates + head), tl.load(rate_biases + a_at)
        norm = tl.load(norm_weight + at), epsilon
        writes_keys = _is_last_reader(readers + row * KEY_HEADS + key_head, HEADS // KEY_HEADS)
        pointers = qkv + qk_at, qkv + v_at, z + head * DIM + at, b + head, a + a_at
        strides = qkv_stride, qkv_stride, z_stride, b_stride, a_stride
        await_inputs()
        upcoming = _load_row(pointers, strides, row)
        while row < CHAIN_ROWS:
            qk_in, v_in, z_in, b_in, a_in = upcoming
            following, write, snapshot = follow(links, states, row)
            # Loaded a row ahead, as nothing else hides the wait.
            upcoming = _load_row(pointers, strides, following % CHAIN_ROWS)
            qk, qk_past = slide(qk_filter, qk_past, qk_in)
            value, v_past = slide(v_filter, v_past, v_in)
            query, key = tl.split(qk)
            query, key = unit(query[:, None], 0), unit(key[:, None], 0)
            state *= tl.exp(log_decay(a_in + bias, rate, LEAST))
            state += key * ((value - tl.sum(state * key, axis=0, keep_dims=True)) * sigmoid(b_in))
            for n in tl.static_range(2):
                slot = write if n == 0 else snapshot
                if slot >= 0:
                    tl.store(own + slot * SLOT, _as_stored(state))
                    store_taps(histories + slot * PAST + v_at, v_past, None, CHANNELS)
                    if writes_keys:
                        store_taps(histories + slot * PAST + qk_at, qk_past, None, CHANNELS)
            result = tl.sum(state * query, axis=0, keep_dims=True)
            gated = normalise_and_gate(result, z_in, norm, KEY_DIM, SIGMOID)
            tl.store(out + (row * HEADS + head) * DIM + at, gated)
            row = following


def _decode(
    layer: DeltaLayer, batch: Batch, rows: slice, inputs: DeltaInputs, out: torch.Tensor
) -> None:
    if layer not in _readers:
        _readers[layer] = batch.states.new_zeros(CHAIN_ROWS.value, layer.key_heads)
    # A step's later launches may read what its first wrote.
    kernel, states = _delta_chains, batch.states
    if rows.start:
        kernel, states, out = kernel.kernel, states[rows], out[rows]
        inputs = DeltaInputs(*(x[rows] for x in inputs))
    kernel[layer.states.shape[1], rows.stop - rows.start](
        *(*inputs, *(x.stride(0) for x in inputs)),
        filter=layer.filter,
        rates=layer.rates,
        rate_biases=layer.rate_biases,
        norm_weight=layer.norm.weight,
        epsilon=float(layer.norm.epsilon),
        histories=layer.histories,
        memory=layer.states,
        readers=_readers[layer],
        states=states,
        out=out,
        rows=rows.stop - rows.start,
        **head_sizes(layer),
        TAPS=len(layer.filter),
        SIGMOID=layer.sigmoid_gate,
        num_warps=layer.states.shape[3] // 16,
        maxnreg=128,
    )


def delta_net(
    layer: DeltaLayer, batch: Batch, qkvz: torch.Tensor, ba: torch.Tensor, *za: torch.Tensor
) -> torch.Tensor:
    (_, heads, _, dim), channels = layer.states.shape, layer.filter.shape[1]
    z, a = za or (qkvz[:, channels:], ba[:, heads:])
    inputs = DeltaInputs(qkvz, z, ba, a)
    if batch.sequences > batch.single_token_sequences:
        out = delta_prefill.prefill(layer, batch, inputs)
    else:
        out = qkvz.new_empty(batch.tokens, heads * dim)
    for rows in launches_of_rows(batch):
        _decode(layer, batch, rows, inputs, out)
    return out
