"""out[t] = matrix . x[t] + bias, straight from quantised blocks; and look-ups of rows."""

import itertools
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.gemm import fragment_linear, fragments, strips, tiles, w4a16
from ktserve.kernels.gpu.quant.codebooks import codebooks_on
from ktserve.kernels.gpu.quant.formats import strip_at, weight_tile
from ktserve.kernels.matrices import Matrix
from ktserve.kernels.sizes import MOST_CAPTURED_TOKENS

_MOST_STRIP_TOKENS = 8
# Strips read the weights again for each token. This much takes as long as another kernel's start.
_FRAGMENTS_START_BYTES = 8 << 20
_TILES_START_BYTES = 192 << 20
# Past this, one program for each strip is too few to keep memory busy.
_LONG_ROW = 12288

# `out` may be some columns of a wider tensor.
Multiply = Callable[[Sequence[Matrix], torch.Tensor | None, torch.Tensor, torch.Tensor], None]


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


def _fastest(matrices: Sequence[Matrix], tokens: int) -> Multiply:
    """For matrices of which fragments cover all or none."""
    shapes = [matrix.shape for matrix in matrices]
    read_again = (tokens - 1) * sum(shape.bytes for shape in shapes)
    if not fragments.covers(shapes[0]):
        is_few = tokens <= _MOST_STRIP_TOKENS or read_again < _TILES_START_BYTES
        return strips.multiply if is_few else tiles.multiply
    is_large = shapes[0].columns > _LONG_ROW or read_again > _FRAGMENTS_START_BYTES * len(shapes)
    if is_large and tokens <= w4a16.MOST_TOKENS and all(map(w4a16.covers, shapes)):
        return w4a16.multiply
    return fragment_linear.multiply if read_again > _FRAGMENTS_START_BYTES else strips.multiply


def linear(matrices: Sequence[Matrix], bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    tokens, end = len(x), 0
    out = x.new_empty(tokens, sum(matrix.shape.rows for matrix in matrices))
    if tokens > MOST_CAPTURED_TOKENS:
        tiles.multiply(matrices, bias, x, out)
        return out
    for _, alike in itertools.groupby(matrices, lambda m: tokens == 1 or fragments.covers(m.shape)):
        run = list(alike)
        own = slice(end, end := end + sum(matrix.shape.rows for matrix in run))
        _fastest(run, tokens)(run, None if bias is None else bias[own], x, out[:, own])
    return out


def linear_by_heads(matrix: Matrix, x: torch.Tensor, out: torch.Tensor) -> None:
    """`matrix` is one matrix of whole strips for each head. Both tensors are [tokens, heads, n]."""
    (strips if len(x) <= _MOST_STRIP_TOKENS else tiles).multiply_heads(matrix, x, out)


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
