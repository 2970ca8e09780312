"""The inner loop of linears and experts with many tokens, and the form of its inputs."""

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.gemm import int8
from ktserve.kernels.gpu.gemm.operands import (
    in_operand_order,
    in_row_order,
    is_hopper,
    load_places,
    operand,
    padded,
)
from ktserve.kernels.gpu.gemm.tilings import Tiling, is_exact
from ktserve.kernels.gpu.quant.fields import as_float
from ktserve.kernels.gpu.quant.formats import weight_tile
from ktserve.kernels.matrices import MatrixShape, round_up

_ROUNDED = torch.float32 if triton.knobs.runtime.interpret else torch.bfloat16


def operand_dtype(shape: MatrixShape) -> torch.dtype:
    """What tensor cores multiply in."""
    return torch.float32 if is_exact(shape) else _ROUNDED


@triton.jit
def store_inputs(
    values: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    ORDER: tl.constexpr,
) -> None:
    """`values` is [rows, some columns from `first`], and zero past the last column."""
    if tl.int8 == out.dtype.element_ty:
        int8.store_bytes(values, out, rows, real, first, columns)
    else:
        column, width = first + tl.arange(0, values.shape[1])[None, :], padded(columns, ORDER)
        rounded = in_operand_order(values.to(out.dtype.element_ty), ORDER)
        tl.store(out + rows * width + column, rounded, real & (column < width))


@triton.jit(do_not_specialize=["tokens"])
def _prepare_inputs(
    x: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    ORDER: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    first = tl.program_id(1) * BLOCK
    column = first + tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + token * columns + column, (token < tokens) & (column < columns), other=0.0)
    store_inputs(values, out, token, token < tokens, first, columns, ORDER)


def empty_inputs(count: int, columns: int, tiling: Tiling, device: torch.device) -> torch.Tensor:
    width, dtype = round_up(columns, tiling.order or 1), _ROUNDED
    if tiling.is_int8:
        width, dtype = int8.row_bytes(width), torch.int8
    return torch.empty(
        count, width, dtype=torch.float32 if tiling.is_exact else dtype, device=device
    )


def prepare_inputs(x: torch.Tensor, tiling: Tiling) -> torch.Tensor:
    """Rounded, in operand order and padded with zeros, unless the tiling is exact."""
    (count, columns), x = x.shape, x.contiguous()
    if tiling.is_exact:
        return x
    out = empty_inputs(count, columns, tiling, x.device)
    _prepare_inputs[-(-count // 16), -(-columns // 256)](
        x, out, count, columns, tiling.order, 16, 256
    )
    return out


@triton.jit
def finish_dots() -> None:
    """Ends each turn of a pipelined loop whose dots have a left operand computed in registers.

    On Hopper, Triton 3.6 lets the next turn overwrite those while the tensor cores still read them.
    """
    if is_hopper():
        tl.inline_asm_elementwise(
            "wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, False, 1
        )


@triton.jit
def _weights(
    matrix: tl.tuple,
    strips: tl.tensor,
    places: tl.tuple,
    columns: tl.tensor,
    first: tl.tensor,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = TILING.rows
    WIDTH: tl.constexpr = TILING.width
    if not TILING.is_exact:
        tile = operand(matrix, strips, places, columns, first, FORMAT, WIDTH, DTYPE)
    elif FORMAT == "F32":
        # Its strips are plain [column][row] arrays.
        at = 16 * first + tl.arange(0, 16 * WIDTH)[None, :]
        words = tl.load(matrix[0] + (strips[:, None] * 16 * columns + at), at < 16 * columns, 0)
        by_column = tl.reshape(as_float(words), (ROWS // 16, WIDTH, 16))
        tile = tl.reshape(tl.permute(by_column, (0, 2, 1)), (ROWS, WIDTH))
    else:
        by_row = tl.reshape(tl.broadcast_to(strips[:, None], (ROWS // 16, 16)), (ROWS,))
        rows = by_row, tl.arange(0, ROWS) % 16
        tile = weight_tile(matrix, rows, columns, first, FORMAT, WIDTH, DTYPE)
    return tile


@triton.jit
def _float_products(
    matrices: tl.tuple,
    strips: tl.tensor,
    x: tl.tensor,
    x_rows: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
    SECOND_FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tuple:
    DTYPE: tl.constexpr = x.dtype.element_ty
    ROWS: tl.constexpr = TILING.rows
    WIDTH: tl.constexpr = TILING.width
    ORDER: tl.constexpr = 0 if TILING.is_exact else WIDTH
    # TF32 cuts operands to 10 bits. F32 is mostly for routers, whose choices that would tip.
    PRECISION: tl.constexpr = "tf32x3" if FORMAT == "F32" else "tf32"
    span = tl.arange(0, WIDTH)[:, None]
    inputs = x + x_rows.to(tl.int64)[None, :] * padded(columns, ORDER) + span
    sums = tl.zeros((ROWS, x_rows.shape[0]), tl.float32)
    second_sums, places = sums, load_places(matrices[0], FORMAT, WIDTH)
    if SECOND_FORMAT is not None:
        second_places = load_places(matrices[1], SECOND_FORMAT, WIDTH)
    # Or ptxas makes every dot wait for the one before.
    tl.assume(columns > 0)
    for first in range(0, columns, WIDTH):
        if ORDER:
            values = tl.load(inputs + first)
        else:
            values = tl.load(inputs + first, first + span < columns, other=0.0)
        weights = _weights(matrices[0], strips, places, columns, first, FORMAT, TILING, DTYPE)
        sums = tl.dot(weights, values, sums, PRECISION)
        if SECOND_FORMAT is not None:
            weights = _weights(
                matrices[1], strips, second_places, columns, first, SECOND_FORMAT, TILING, DTYPE
            )
            second_sums = tl.dot(weights, values, second_sums, PRECISION)
        finish_dots()
    if ORDER:
        sums, second_sums = in_row_order(sums), in_row_order(second_sums)
    return sums, second_sums


@triton.jit
def tile_products(
    matrices: tl.tuple,
    rows_left: tl.tensor,
    x: tl.tensor,
    x_rows: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
    SECOND_FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tuple:
    """out[r][t] = sum over c of matrix[r][c] * x[x_rows[t]][c], for one matrix or two.

    `x` is from prepare_inputs. Rows past the matrix's last strip repeat that strip.
    """
    ROWS: tl.constexpr = TILING.rows
    strips = tl.minimum(tl.arange(0, ROWS // 16), (rows_left - 1) // 16)
    if TILING.is_int8:
        sums = int8.byte_products(matrices, strips, x, x_rows, columns, FORMAT, SECOND_FORMAT)
    else:
        sums = _float_products(matrices, strips, x, x_rows, columns, FORMAT, SECOND_FORMAT, TILING)
    return sums
