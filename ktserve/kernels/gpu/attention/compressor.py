"""Pools tokens into entries, and rotates adjacent pairs. kernels/compressed.py has the formulas."""

import torch
import triton
import triton.language as tl

from ktserve.kernels.batch import Batch
from ktserve.kernels.compressed import Compressor
from ktserve.kernels.gpu.attention.kv_pages import store_vector
from ktserve.kernels.gpu.launch import StartsEarly, await_inputs

_STORED_COLUMNS = 512
_POOLED_TOKENS = 16


@triton.jit
def rotated(
    x: tl.tensor, angles: tl.tensor, ROTATED: tl.constexpr, SIGN: tl.constexpr
) -> tl.tensor:
    """`x` is [rows, width], and `angles` one position's row. A SIGN of -1 turns it back."""
    ROWS: tl.constexpr = x.shape[0]
    PAIRS: tl.constexpr = x.shape[1] // 2
    even, odd = tl.split(tl.reshape(x, (ROWS, PAIRS, 2)))
    pair = tl.arange(0, PAIRS)[None, :] - (PAIRS - ROTATED // 2)
    cosine = tl.load(angles + pair, pair >= 0, other=1.0)
    sine = SIGN * tl.load(angles + ROTATED // 2 + pair, pair >= 0, other=0.0)
    turned = tl.join(even * cosine - odd * sine, odd * cosine + even * sine)
    return tl.reshape(turned, (ROWS, 2 * PAIRS))


@StartsEarly
@triton.jit
def _rotate_pairs(
    x: tl.tensor,
    out: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    at = (token * HEADS + head) * DIM + tl.arange(0, DIM)[None, :]
    await_inputs()
    heads = tl.load(x + at, head < HEADS, other=0.0)
    angles += tl.load(positions + token) * ROTATED
    tl.store(out + at, rotated(heads, angles, ROTATED, 1), head < HEADS)


@StartsEarly
@triton.jit
def _store_inputs(
    x: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = cache + tl.load(slots + token).to(tl.int64) * WIDTH
    await_inputs()
    tl.store(row + column, tl.load(x + token * STRIDE + column, column < WIDTH), column < WIDTH)


@StartsEarly
@triton.jit
def _pool_entries(
    inputs: tl.tensor,
    entries: tl.tensor,
    biases: tl.tensor,
    weight: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    first_input_pages: tl.tensor,
    pages: tl.tensor,
    epsilon: tl.tensor,
    SPAN: tl.constexpr,
    SERIES: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    BITS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """TOKENS divides the SERIES * SPAN tokens of an entry."""
    token = tl.program_id(0)
    length = tl.load(positions + token) + 1
    await_inputs()
    if length % SPAN == 0:
        pages += tl.load(first_input_pages + token)
        dim = tl.arange(0, DIM)[None, :]
        peak = tl.full((1, DIM), -1e30, tl.float32)
        total, mixed = tl.zeros((1, DIM), tl.float32), tl.zeros((1, DIM), tl.float32)
        for first in range(0, SERIES * SPAN, TOKENS):
            member = first + tl.arange(0, TOKENS)[:, None]
            position, column = length - SERIES * SPAN + member, member // SPAN * DIM + dim
            stored = tl.maximum(position, 0)
            slot = tl.load(pages + stored // 16).to(tl.int64) * 16 + stored % 16
            values = inputs + slot * (2 * SERIES * DIM) + column
            gates = tl.load(values + SERIES * DIM).to(tl.float32)
            gates += tl.load(biases + member % SPAN * (SERIES * DIM) + column)
            gates = tl.where(position >= 0, gates, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(gates, axis=0, keep_dims=True))
            shares, shrink = tl.exp(gates - new_peak), tl.exp(peak - new_peak)
            weighted = shares * tl.load(values).to(tl.float32)
            total = total * shrink + tl.sum(shares, axis=0, keep_dims=True)
            mixed = mixed * shrink + tl.sum(weighted, axis=0, keep_dims=True)
            peak = new_peak
        x = mixed / total
        x *= tl.rsqrt(tl.sum(x * x) / DIM + epsilon) * tl.load(weight + dim)
        x = rotated(x, angles + (length - SPAN) * ROTATED, ROTATED, 1)
        # An entry of 16 tokens or more has a page to itself.
        index = tl.load(slots + token).to(tl.int64) // (SPAN if SPAN < 16 else 16)
        store_vector(entries, index, x, 0, DIM, BITS)


def first_pages(batch: Batch) -> torch.Tensor:
    """Batch.first_pages, with no launch in a decode step."""
    return batch.page_starts if batch.tokens == batch.sequences else batch.first_pages()


def rotate_pairs(x: torch.Tensor, heads: int, angles: torch.Tensor, batch: Batch) -> torch.Tensor:
    out, rows = torch.empty_like(x), 16
    _rotate_pairs[batch.tokens, triton.cdiv(heads, rows)](
        x=x,
        out=out,
        angles=angles,
        positions=batch.positions,
        HEADS=heads,
        DIM=x.shape[1] // heads,
        ROTATED=angles.shape[1],
        ROWS=rows,
    )
    return out


def compress(compressor: Compressor, batch: Batch, x: torch.Tensor) -> None:
    """Two launches, as an entry may need what other programs store in this step."""
    windowed, width = batch.for_group(compressor.group), compressor.inputs.width
    inputs = compressor.inputs.data.view(torch.float16)
    _store_inputs[batch.tokens, triton.cdiv(width, _STORED_COLUMNS)](
        x=x,
        cache=inputs,
        slots=windowed.slots,
        STRIDE=x.stride(0),
        WIDTH=width,
        BLOCK=_STORED_COLUMNS,
    )
    _pool_entries[(batch.tokens,)](
        inputs=inputs,
        entries=compressor.entries.data,
        biases=compressor.biases,
        weight=compressor.norm.weight,
        angles=compressor.angles,
        positions=batch.positions,
        slots=batch.slots,
        first_input_pages=first_pages(windowed),
        pages=batch.pages,
        epsilon=float(compressor.norm.epsilon),
        SPAN=compressor.span,
        SERIES=compressor.series,
        DIM=compressor.entries.width,
        ROTATED=compressor.angles.shape[1],
        BITS=compressor.entries.bits,
        TOKENS=min(_POOLED_TOKENS, compressor.series * compressor.span),
        num_warps=8,
    )
