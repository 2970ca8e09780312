"""Linears of many tokens, on tensor cores."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.gemm.products import TILE_ROWS, operand_dtype, tile_options, tile_product
from ktserve.kernels.gpu.quant.codebooks import codebooks_on
from ktserve.kernels.gpu.quant.formats import strip_at
from ktserve.kernels.matrices import Matrix


@triton.jit(do_not_specialize=["tokens"])
def _linear_by_tiles(
    matrix: tl.tensor,
    codebooks: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    out_stride: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    first = tl.program_id(0) * ROWS
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    strips = strip_at(matrix, codebooks, first // 16, columns, FORMAT)
    sums = tile_product(
        strips, rows - first, x, tl.minimum(token, tokens - 1), columns, FORMAT, ROWS
    )
    row = first + tl.arange(0, ROWS)[:, None]
    if bias is not None:
        sums += tl.load(bias + row, row < rows)
    targets = out + token.to(tl.int64)[None, :] * out_stride + row
    tl.store(targets, sums, (row < rows) & (token[None, :] < tokens))


@triton.jit(do_not_specialize=["tokens"])
def _heads_by_tiles(
    matrix: tl.tensor,
    codebooks: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    HEAD_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    first, head = tl.program_id(0) * ROWS, tl.program_id(2)
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    vectors = tl.minimum(token, tokens - 1) * tl.num_programs(2) + head
    strips = strip_at(matrix, codebooks, (head * HEAD_ROWS + first) // 16, COLUMNS, FORMAT)
    sums = tile_product(strips, HEAD_ROWS - first, x, vectors, COLUMNS, FORMAT, ROWS)
    row = first + tl.arange(0, ROWS)[:, None]
    targets = out + vectors.to(tl.int64)[None, :] * HEAD_ROWS + row
    tl.store(targets, sums, (row < HEAD_ROWS) & (token[None, :] < tokens))


def multiply(
    matrices: Sequence[Matrix], bias: torch.Tensor | None, x: torch.Tensor, out: torch.Tensor
) -> None:
    (tokens, columns), codebooks = x.shape, codebooks_on(x.device)
    first = 0
    inputs = {dtype: x.to(dtype) for dtype in {operand_dtype(m.shape) for m in matrices}}
    for matrix in matrices:
        shape, dtype = matrix.shape, operand_dtype(matrix.shape)
        options = tile_options(tokens, dtype)
        grid = (triton.cdiv(shape.rows, TILE_ROWS), triton.cdiv(tokens, options["TOKENS"]))
        _linear_by_tiles[grid](
            *(matrix.data, codebooks, inputs[dtype]),
            *(None if bias is None else bias[first:], out[:, first:]),
            *(tokens, shape.rows, columns, out.shape[1], shape.format.name, TILE_ROWS),
            **options,
        )
        first += shape.rows


def multiply_heads(matrix: Matrix, x: torch.Tensor, out: torch.Tensor) -> None:
    (tokens, heads, rows), shape, codebooks = out.shape, matrix.shape, codebooks_on(x.device)
    options = tile_options(tokens, operand_dtype(shape))
    _heads_by_tiles[triton.cdiv(rows, TILE_ROWS), triton.cdiv(tokens, options["TOKENS"]), heads](
        *(matrix.data, codebooks, x.to(operand_dtype(shape)).contiguous(), out, tokens),
        *(rows, shape.columns, shape.format.name, TILE_ROWS),
        **options,
    )
