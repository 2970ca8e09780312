"""Linears of a few tokens, on fragments.py's product."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.gemm.fragments import (
    CHUNK,
    fragment_product,
    new_shuffled,
    padded,
    shuffle_row,
    token_of_thread,
)
from ktserve.kernels.gpu.gemm.side_by_side import Layout, find_tile
from ktserve.kernels.gpu.launch import StartsEarly, await_briefly
from ktserve.kernels.gpu.quant.codebooks import codebooks_on
from ktserve.kernels.gpu.quant.formats import strip_at
from ktserve.kernels.matrices import Matrix


@StartsEarly
@triton.jit
def _shuffle(x: tl.tensor, out: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    await_briefly()
    token, first = tl.program_id(0), tl.program_id(1) * BLOCK
    shuffle_row(x + token * COLUMNS, out + token * padded(COLUMNS), first, COLUMNS, BLOCK)


@StartsEarly
@triton.jit(do_not_specialize=["tokens"])
def _linear_by_fragments(
    matrices: tl.tuple,
    codebooks: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHTS: tl.constexpr,
    KINDS: tl.constexpr,
    FORMATS: tl.constexpr,
    TOKENS: tl.constexpr,
    WARPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    first_token = tl.program_id(0) * TOKENS
    inputs: tl.tuple = ()
    for eight in tl.static_range(0, TOKENS, 8):
        loaded = tl.minimum(first_token + eight + token_of_thread(WARPS), tokens - 1)
        inputs += (x + loaded * padded(COLUMNS),)
    token, row = first_token + tl.arange(0, TOKENS)[None, :], tl.arange(0, ROWS)[:, None]
    address, kind, height, first, column = find_tile(
        matrices, tl.program_id(1), HEIGHTS, KINDS, ROWS
    )
    for n in tl.static_range(len(FORMATS)):
        if kind == n:
            strips = strip_at(address, codebooks, first // 16, COLUMNS, tl.constexpr(FORMATS[n]))
            sums = fragment_product(
                strips, height - first, inputs, COLUMNS, tl.constexpr(FORMATS[n]), ROWS, True
            )
            if bias is not None:
                sums += tl.load(bias + column + row, first + row < height)
            targets = out + token * OUT_STRIDE + column + row
            tl.store(targets, sums, (first + row < height) & (token < tokens))


def _tiling(layout: Layout, columns: int, width: int) -> tuple[int, int]:
    """A program's rows and warps. Few rows are spread over more programs, of more warps."""
    tiles, chunks = layout.tiles(32), columns // CHUNK
    if tiles > 256 or chunks < 8:
        return 32, 4
    if tiles >= 128 or width == 32:
        return 32, 8
    return 16, 32 if width == 8 and chunks >= 32 else 8


def multiply(
    matrices: Sequence[Matrix], bias: torch.Tensor | None, x: torch.Tensor, out: torch.Tensor
) -> None:
    (tokens, columns), layout = x.shape, Layout.of(matrices)
    inputs = new_shuffled(x, tokens, columns)
    _shuffle[tokens, -(-columns // 1024)](x, inputs, columns, 1024)
    width = 8 if tokens <= 8 else 16 if tokens <= 16 else 32
    rows, warps = _tiling(layout, columns, width)
    _linear_by_fragments[-(-tokens // width), layout.tiles(rows)](
        *(tuple(matrix.data for matrix in matrices), codebooks_on(x.device), inputs, bias, out),
        *(tokens, out.stride(0), columns, *layout, width, warps, rows),
        num_warps=warps,
    )
