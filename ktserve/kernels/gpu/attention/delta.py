"""A gated delta net. Single tokens are taken here, and prompts go to delta_prefill.py."""

import torch
import triton
import triton.language as tl

from ktserve.kernels.batch import Batch
from ktserve.kernels.gpu.attention import delta_prefill
from ktserve.kernels.gpu.attention.convolution import convolve_rows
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
from ktserve.kernels.gpu.launch import StartsEarly, await_briefly, once_awaited
from ktserve.kernels.gpu.quant.fields import INTERPRETED
from ktserve.kernels.gpu.rowwise import sigmoid
from ktserve.kernels.layers import Convolution, DeltaLayer

# Of a head's state, for one warp. Its sums over keys then need no shared memory.
_COLUMNS = 16


@triton.jit
def _load_row(pointers: tl.tuple, strides: tl.tuple, row: tl.tensor) -> tl.tuple:
    """Each thread loads what it uses. Triton's own loads would then change threads."""
    values: tl.tuple = ()
    for n in tl.static_range(len(pointers)):
        at = pointers[n] + row * strides[n]
        if INTERPRETED:
            values += (tl.load(at),)
        else:
            values += (
                tl.inline_asm_elementwise(
                    "ld.global.f32 $0, [$1];", "=r,l", [at.to(tl.int64)], tl.float32, True, 1
                ),
            )
    return values


@StartsEarly
@triton.jit(do_not_specialize=["rows"])
def _scan_chains(
    mixed: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    b_stride: tl.tensor,
    a_stride: tl.tensor,
    rates: tl.tensor,
    rate_biases: tl.tensor,
    memory: tl.tensor,
    states: tl.tensor,
    rows: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    TILED: tl.constexpr,
    LEAST: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Some columns of a head's state go along a chain. Outputs replace the values in `mixed`.

    The programs of a chain's later rows just end. The others read the batch and the state before
    they await their inputs, as both are older than the step.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    SLOT: tl.constexpr = HEADS * KEY_DIM * DIM
    head, row = tl.program_id(1), tl.program_id(2)
    links, read = read_links(states, rows), tl.load(states + 4 * row).to(tl.int64)
    if starts_chain(links, row, read):
        key_at = tl.arange(0, KEY_DIM)[:, None]
        column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        own = memory + (head * KEY_DIM + key_at) * DIM + column
        state = tl.load(own + read * SLOT, is_slot(read, own), other=0.0)
        a_at = head * KEY_DIM + key_at if LEAST != 0 else head
        rate, bias = tl.load(rates + head), tl.load(rate_biases + a_at)
        await_briefly()
        mixed, b, a = once_awaited(mixed), once_awaited(b), once_awaited(a)
        queries = mixed + key_head_of(head, KEY_HEADS, HEADS, TILED) * KEY_DIM + key_at
        values = mixed + 2 * KEY_HEADS * KEY_DIM + head * DIM + column
        pointers = queries, queries + KEY_HEADS * KEY_DIM, values, b + head, a + a_at
        strides = CHANNELS, CHANNELS, CHANNELS, b_stride, a_stride
        upcoming = _load_row(pointers, strides, row)
        while row < CHAIN_ROWS:
            query, key, value, b_in, a_in = upcoming
            following, write, snapshot = follow(links, states, row)
            # Loaded a row ahead, as nothing else hides the wait.
            upcoming = _load_row(pointers, strides, following % CHAIN_ROWS)
            state *= tl.exp(log_decay(a_in + bias, rate, LEAST))
            state += key * ((value - tl.sum(state * key, axis=0, keep_dims=True)) * sigmoid(b_in))
            tl.store(values + row * CHANNELS, tl.sum(state * query, axis=0, keep_dims=True))
            if write >= 0:
                tl.store(own + write * SLOT, state)
            if snapshot >= 0:
                tl.store(own + snapshot * SLOT, state)
            row = following


def _decode(layer: DeltaLayer, batch: Batch, inputs: DeltaInputs, out: torch.Tensor) -> None:
    (_, heads, key_dim, dim), singles = layer.states.shape, batch.single_token_sequences
    mixed = out.new_empty(singles, layer.filter.shape[1])
    convolution = Convolution(layer.filter, layer.histories)
    for rows in launches_of_rows(batch):
        convolve_rows(convolution, batch, rows, inputs.qkv, mixed, key_dim, 2 * layer.key_heads)
        b, a = inputs.b[rows], inputs.a[rows]
        _scan_chains[dim // _COLUMNS, heads, len(b)](
            *(mixed[rows], b, a, b.stride(0), a.stride(0), layer.rates, layer.rate_biases),
            *(layer.states, batch.states[rows], len(b)),
            **head_sizes(layer),
            COLUMNS=_COLUMNS,
            num_warps=1,
        )
    normalise_and_gate(layer, range(singles), mixed, inputs.z, out)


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
    if batch.single_token_sequences:
        _decode(layer, batch, inputs, out)
    return out
