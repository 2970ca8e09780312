"""The inner loop of linears and experts with few tokens."""

import triton
import triton.language as tl

from ktserve.kernels.gpu.quant.fields import as_float
from ktserve.kernels.gpu.quant.formats import (
    fp8_value,
    group_columns,
    is_float,
    is_fp8,
    unpack,
    unpack_pair,
)
from ktserve.kernels.matrices import MatrixShape


def strip_warps(shape: MatrixShape) -> int:
    """Enough warps to have the loads of a whole strip in flight at once."""
    groups = shape.columns // (8 if is_float(shape.format.name) else 32)
    return max(2, min(16, triton.next_power_of_2(groups) // 8))


@triton.jit
def _load_pair(x: tl.tensor, pair: tl.tensor) -> tl.tuple:
    both = tl.load(x.to(tl.pointer_type(tl.int64)) + pair)
    low, high = both.to(tl.int32), (both >> 32).to(tl.int32)
    return as_float(low), as_float(high)


@triton.jit
def strip_product(
    matrix: tl.tuple, x: tl.tensor, COLUMNS: tl.constexpr, FORMAT: tl.constexpr, WARPS: tl.constexpr
) -> tl.tensor:
    """out[r] = sum over c of strip[r][c] * x[c], in float32. It is bound by memory.

    A thread takes four rows of one group, so it loads 16 bytes at a time and reuses each input.
    """
    GROUPS: tl.constexpr = COLUMNS // group_columns(FORMAT)
    WORDS: tl.constexpr = group_columns(FORMAT) // 4
    rows = 0, tl.arange(0, 16)[None, :]
    sums = tl.zeros((8 * WARPS, 16), tl.float32)
    for first in tl.range(0, GROUPS, 8 * WARPS, loop_unroll_factor=4 if WORDS == 0 else 8 // WORDS):
        wanted = first + tl.arange(0, 8 * WARPS)[:, None]
        group = tl.minimum(wanted, GROUPS - 1)
        if is_float(FORMAT):
            even, odd = unpack_pair(matrix, rows, COLUMNS, group, FORMAT)
            x0, x1 = _load_pair(x, group)
            part = even * x0 + odd * x1
        else:
            dot = tl.zeros((8 * WARPS, 16), tl.float32)
            total = tl.zeros((8 * WARPS, 1), tl.float32)
            for w in tl.static_range(WORDS):
                codes, scale, offset = unpack(matrix, rows, COLUMNS, group, w, FORMAT)
                x0, x1 = _load_pair(x, 2 * (group * WORDS + w))
                x2, x3 = _load_pair(x, 2 * (group * WORDS + w) + 1)
                if is_fp8(FORMAT):
                    dot += fp8_value(codes, 0) * x0 + fp8_value(codes, 1) * x1
                    dot += fp8_value(codes, 2) * x2 + fp8_value(codes, 3) * x3
                else:
                    # An integer under 2^24, read as a float, is itself times 2^-149. So codes are
                    # used where they lie in their word, and the inputs are scaled to make up.
                    dot += as_float(codes & 0xFF) * (x0 * 2.0**96)
                    dot += as_float(codes & 0xFF00) * (x1 * 2.0**88)
                    dot += as_float(codes & 0xFF0000) * (x2 * 2.0**80)
                    dot += as_float((codes >> 8) & 0xFF0000) * (x3 * 2.0**80)
                    total += (x0 + x1) + (x2 + x3)
            part = dot * (1.0 if is_fp8(FORMAT) else 2.0**53) * scale - offset * total
        sums += tl.where(wanted < GROUPS, part, 0.0)
    return tl.sum(sums, axis=0)
