"""Unpacks weights of any format straight into the registers that tensor cores read.

There four threads share a row, and take turns at short runs of its columns. Weights are cheap to
unpack only if a thread has many neighbours, with one scale. So each thread takes a quarter of WIDTH
columns instead, and the inputs are put in the same *operand order*:

    column (thread, run, member) lies at (run, thread, member)

Triton unpacks in those registers only what comes from loads and constant tensors alone. A range or
a scalar in it would send every weight through shared memory.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ktserve.kernels.gpu.quant.codebooks import STARTS
from ktserve.kernels.gpu.quant.fields import INTERPRETED, as_float, pick_bytes
from ktserve.kernels.gpu.quant.formats import (
    _locate,
    _weight,
    block_columns,
    group_columns,
    is_float,
    is_fp8,
    unpack_block,
    unpack_pair,
)

_ADDRESS_AT = tl.constexpr(STARTS["address"] // 2)


@triton.constexpr_function
def is_hopper() -> bool:
    """Its tensor cores take a whole tile from four warps at once."""
    return not INTERPRETED.value and cuda_capability_geq(9) and not cuda_capability_geq(10)


@triton.constexpr_function
def _run_columns() -> int:
    return 2 if is_hopper() else 4


@triton.jit
def padded(columns: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """ORDER is the WIDTH of an operand order, or 0 for the natural one."""
    return (columns + ORDER - 1) // ORDER * ORDER if ORDER else columns


@triton.jit
def in_operand_order(tile: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """Moves the columns of [rows, whole WIDTHs]."""
    if ORDER:
        RUN: tl.constexpr = _run_columns()
        split = tl.reshape(tile, (tile.shape[0], tile.shape[1] // ORDER, 4, ORDER // 4 // RUN, RUN))
        tile = tl.reshape(tl.permute(split, (0, 1, 3, 2, 4)), tile.shape)
    return tile


@triton.jit
def in_row_order(sums: tl.tensor) -> tl.tensor:
    """A thread's two rows are neighbours in the matrix, but eight apart in an operand."""
    split = tl.reshape(sums, (sums.shape[0] // 16, 2, 8, sums.shape[1]))
    return tl.reshape(tl.permute(split, (0, 2, 1, 3)), sums.shape)


@triton.jit
def _words(FORMAT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """The group and the word in it, over (strip, a thread's group, its word, thread, row)."""
    IN_GROUP: tl.constexpr = max(1, group_columns(FORMAT) // 4)
    IN_THREAD: tl.constexpr = WIDTH // 16
    first = tl.arange(0, 4)[None, None, None, :, None] * IN_THREAD
    group = tl.arange(0, max(1, IN_THREAD // IN_GROUP))[None, :, None, None, None]
    word = tl.arange(0, min(IN_THREAD, IN_GROUP))[None, None, :, None, None]
    return first // IN_GROUP + group, (first + word) % IN_GROUP


@triton.jit
def load_places(matrix: tl.tuple, FORMAT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Those, the row and the codebooks' address, as loaded from the start of the codebooks."""
    group, word = _words(FORMAT, WIDTH)
    table = matrix[1]
    GROUPS: tl.constexpr = min(WIDTH, block_columns(FORMAT)) // group_columns(FORMAT)
    row = tl.load(table + tl.arange(0, 16)[None, None, None, None, :])
    at = tl.full((1, 1, 1, 1, 1), _ADDRESS_AT, tl.int32)
    address = tl.load(table.to(tl.pointer_type(tl.int64)) + at)
    # The masks tell the compiler their bounds.
    return tl.load(table + group) & (GROUPS - 1), tl.load(table + word) & 7, row, address


@triton.jit
def later_groups(
    g: tl.tensor, first: tl.tensor, FORMAT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Where these groups of the WIDTH columns from `first` are in their block."""
    for bit in tl.static_range(6, 8):
        if 1 << bit >= WIDTH and 1 << bit < block_columns(FORMAT):
            # A branch between constants is the one way to bring a scalar in.
            if first & (1 << bit):
                later = tl.full(g.shape, (1 << bit) // group_columns(FORMAT), tl.int32)
            else:
                later = tl.full(g.shape, 0, tl.int32)
            g |= later
    return g


@triton.jit
def _biased(codes: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """32768 + code, in one instruction."""
    exponent = tl.full(codes.shape, 0x47000000, tl.int32)
    return as_float(pick_bytes(exponent, codes, tl.full(codes.shape, 0x3040 + 16 * BYTE, tl.int32)))


@triton.jit
def _four_weights(unpacked: tl.tuple, FORMAT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    if is_fp8(FORMAT) or tl.float32 == DTYPE:
        a, b = _weight(unpacked, 0, FORMAT), _weight(unpacked, 1, FORMAT)
        c, d = _weight(unpacked, 2, FORMAT), _weight(unpacked, 3, FORMAT)
    else:
        # This sum is rounded to 1/512 of the scale, as bfloat16 rounds a code of 1.
        codes, scale, offset = unpacked
        start = -32768.0 * scale - offset
        a, b = _biased(codes, 0) * scale + start, _biased(codes, 1) * scale + start
        c, d = _biased(codes, 2) * scale + start, _biased(codes, 3) * scale + start
    return a, b, c, d


@triton.jit
def operand(
    matrix: tl.tuple,
    strips: tl.tensor,
    places: tl.tuple,
    columns: tl.tensor,
    first: tl.tensor,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[rows of these strips, WIDTH] from column `first`. Past the last it repeats some weights."""
    GROUP: tl.constexpr = group_columns(FORMAT)
    row = strips[:, None, None, None, None], tl.arange(0, 16)[None, None, None, None, :]
    group = first // GROUP
    if is_float(FORMAT):
        pair = group + 2 * _words(FORMAT, WIDTH)[0]
        a, b = unpack_pair(matrix, row, columns, tl.minimum(pair, columns // 2 - 1), FORMAT)
        c, d = unpack_pair(matrix, row, columns, tl.minimum(pair + 1, columns // 2 - 1), FORMAT)
    else:
        g, w, loaded_row, codebooks = places
        if block_columns(FORMAT) < WIDTH:
            group = tl.minimum(group + _words(FORMAT, WIDTH)[0], columns // GROUP - 1)
        g = later_groups(g, first, FORMAT, WIDTH)
        words, at, in_strip, _ = _locate(matrix, row, columns, group, FORMAT)
        block = words, at, in_strip, codebooks, loaded_row
        unpacked = unpack_block(matrix, row, columns, block, g, w, FORMAT)
        a, b, c, d = _four_weights(unpacked, FORMAT, DTYPE)
    tile = tl.join(tl.join(a.to(DTYPE), c.to(DTYPE)), tl.join(b.to(DTYPE), d.to(DTYPE)))
    RUN: tl.constexpr = _run_columns()
    # Strip, word, thread, two rows, which of them, run in the word, member.
    tile = tl.reshape(tile, (strips.shape[0], WIDTH // 16, 4, 8, 2, 4 // RUN, RUN))
    return tl.reshape(tl.permute(tile, (0, 4, 3, 1, 5, 2, 6)), (16 * strips.shape[0], WIDTH))
