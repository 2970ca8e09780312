"""Linears of many tokens, on tensor cores.

Tiles unpack each weight again for every few tokens. Hopper multiplies faster than that can feed it,
so there a long prompt's matrices are expanded once, a piece at a time, and left to cuBLAS.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.gemm.operands import in_operand_order, padded
from ktserve.kernels.gpu.gemm.products import prepare_inputs, tile_products
from ktserve.kernels.gpu.gemm.tilings import Tiling, has_warpgroups, is_exact, linear_tiling
from ktserve.kernels.gpu.quant.codebooks import codebooks_on
from ktserve.kernels.gpu.quant.formats import strip_at, weight_tile
from ktserve.kernels.matrices import STRIP_ROWS, Matrix
from ktserve.kernels.sizes import UNPACKED_BYTES_PER_TOKEN

_FEWEST_EXPANDED_TOKENS = 1024
_FEWEST_EXPANDED_ROWS = 256
_MATRICES_A_LAUNCH = 3


@triton.jit(do_not_specialize=["tokens"])
def _linear_by_tiles(
    matrices: tl.tuple,
    heights: tl.tuple,
    codebooks: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    out_stride: tl.tensor,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Matrices of one format side by side. Their count is fixed, so some may have no rows."""
    ROWS: tl.constexpr = TILING.rows
    TOKENS: tl.constexpr = TILING.tokens
    matrix, rows = matrices[0], heights[0]
    first, before = tl.program_id(0) * ROWS, 0
    for n in tl.static_range(1, len(matrices)):
        is_later = first >= rows
        first -= tl.where(is_later, tl.cdiv(rows, ROWS) * ROWS, 0)
        before += tl.where(is_later, rows, 0)
        matrix, rows = tl.where(is_later, matrices[n], matrix), tl.where(is_later, heights[n], rows)
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    strips = strip_at(matrix, codebooks, first // 16, columns, FORMAT)
    sums, _ = tile_products(
        (strips,), rows - first, x, tl.minimum(token, tokens - 1), columns, FORMAT, None, TILING
    )
    row = first + tl.arange(0, ROWS)[:, None]
    if bias is not None:
        sums += tl.load(bias + before + row, row < rows)
    targets = out + token.to(tl.int64)[None, :] * out_stride + before + row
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


def multiply_tiled(
    matrices: Sequence[Matrix],
    bias: torch.Tensor | None,
    x: torch.Tensor,
    out: torch.Tensor,
    tiling: Tiling,
) -> None:
    """For a few matrices of one format, and prepared inputs."""
    shape, spare = matrices[0].shape, _MATRICES_A_LAUNCH - len(matrices)
    heights = (*(matrix.shape.rows for matrix in matrices), *[0] * spare)
    grid = sum(-(-rows // tiling.rows) for rows in heights), -(-len(x) // tiling.tokens)
    _linear_by_tiles[grid](
        *(tuple(matrix.data for matrix in [*matrices, *[matrices[0]] * spare]), heights),
        *(codebooks_on(x.device), x, bias, out, len(x), shape.columns, out.stride(0)),
        *(shape.format.name, tiling),
        **tiling.options,
    )


def _launches(matrices: Sequence[Matrix], may_expand: bool) -> Iterator[tuple[list[Matrix], bool]]:
    """Runs of matrices that go together, and whether each is a single one to expand."""

    def kind(matrix: Matrix) -> tuple[str, bool]:
        suits = matrix.shape.rows >= _FEWEST_EXPANDED_ROWS and not is_exact(matrix.shape)
        return matrix.shape.format.name, may_expand and suits

    for (_, expands), alike in itertools.groupby(matrices, kind):
        while run := list(itertools.islice(alike, 1 if expands else _MATRICES_A_LAUNCH)):
            yield run, expands


def multiply(
    matrices: Sequence[Matrix], bias: torch.Tensor | None, x: torch.Tensor, out: torch.Tensor
) -> None:
    """`out` may be some columns of a wider tensor."""
    inputs: dict[Tiling, torch.Tensor] = {}
    first, may_expand = 0, len(x) >= _FEWEST_EXPANDED_TOKENS and has_warpgroups(x.device)
    for run, expands in _launches(matrices, may_expand):
        tiling = linear_tiling(run[0].shape, x.device)
        if tiling not in inputs:
            inputs[tiling] = prepare_inputs(x, tiling)
        own = slice(first, first := first + sum(matrix.shape.rows for matrix in run))
        own_bias, own_out = None if bias is None else bias[own], out[:, own]
        if not expands:
            multiply_tiled(run, own_bias, inputs[tiling], own_out, tiling)
            continue
        _multiply_expanded(run[0], inputs[tiling], tiling.order, own_out)
        if own_bias is not None:
            own_out += own_bias


def multiply_heads(matrix: Matrix, x: torch.Tensor, out: torch.Tensor) -> None:
    (tokens, heads, rows), shape = out.shape, matrix.shape
    tiling = linear_tiling(shape, x.device)
    _heads_by_tiles[-(-rows // tiling.rows), -(-tokens // tiling.tokens), heads](
        *(matrix.data, codebooks_on(x.device), prepare_inputs(x.flatten(0, 1), tiling), out),
        *(tokens, rows, shape.columns, shape.format.name, tiling),
        **tiling.options,
    )
