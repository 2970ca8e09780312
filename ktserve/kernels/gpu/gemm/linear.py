"""out[t] = matrix . x[t] + bias, straight from quantised blocks; and look-ups of rows."""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.gemm import tiles, w4a16
from ktserve.kernels.gpu.gemm.strips import strip_product, strip_warps
from ktserve.kernels.gpu.quant.codebooks import codebooks_on
from ktserve.kernels.gpu.quant.formats import strip_at, weight_tile
from ktserve.kernels.matrices import STRIP_ROWS, Matrix

# Up to this many tokens each read the weights for themselves, mostly from the L2 cache.
_MOST_STRIP_TOKENS = 8
# Reading this much takes about as long as the two more launches that W4A16 needs.
_W4A16_START_BYTES = 8 << 20
# Past this, one program for each strip is too few to keep memory busy.
_LONG_ROW = 12288


@triton.jit
def _write_strip(
    matrix: tl.tensor,
    codebooks: tl.tensor,
    strip: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    sums = strip_product(
        strip_at(matrix, codebooks, strip, COLUMNS, FORMAT), x, COLUMNS, FORMAT, WARPS
    )
    rows = strip * 16 + tl.arange(0, 16)
    if bias is not None:
        sums += tl.load(bias + FIRST + rows, rows < ROWS)
    tl.store(out + FIRST + rows, sums, rows < ROWS)


@triton.jit
def _linear_by_strips(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    codebooks: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    COLUMNS: tl.constexpr,
    A_ROWS: tl.constexpr,
    B_ROWS: tl.constexpr,
    C_ROWS: tl.constexpr,
    A_FORMAT: tl.constexpr,
    B_FORMAT: tl.constexpr,
    C_FORMAT: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Up to three matrices side by side, as a launch costs more than a small product."""
    B_STRIP: tl.constexpr = (A_ROWS + 15) // 16
    C_STRIP: tl.constexpr = B_STRIP + (B_ROWS + 15) // 16
    token, strip = tl.program_id(0), tl.program_id(1)
    x += token * COLUMNS
    out += token * (A_ROWS + B_ROWS + C_ROWS)
    if strip < B_STRIP:
        _write_strip(a, codebooks, strip, x, bias, out, 0, A_ROWS, COLUMNS, A_FORMAT, WARPS)
    elif B_ROWS > 0:
        if strip < C_STRIP:
            _write_strip(
                b,
                codebooks,
                strip - B_STRIP,
                x,
                bias,
                out,
                A_ROWS,
                B_ROWS,
                COLUMNS,
                B_FORMAT,
                WARPS,
            )
        elif C_ROWS > 0:
            FIRST: tl.constexpr = A_ROWS + B_ROWS
            _write_strip(
                c, codebooks, strip - C_STRIP, x, bias, out, FIRST, C_ROWS, COLUMNS, C_FORMAT, WARPS
            )


@triton.jit
def _heads_by_strips(
    matrix: tl.tensor,
    codebooks: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    token, strip = tl.program_id(0), tl.program_id(1)
    x += token * TOKEN_STRIDE + strip * 16 // HEAD_ROWS * HEAD_STRIDE
    out += token * ROWS
    _write_strip(matrix, codebooks, strip, x, None, out, 0, ROWS, COLUMNS, FORMAT, WARPS)


@triton.jit
def _embed(
    table: tl.tensor,
    codebooks: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, first = tl.program_id(0), tl.program_id(1) * WIDTH
    row = tl.load(ids + token)
    strips = strip_at(table, codebooks, row // 16, COLUMNS, FORMAT)
    rows = tl.zeros((1,), tl.int32), row % 16 + tl.arange(0, 1)
    values = weight_tile(strips, rows, COLUMNS, first, FORMAT, WIDTH, tl.float32)
    column = first + tl.arange(0, WIDTH)[None, :]
    tl.store(out + token.to(tl.int64) * COLUMNS + column, values * scale, column < COLUMNS)


def _suits_w4a16(matrices: Sequence[Matrix], tokens: int) -> bool:
    if tokens > w4a16.MOST_TOKENS or not all(w4a16.covers(m.shape) for m in matrices):
        return False
    if tokens > _MOST_STRIP_TOKENS or matrices[0].shape.columns > _LONG_ROW:
        return True
    read_again = (tokens - 1) * sum(matrix.shape.bytes for matrix in matrices)
    return read_again > _W4A16_START_BYTES * len(matrices)


def linear(matrices: Sequence[Matrix], bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    (tokens, columns), codebooks = x.shape, codebooks_on(x.device)
    out = x.new_empty(tokens, sum(matrix.shape.rows for matrix in matrices))
    if _suits_w4a16(matrices, tokens):
        firsts = itertools.accumulate((matrix.shape.rows for matrix in matrices), initial=0)
        for matrix, first in zip(matrices, firsts, strict=False):
            w4a16.multiply(matrix, None if bias is None else bias[first:], x, out[:, first:])
        return out
    if tokens <= _MOST_STRIP_TOKENS and len(matrices) <= 3:
        three = [*matrices, matrices[0], matrices[0]][:3]
        rows = [*(matrix.shape.rows for matrix in matrices), 0, 0][:3]
        strips = sum(triton.cdiv(count, STRIP_ROWS) for count in rows)
        warps = strip_warps(matrices[0].shape)
        _linear_by_strips[tokens, strips](
            *(matrix.data for matrix in three),
            *(codebooks, x, bias, out, columns, *rows),
            *(matrix.shape.format.name for matrix in three),
            warps,
            num_warps=warps,
        )
        return out
    tiles.multiply(matrices, bias, x, out)
    return out


def linear_by_heads(matrix: Matrix, x: torch.Tensor, out: torch.Tensor) -> None:
    """`matrix` is one matrix of whole strips for each head. Both tensors are [tokens, heads, n]."""
    (tokens, _, rows), shape, codebooks = out.shape, matrix.shape, codebooks_on(x.device)
    if tokens <= _MOST_STRIP_TOKENS:
        warps = strip_warps(shape)
        _heads_by_strips[tokens, shape.rows // STRIP_ROWS](
            *(matrix.data, codebooks, x, out, *x.stride()[:2], rows),
            *(shape.rows, shape.columns, shape.format.name, warps),
            num_warps=warps,
        )
    else:
        tiles.multiply_heads(matrix, x, out)


def embed(table: Matrix, ids: torch.Tensor, scale: float) -> torch.Tensor:
    columns, width = table.shape.columns, 512
    out = torch.empty(len(ids), columns, dtype=torch.float32, device=ids.device)
    grid = (len(ids), triton.cdiv(columns, width))
    _embed[grid](
        table.data,
        codebooks_on(ids.device),
        ids,
        out,
        float(scale),
        columns,
        table.shape.format.name,
        width,
    )
    return out
