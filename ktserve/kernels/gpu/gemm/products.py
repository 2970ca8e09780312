"""The inner loop of linears and experts with many tokens."""

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.quant.formats import (
    weight_tile,
)
from ktserve.kernels.matrices import MatrixShape

# A tile product covers this many rows of a matrix.
TILE_ROWS = 128


def operand_dtype(shape: MatrixShape) -> torch.dtype:
    """What tensor cores multiply in. F16 and F32 weights would lose bits as bfloat16."""
    exact = shape.format.name in ("F16", "F32") or triton.knobs.runtime.interpret
    return torch.float32 if exact else torch.bfloat16


def tile_options(tokens: float, dtype: torch.dtype) -> dict[str, int]:
    """For products with about this many tokens. Each choice is one more kernel to compile."""
    if dtype == torch.float32:
        return {"TOKENS": 32, "num_warps": 8, "num_stages": 4}
    width = 128 if tokens > 128 else 64
    return {"TOKENS": width, "num_warps": width // 16, "num_stages": 3}


@triton.jit
def tile_product(
    matrix: tl.tuple,
    rows_left: tl.tensor,
    x: tl.tensor,
    x_rows: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """out[r][t] = sum over c of matrix[r][c] * x[x_rows[t]][c], on tensor cores.

    Rows past the matrix's last strip repeat that strip.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    WIDTH: tl.constexpr = 32 if tl.float32 == DTYPE else 64
    rows = tl.minimum(tl.arange(0, ROWS) // 16, (rows_left - 1) // 16), tl.arange(0, ROWS) % 16
    span = tl.arange(0, WIDTH)[:, None]
    inputs = x + x_rows.to(tl.int64)[None, :] * columns + span
    sums = tl.zeros((ROWS, x_rows.shape[0]), tl.float32)
    for first in range(0, columns, WIDTH):
        weights = weight_tile(matrix, rows, columns, first, FORMAT, WIDTH, DTYPE)
        sums = tl.dot(weights, tl.load(inputs + first, first + span < columns, other=0.0), sums)
    return sums
