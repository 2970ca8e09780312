"""Linears of many tokens, on tensor cores.

Tiles unpack each weight again for every few tokens. Hopper multiplies faster than that can feed it,
so there a long prompt's matrices are expanded once, a piece at a time, and left to cuBLAS.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.gemm.operands import in_operand_order, padded
from ktserve.kernels.gpu.gemm.products import prepare_inputs, tile_products
from ktserve.kernels.gpu.gemm.tilings import has_warpgroups, linear_tiling
from ktserve.kernels.gpu.quant.codebooks import codebooks_on
from ktserve.kernels.gpu.quant.formats import strip_at, weight_tile
from ktserve.kernels.matrices import STRIP_ROWS, Matrix
from ktserve.kernels.sizes import UNPACKED_BYTES_PER_TOKEN

_FEWEST_EXPANDED_TOKENS = 1024
_FEWEST_EXPANDED_ROWS = 256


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
    TILING: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = TILING.rows
    TOKENS: tl.constexpr = TILING.tokens
    first = tl.program_id(0) * ROWS
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    strips = strip_at(matrix, codebooks, first // 16, columns, FORMAT)
    sums, _ = tile_products(
        (strips,), rows - first, x, tl.minimum(token, tokens - 1), columns, FORMAT, None, TILING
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
    TILING: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = TILING.rows
    TOKENS: tl.constexpr = TILING.tokens
    first, head = tl.program_id(0) * ROWS, tl.program_id(2)
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    vectors = tl.minimum(token, tokens - 1) * tl.num_programs(2) + head
    strips = strip_at(matrix, codebooks, (head * HEAD_ROWS + first) // 16, COLUMNS, FORMAT)
    sums, _ = tile_products((strips,), HEAD_ROWS - first, x, vectors, COLUMNS, FORMAT, None, TILING)
    row = first + tl.arange(0, ROWS)[:, None]
    targets = out + vectors.to(tl.int64)[None, :] * HEAD_ROWS + row
    tl.store(targets, sums, (row < HEAD_ROWS) & (token[None, :] < tokens))


@triton.jit(do_not_specialize=["first_strip"])
def _expand(
    matrix: tl.tensor,
    codebooks: tl.tensor,
    out: tl.tensor,
    first_strip: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
    ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`out` is [whole strips of rows, padded columns], in operand order."""
    first, strip, row = tl.program_id(0) * BLOCK, tl.program_id(1), tl.arange(0, 16)
    strips = strip_at(matrix, codebooks, first_strip + strip, columns, FORMAT)
    tile = weight_tile(strips, (row * 0, row), columns, first, FORMAT, BLOCK, out.dtype.element_ty)
    column, width = first + tl.arange(0, BLOCK)[None, :], padded(columns, ORDER)
    targets = out + (strip * 16 + row[:, None]) * width + column
    tl.store(targets, in_operand_order(tile, ORDER), column < width)


def _multiply_expanded(matrix: Matrix, x: torch.Tensor, order: int, out: torch.Tensor) -> None:
    shape, (tokens, width) = matrix.shape, x.shape
    strips = -(-shape.rows // STRIP_ROWS)
    pieces = -(-strips * STRIP_ROWS * x[0].nbytes // (tokens * UNPACKED_BYTES_PER_TOKEN))
    step = max(1, -(-strips // pieces))
    expanded = x.new_empty(step * STRIP_ROWS, width)
    options = {"out_dtype": out.dtype} if x.dtype != out.dtype else {}
    for first in range(0, strips, step):
        _expand[-(-width // 256), min(step, strips - first)](
            *(matrix.data, codebooks_on(x.device), expanded, first),
            *(shape.columns, shape.format.name, order, 256),
        )
        target = out[:, first * STRIP_ROWS : (first + step) * STRIP_ROWS]
        torch.mm(x, expanded[: target.shape[1]].T, out=target, **options)


def multiply(
    matrices: Sequence[Matrix], bias: torch.Tensor | None, x: torch.Tensor, out: torch.Tensor
) -> None:
    (tokens, columns), device, first = x.shape, x.device, 0
    tilings = [linear_tiling(matrix.shape, device) for matrix in matrices]
    inputs = {tiling: prepare_inputs(x, tiling) for tiling in set(tilings)}
    expands = tokens >= _FEWEST_EXPANDED_TOKENS and has_warpgroups(device)
    for matrix, tiling in zip(matrices, tilings, strict=True):
        rows, format_name = matrix.shape.rows, matrix.shape.format.name
        own = slice(first, first + rows)
        if expands and rows >= _FEWEST_EXPANDED_ROWS and not tiling.is_exact:
            _multiply_expanded(matrix, inputs[tiling], tiling.order, out[:, own])
            if bias is not None:
                out[:, own] += bias[own]
        else:
            _linear_by_tiles[-(-rows // tiling.rows), -(-tokens // tiling.tokens)](
                *(matrix.data, codebooks_on(device), inputs[tiling]),
                *(None if bias is None else bias[own], out[:, own] if first else out),
                *(tokens, rows, columns, out.stride(0), format_name, tiling),
                **tiling.options,
            )
        first += rows


def multiply_heads(matrix: Matrix, x: torch.Tensor, out: torch.Tensor) -> None:
    (tokens, heads, rows), shape = out.shape, matrix.shape
    tiling = linear_tiling(shape, x.device)
    _heads_by_tiles[-(-rows // tiling.rows), -(-tokens // tiling.tokens), heads](
        *(matrix.data, codebooks_on(x.device), prepare_inputs(x.flatten(0, 1), tiling), out),
        *(tokens, rows, shape.columns, shape.format.name, tiling),
        **tiling.options,
    )
