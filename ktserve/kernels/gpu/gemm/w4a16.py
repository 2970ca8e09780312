"""Products of INT4 matrices and a few tokens, on tensor cores and at the rate of memory.

A nibble under the bits 0x4300 is the bfloat16 128 + code, so weights are unpacked two at a time,
to small whole numbers that bfloat16 holds exactly. A block's factor multiplies its sum instead.
Columns are split among programs, so that a matrix with few rows still fills the GPU.
"""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.gemm.products import operand_dtype
from ktserve.kernels.gpu.quant.fields import as_float, short_field, word
from ktserve.kernels.gpu.quant.formats import block_columns, block_words, strip_at
from ktserve.kernels.matrices import Matrix, MatrixShape

MOST_TOKENS = 16
_STEP_COLUMNS = 128
# The rows of a tile, and about how many programs an H100 runs at once with that format's registers.
_TILINGS = {"INT4_128": (128, 450), "INT4_256": (64, 900)}
_OTHER_TILING = (64, 768)


def covers(shape: MatrixShape) -> bool:
    return shape.format.name.startswith("INT4") and shape.columns % _STEP_COLUMNS == 0


@triton.jit(do_not_specialize=["tokens"])
def _prepare_inputs(
    x: tl.tensor,
    inputs: tl.tensor,
    tokens: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Rounds x to [block][16 tokens][column], with a block's columns in the order of _weights."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token, nibble, in_nibble = at // WIDTH % 16, at % WIDTH // (WIDTH // 4), at % (WIDTH // 4)
    column = in_nibble // 2 * 8 + nibble % 2 * 4 + in_nibble % 2 * 2 + nibble // 2
    source = x + token * COLUMNS + at // (16 * WIDTH) * WIDTH + column
    tl.store(inputs + at, tl.load(source, token < tokens, other=0.0))


@triton.jit
def _twice(value: tl.tensor) -> tl.tensor:
    """A float32 that bfloat16 holds exactly, in both halves of a word."""
    bits = value.to(tl.int32, bitcast=True)
    return bits | (bits >> 16) & 0xFFFF


@triton.jit
def _pair(nibbles: tl.tensor, times: tl.tensor, plus: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """(128 + code) * times + plus, for the lowest nibble of each half of the words."""
    if tl.bfloat16 == DTYPE:
        both = tl.inline_asm_elementwise(
            "{.reg .b32 r; lop3.b32 r, $1, 0x000F000F, 0x43004300, 0xEA;"
            " fma.rn.bf16x2 $0, r, $2, $3;}",
            "=r,r,r,r",
            [nibbles, times, plus],
            tl.int32,
            is_pure=True,
            pack=1,
        )
        low, high = both.to(tl.int16), (both >> 16).to(tl.int16)
        pair = tl.join(low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True))
    else:
        # Triton's interpreter has neither assembly nor bfloat16.
        both = nibbles & 0x000F000F | 0x43004300
        low = as_float(both << 16) * as_float(times << 16) + as_float(plus << 16)
        high = as_float(both & -0x10000) * as_float(times & -0x10000) + as_float(plus & -0x10000)
        pair = tl.join(low, high)
    return pair


@triton.jit
def _scale_of_each_word(scales: tl.tensor) -> tl.tensor:
    """INT4_256's eight nibbles, from [1, rows] to [32 words, rows]."""
    two = tl.join(scales, scales >> 16)
    four = tl.join(two, two >> 8)
    eight = tl.reshape(
        tl.permute(tl.join(four, four >> 4), (2, 3, 4, 0, 1)), (8, 1, scales.shape[1])
    )
    spread = tl.reshape(tl.broadcast_to(eight, (8, 4, scales.shape[1])), (32, scales.shape[1]))
    return as_float(spread & 15 | 0x4B000000) - 8388607.0


@triton.jit
def _weights(
    starts: tl.tensor, block: tl.tuple, FORMAT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Whole numbers, as [row, nibble x word x half]: an order in which none changes threads.

    `starts` has the block of each strip, and `block` the same for each row.

    Triton unpacks straight into the tensor cores' registers only if the result comes from loads and
    constant tensors alone. A range or a scalar in it sends every weight through shared memory.
    """
    WIDTH: tl.constexpr = block_columns(FORMAT)
    # Loaded in the order of memory, which Triton then copies 16 bytes at a time instead of 4.
    body = tl.load(starts[:, None] + block_words(FORMAT) - 2 * WIDTH + tl.arange(0, 2 * WIDTH))
    by_word = tl.permute(tl.reshape(body, (starts.shape[0], WIDTH // 8, 16)), (1, 0, 2))
    words = tl.reshape(by_word, (WIDTH // 8, 16 * starts.shape[0]))
    # The bfloat16 1, and -128 - zero point, twice.
    times = tl.full(words.shape, 0x3F803F80, tl.int32)
    if FORMAT == "INT4_256":
        scales = _scale_of_each_word(word(block, 4))
        times, plus = _twice(scales), _twice(-136 * scales)
    elif FORMAT == "INT4_32S":
        plus = tl.full(words.shape, 0xC308C308 - 2**32, tl.int32)
    else:
        plus = (word(block, 0) & 31) * 0x10001 + (0xC300C300 - 2**32)
    even = tl.join(_pair(words, times, plus, DTYPE), _pair(words >> 8, times, plus, DTYPE))
    odd = tl.join(_pair(words >> 4, times, plus, DTYPE), _pair(words >> 12, times, plus, DTYPE))
    return tl.reshape(tl.permute(tl.join(even, odd), (1, 3, 4, 0, 2)), (words.shape[1], WIDTH))


@triton.jit
def _factor(block: tl.tuple, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == "INT4_32S":
        bits = short_field(block, 0, tl.int16).to(tl.int32) << 16
    else:
        bits = word(block, 0) & (-1 if FORMAT == "INT4_256" else -32)
    return as_float(bits)


@triton.jit(do_not_specialize=["tokens"])
def _multiply_splits(
    matrix: tl.tensor,
    inputs: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = block_columns(FORMAT)
    first, split, splits = tl.program_id(0) * TILE_ROWS, tl.program_id(1), tl.num_programs(1)
    strips, _ = strip_at(matrix, matrix, first // 16, COLUMNS, FORMAT)
    STRIP_WORDS: tl.constexpr = COLUMNS // WIDTH * block_words(FORMAT)
    member, token, last = (
        tl.arange(0, TILE_ROWS),
        tl.arange(0, 16)[None, :],
        (ROWS - first - 1) // 16,
    )
    by_strip = strips + tl.minimum(tl.arange(0, TILE_ROWS // 16), last) * STRIP_WORDS
    by_row = strips + tl.minimum(member // 16, last) * STRIP_WORDS
    inputs += token * WIDTH + tl.arange(0, WIDTH)[:, None]
    total = tl.zeros((TILE_ROWS, 16), tl.float32)
    start, end = COLUMNS // STEP * split // splits, COLUMNS // STEP * (split + 1) // splits
    for step in tl.range(start, end, num_stages=3):
        for part in tl.static_range(STEP // WIDTH):
            index = step * (STEP // WIDTH) + part
            at, x = index * block_words(FORMAT), tl.load(inputs + index * 16 * WIDTH)
            across = (by_row + at)[None, :], 0, member[None, :] % 16, strips
            down = (by_row + at)[:, None], 0, member[:, None] % 16, strips
            weights = _weights(by_strip + at, across, FORMAT, x.dtype)
            total += _factor(down, FORMAT) * tl.dot(weights, x)
    row = first + member[:, None]
    tl.store(parts + (token * splits + split) * ROWS + row, total, (token < tokens) & (row < ROWS))


@triton.jit
def _add_splits(
    parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, row = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32) if bias is None else tl.load(bias + row, row < ROWS)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + (token * SPLITS + split) * ROWS + row, row < ROWS)
    tl.store(out + token * OUT_STRIDE + row, total, row < ROWS)


def multiply(
    matrices: Sequence[Matrix], bias: torch.Tensor | None, x: torch.Tensor, out: torch.Tensor
) -> None:
    firsts = itertools.accumulate((matrix.shape.rows for matrix in matrices), initial=0)
    for matrix, first in zip(matrices, firsts, strict=False):
        _multiply(matrix, None if bias is None else bias[first:], x, out[:, first:])


def _multiply(
    matrix: Matrix, bias: torch.Tensor | None, x: torch.Tensor, out: torch.Tensor
) -> None:
    (tokens, columns), rows, block = x.shape, matrix.shape.rows, matrix.shape.format
    tile_rows, programs = _TILINGS.get(block.name, _OTHER_TILING)
    tiles, step = triton.cdiv(rows, tile_rows), max(_STEP_COLUMNS, block.columns)
    splits = max(1, min(programs // tiles, columns // step // 4, 16))
    inputs = x.new_empty(MOST_TOKENS * columns, dtype=operand_dtype(matrix.shape))
    parts = x.new_empty(tokens, splits, rows)
    _prepare_inputs[(len(inputs) // 512,)](x, inputs, tokens, columns, block.columns, 512)
    _multiply_splits[tiles, splits](
        matrix.data, inputs, parts, tokens, rows, columns, block.name, tile_rows, step
    )
    _add_splits[triton.cdiv(rows, 512), tokens](parts, bias, out, out.stride(0), rows, splits, 512)
