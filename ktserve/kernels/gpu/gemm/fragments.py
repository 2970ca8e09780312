"""Products of a few tokens on tensor cores, with each weight read and unpacked once.

A thread unpacks 32 columns of two or four rows. Its values are then named as the rows and columns
that it holds in an mma fragment, so none has to change threads. A warp covers one or two strips
and a *chunk* of 128 columns at a time, and a program's warps share the chunks of those strips.

Inputs are *shuffled* to match: bfloat16, padded with zeros to whole chunks, and with the runs of
eight columns in each chunk transposed as a 4 x 4 table.
"""

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.gemm.strips import add_parts, load_group
from ktserve.kernels.gpu.gemm.tilings import is_exact
from ktserve.kernels.gpu.launch import await_inputs, zero_after_loads
from ktserve.kernels.gpu.quant.fields import INTERPRETED, as_float, pick_bytes
from ktserve.kernels.gpu.quant.formats import (
    fp8_value,
    group_columns,
    is_float,
    is_fp8,
)
from ktserve.kernels.matrices import MatrixShape, round_up

CHUNK = 128


def covers(shape: MatrixShape) -> bool:
    return not is_exact(shape)


def new_shuffled(like: torch.Tensor, tokens: int, columns: int) -> torch.Tensor:
    dtype = torch.float32 if INTERPRETED else torch.bfloat16
    return like.new_empty(tokens, round_up(columns, CHUNK), dtype=dtype)


