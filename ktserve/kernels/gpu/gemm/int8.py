"""Tile products in int8, which GeForce cards multiply four times as fast as bfloat16.

Weights stay exact: tensor cores sum codes times inputs over one group of 32 columns, and its scale
and offset are applied to that sum. Inputs are rounded to bytes, with a scale for each group. A row
of inputs is its bytes, padded to whole turns of the loop, and then two floats for each group: its
scale, and the sum of its rounded values.
"""

import triton
import triton.language as tl

from ktserve.kernels.gpu.gemm.operands import later_groups, padded
from ktserve.kernels.gpu.quant.fields import as_float
from ktserve.kernels.gpu.quant.formats import (
    _locate,
    block_columns,
    group_columns,
    is_fp8,
    unpack_block,
)

WIDTH = tl.constexpr(64)


def covers(format_name: str) -> bool:
    return group_columns(format_name) == 32 and not is_fp8(format_name)


def row_bytes(padded_columns: int) -> int:
    return padded_columns // 32 * 40


@triton.jit
def _rows_at(x: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Pointers to the bytes of these rows, and to their floats."""
    width = padded(columns, WIDTH)
    starts = x + rows.to(tl.int64) * (width // WIDTH * 80)
    return starts, (starts + width).to(tl.pointer_type(tl.float32))


@triton.jit
def store_bytes(
    values: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
) -> None:
    """`values` is [rows, whole groups from column `first`], and zero past the last column."""
    COUNT: tl.constexpr = values.shape[1]
    groups = tl.reshape(values, (values.shape[0], COUNT // 32, 32))
    scales = tl.maximum(tl.max(tl.abs(groups), 2), 1e-30) / 127
    rounded = tl.floor(groups * (1 / scales)[:, :, None] + 0.5)
    starts, floats = _rows_at(out, rows, columns)
    column, end = first + tl.arange(0, COUNT)[None, :], padded(columns, WIDTH)
    tl.store(starts + column, tl.reshape(rounded, values.shape).to(tl.int8), real & (column < end))
    both = tl.reshape(tl.join(scales, tl.sum(rounded, 2) * scales), (values.shape[0], COUNT // 16))
    place = first // 16 + tl.arange(0, COUNT // 16)[None, :]
    tl.store(floats + place, both, real & (place < end // 16))


@triton.jit
def _add_group(
    sums: tl.tensor,
    matrix: tl.tuple,
    strips: tl.tensor,
    places: tl.tuple,
    inputs: tl.tuple,
    columns: tl.tensor,
    first: tl.tensor,
    HALF: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = sums.shape[0]
    row, group = (strips[:, None, None], tl.arange(0, 16)[None, None, :]), first // 32
    g = tl.full((1, 1, 1), HALF * (block_columns(FORMAT) > 32), tl.int32)
    if block_columns(FORMAT) == 32:
        group = tl.minimum(group + HALF, columns // 32 - 1)
    words, at, in_strip, codebooks = _locate(matrix, row, columns, group, FORMAT)
    block, g = (words, at, in_strip, codebooks, places[1]), later_groups(g, first, FORMAT, WIDTH)
    codes, scale, offset = unpack_block(matrix, row, columns, block, g, places[0], FORMAT)
    # Tensor cores take signed bytes, which are 128 less.
    codes, offset = codes ^ -0x7F7F7F80, offset - 128 * scale
    even = tl.join(codes.to(tl.int8), (codes >> 16).to(tl.int8))
    odd = tl.join((codes >> 8).to(tl.int8), (codes >> 24).to(tl.int8))
    weights = tl.reshape(tl.permute(tl.join(even, odd), (0, 2, 1, 3, 4)), (ROWS, 32))
    values, input_scales, input_sums = inputs
    dots = tl.dot(weights, values, out_dtype=tl.int32).to(tl.float32)
    sums += dots * input_scales * tl.reshape(scale, (ROWS, 1))
    return sums - tl.reshape(offset, (ROWS, 1)) * input_sums


@triton.jit
def byte_products(
    matrices: tl.tuple,
    strips: tl.tensor,
    x: tl.tensor,
    x_rows: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
    SECOND_FORMAT: tl.constexpr,
) -> tl.tuple:
    """As products.tile_products."""
    starts, floats = _rows_at(x, x_rows[None, :], columns)
    starts += tl.arange(0, 32)[:, None]
    # Words and rows come from a load, as in operands.py.
    ranges = matrices[0][1]
    word = tl.load(ranges + tl.arange(0, 8)[None, :, None]) & 7
    places = word, tl.load(ranges + tl.arange(0, 16)[None, None, :])
    sums = tl.zeros((16 * strips.shape[0], x_rows.shape[0]), tl.float32)
    second = sums
    for first in range(0, columns, WIDTH):
        for half in tl.static_range(2):
            pair = tl.load(floats.to(tl.pointer_type(tl.int64)) + first // 32 + half)
            scales, totals = as_float(pair.to(tl.int32)), as_float((pair >> 32).to(tl.int32))
            inputs = tl.load(starts + first + 32 * half), scales, totals
            sums = _add_group(
                sums, matrices[0], strips, places, inputs, columns, first, half, FORMAT
            )
            if SECOND_FORMAT is not None:
                second = _add_group(
                    second, matrices[1], strips, places, inputs, columns, first, half, SECOND_FORMAT
                )
    return sums, second