@triton.constexpr_function
def padded(columns: int) -> int:
    return -(-columns // 128) * 128


@triton.constexpr_function
def _gain(name: str) -> float:
    return 1.0 if is_float(name) or is_fp8(name) else 2.0**30


@triton.jit
def shuffled(column: tl.tensor) -> tl.tensor:
    return column & ~0x78 | (column & 0x18) << 2 | (column & 0x60) >> 2


@triton.jit
def shuffle_row(
    x: tl.tensor, out: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = first + tl.arange(0, BLOCK)
    values = tl.load(x + column, column < COLUMNS, other=0.0)
    tl.store(
        out + tl.max_contiguous(tl.multiple_of(shuffled(column), 8), 8),
        values,
        column < padded(COLUMNS),
    )


@triton.jit
def _word(
    groups: tl.tuple, zero: tl.tensor, W: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """[threads, rows, 2, 2]: columns 4 * W on of each thread's 32, the low bit first."""
    if is_float(FORMAT):
        a, b = groups[2 * W]
        c, d = groups[2 * W + 1]
    else:
        codes, scale, offset = groups[W // len(groups[0])][W % len(groups[0])]
        zeros = tl.zeros_like(codes) + zero
        if is_fp8(FORMAT):
            scale += as_float(zeros)
            a, b = fp8_value(codes, 0) * scale, fp8_value(codes, 1) * scale
            c, d = fp8_value(codes, 2) * scale, fp8_value(codes, 3) * scale
        else:
            # As in strips.py, codes are read as tiny floats. _gain makes up for it.
            scale, offset = scale * 2.0**119, offset * 2.0**-30
            a = as_float(pick_bytes(codes, zeros, tl.zeros_like(codes) + 0x4440)) * scale - offset
            b = as_float(pick_bytes(codes, zeros, tl.zeros_like(codes) + 0x4441)) * scale - offset
            c = as_float(pick_bytes(codes, zeros, tl.zeros_like(codes) + 0x4442)) * scale - offset
            d = as_float(pick_bytes(codes, zeros, tl.zeros_like(codes) + 0x4443)) * scale - offset
    return tl.join(tl.join(a.to(DTYPE), b.to(DTYPE)), tl.join(c.to(DTYPE), d.to(DTYPE)))


@triton.jit
def _weights(
    groups: tl.tuple, zero: tl.tensor, RUN: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """[warps, rows, 32], from one run of eight columns of each thread."""
    both = tl.join(
        _word(groups, zero, 2 * RUN, FORMAT, DTYPE), _word(groups, zero, 2 * RUN + 1, FORMAT, DTYPE)
    )
    WARPS: tl.constexpr = both.shape[0] // 32
    by_lane = tl.reshape(both, (WARPS, 8, 4, both.shape[1], 2, 2, 2))
    return tl.reshape(tl.permute(by_lane, (0, 3, 1, 5, 2, 6, 4)), (WARPS, 8 * both.shape[1], 32))


@triton.jit
def _inputs(x: tl.tuple, at: tl.tensor) -> tl.tensor:
    """[warps, 32, tokens], in the order of _weights' columns."""
    runs = tl.load(x[0] + at)
    if len(x) == 2:
        runs = tl.join(runs, tl.load(x[1] + at))
    elif len(x) == 4:
        runs = tl.join(
            tl.join(runs, tl.load(x[2] + at)), tl.join(tl.load(x[1] + at), tl.load(x[3] + at))
        )
    WARPS: tl.constexpr = runs.shape[0] // 32
    by_lane = tl.reshape(runs, (WARPS, 8, 4, 2, 2, 2, len(x)))
    return tl.reshape(tl.permute(by_lane, (0, 4, 2, 3, 5, 6, 1)), (WARPS, 32, 8 * len(x)))


@triton.jit
def token_of_thread(WARPS: tl.constexpr) -> tl.tensor:
    """Which of eight tokens each thread loads."""
    return tl.arange(0, 32 * WARPS)[:, None] // 4 % 8


@triton.jit
def fragment_product(
    matrix: tl.tuple,
    rows_left: tl.tensor,
    x: tl.tuple,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr = 32,
    EARLY: tl.constexpr = False,
) -> tl.tensor:
    """out[r][t] = matrix[r] . x[t], for 16 or 32 rows. A spare strip repeats the last.

    For each eight tokens, `x` has the shuffled input of each thread's token_of_thread. If EARLY,
    weights load while it awaits those.
    """
    WARPS: tl.constexpr = x[0].shape[0] // 32
    TOKENS: tl.constexpr = 8 * len(x)
    CHUNKS: tl.constexpr = tl.constexpr(padded(COLUMNS) // 128)
    GROUPS: tl.constexpr = 32 // group_columns(FORMAT)
    DTYPE: tl.constexpr = x[0].dtype.element_ty
    thread = tl.arange(0, 32 * WARPS)[:, None]
    OWN: tl.constexpr = ROWS // 8
    strips = 0 if ROWS == 16 else tl.minimum(thread // 16 % 2, (rows_left - 1) // 16)
    rows = strips, thread // 4 % (16 // OWN) * OWN + tl.arange(0, OWN)[None, :]
    sums = tl.zeros((WARPS, ROWS, TOKENS), tl.float32)
    for first in tl.range(0, CHUNKS, WARPS, num_stages=1):
        wanted = first + thread // 32
        chunk = wanted if CHUNKS % WARPS == 0 else tl.minimum(wanted, CHUNKS - 1)
        groups: tl.tuple = ()
        inputs: tl.tuple = ()
        more = sums
        for n in tl.static_range(GROUPS):
            groups += (
                load_group(matrix, rows, (4 * chunk + thread % 4) * GROUPS + n, COLUMNS, FORMAT),
            )
        if EARLY:
            tl.debug_barrier()
            await_inputs()
        for run in tl.static_range(4):
            at = 128 * chunk + 32 * run + thread % 4 * 8 + tl.arange(0, 8)[None, :]
            inputs += (_inputs(x, at),)
        zero = zero_after_loads()
        for run in tl.static_range(4):
            more = tl.dot(_weights(groups, zero, run, FORMAT, DTYPE), inputs[run], more)
        if CHUNKS % WARPS != 0:
            more = tl.where(first + tl.arange(0, WARPS)[:, None, None] < CHUNKS, more, sums)
        sums = more
    by_warp = tl.reshape(sums, (WARPS, OWN, 8, TOKENS))
    by_row = tl.reshape(tl.permute(by_warp, (2, 1, 3, 0)), (ROWS, TOKENS, WARPS))
    return add_parts(by_row) * _gain(FORMAT)
