"""Products of one token and one strip of 16 rows, in float32 and at the rate of memory."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.gemm.side_by_side import Layout, find_tile
from ktserve.kernels.gpu.launch import StartsEarly, await_inputs, once_awaited
from ktserve.kernels.gpu.quant.codebooks import codebooks_on
from ktserve.kernels.gpu.quant.fields import INTERPRETED, as_float
from ktserve.kernels.gpu.quant.formats import (
    fp8_value,
    group_columns,
    is_float,
    is_fp8,
    strip_at,
    unpack,
    unpack_pair,
)
from ktserve.kernels.matrices import STRIP_ROWS, Matrix, MatrixShape

# With more strips than this, programs hide each other's waits, and registers are what is short.
_MOST_EARLY_STRIPS = 1024
# About as many as a large GPU runs at once. A thread with more of a row to itself wastes less.
_WARPS_AT_ONCE = 3072


def strip_warps(shape: MatrixShape, strips: int = 1) -> int:
    """Enough to have the loads of a whole strip in flight at once, unless strips are many."""
    groups = shape.columns // (8 if is_float(shape.format.name) else 32)
    enough = max(4, triton.next_power_of_2(-(-_WARPS_AT_ONCE // strips)))
    warps = max(2, min(16, enough, triton.next_power_of_2(groups) // 8))
    # With a strip for every multiprocessor, warps that idle in the last turn are time lost.
    half_idle = 0 < groups % (8 * warps) <= 4 * warps
    return warps // 2 if half_idle and warps > 2 and strips >= 128 else warps


@triton.jit
def _load_pair(x: tl.tensor, pair: tl.tensor) -> tl.tuple:
    both = tl.load(x.to(tl.pointer_type(tl.int64)) + pair)
    low, high = both.to(tl.int32), (both >> 32).to(tl.int32)
    return as_float(low), as_float(high)


@triton.jit
def _load_four(x: tl.tensor, word: tl.tensor) -> tl.tuple:
    """In one load, or the L1 cache would set the pace. Triton's own would change threads."""
    if INTERPRETED:
        four = _load_pair(x, 2 * word) + _load_pair(x, 2 * word + 1)
    else:
        four = tl.inline_asm_elementwise(
            "ld.global.v4.f32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,l",
            [x.to(tl.int64) + 16 * word],
            (tl.float32, tl.float32, tl.float32, tl.float32),
            is_pure=True,
            pack=1,
        )
    return four


@triton.jit
def load_group(
    matrix: tl.tuple, rows: tl.tuple, group: tl.tensor, COLUMNS: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tuple:
    """Its unpacked words, or a float format's pair. Past the last group it repeats that one."""
    group = tl.minimum(group, COLUMNS // group_columns(FORMAT) - 1)
    if is_float(FORMAT):
        words = unpack_pair(matrix, rows, COLUMNS, group, FORMAT)
    else:
        words = ()
        for w in tl.static_range(group_columns(FORMAT) // 4):
            words += (unpack(matrix, rows, COLUMNS, group, w, FORMAT),)
    return words


@triton.jit
def _load_inputs(
    x: tl.tensor, group: tl.tensor, COLUMNS: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tuple:
    WORDS: tl.constexpr = group_columns(FORMAT) // 4
    group = tl.minimum(group, COLUMNS // group_columns(FORMAT) - 1)
    if is_float(FORMAT):
        inputs = _load_pair(x, group)
    else:
        inputs = ()
        for w in tl.static_range(WORDS):
            inputs += (_load_four(x, group * WORDS + w),)
    return inputs


@triton.jit
def _group_product(words: tl.tuple, inputs: tl.tuple, FORMAT: tl.constexpr) -> tl.tensor:
    if is_float(FORMAT):
        product = words[0] * inputs[0] + words[1] * inputs[1]
    else:
        _, scale, offset = words[0]
        dot, total = tl.zeros_like(scale), tl.zeros_like(inputs[0][0])
        for w in tl.static_range(len(words)):
            codes = words[w][0]
            x0, x1, x2, x3 = inputs[w]
            if is_fp8(FORMAT):
                dot += fp8_value(codes, 0) * x0 + fp8_value(codes, 1) * x1
                dot += fp8_value(codes, 2) * x2 + fp8_value(codes, 3) * x3
            else:
                # An integer under 2^24, read as a float, is itself times 2^-149. So codes are
                # used where they lie in their word, and the inputs are scaled to make up.
                dot += as_float(codes & 0xFF) * (x0 * 2.0**96)
                dot += as_float(codes & 0xFF00) * (x1 * 2.0**88)
                dot += as_float(codes & 0xFF0000) * (x2 * 2.0**80)
                dot += as_float((codes >> 8) & 0xFF0000) * (x3 * 2.0**80)
                total += (x0 + x1) + (x2 + x3)
        product = dot * (1.0 if is_fp8(FORMAT) else 2.0**53) * scale - offset * total
    return product


@triton.jit
def add_parts(parts: tl.tensor) -> tl.tensor:
    """Sums the last axis. tl.sum gives every warp every sum, and takes several times as long."""
    ROWS: tl.constexpr = parts.shape[0]
    TOKENS: tl.constexpr = parts.shape[1]
    if parts.shape[2] == 1:
        total = tl.reshape(parts, (ROWS, TOKENS))
    else:
        even, odd = tl.split(tl.reshape(parts, (ROWS, TOKENS, parts.shape[2] // 2, 2)))
        total = add_parts(even + odd)
    return total


@triton.jit
def strip_products(
    matrices: tl.tuple,
    xs: tl.tuple,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    WARPS: tl.constexpr,
    EARLY: tl.constexpr = True,
) -> tl.tuple:
    """out[r] = sum over c of strip[r][c] * x[c], for each strip and then each of `xs`.

    If EARLY, weights load while it awaits the inputs. A thread takes four rows of one group, so it
    loads 16 bytes at a time and reuses each input.
    """
    GROUPS: tl.constexpr = COLUMNS // group_columns(FORMAT)
    SPAN: tl.constexpr = 8 * WARPS
    MOST: tl.constexpr = 4 if is_float(FORMAT) else 32 // group_columns(FORMAT)
    AT_ONCE: tl.constexpr = min(MOST, (GROUPS + SPAN - 1) // SPAN)
    rows = 0, tl.arange(0, 16)[None, :]
    sums: tl.tuple = ()
    for _ in tl.static_range(len(matrices) * len(xs)):
        sums += (tl.zeros((SPAN, 16), tl.float32),)
    if not EARLY:
        await_inputs()
    for first in tl.range(0, GROUPS, AT_ONCE * SPAN, num_stages=1):
        group = first + tl.arange(0, SPAN)[:, None]
        words: tl.tuple = ()
        inputs: tl.tuple = ()
        more: tl.tuple = ()
        for m in tl.static_range(len(matrices)):
            for n in tl.static_range(AT_ONCE):
                words += (load_group(matrices[m], rows, group + n * SPAN, COLUMNS, FORMAT),)
        if EARLY:
            # Without it the assembler saves registers by waiting for each load in turn.
            tl.debug_barrier()
            await_inputs()
        for t in tl.static_range(len(xs)):
            ready = once_awaited(xs[t])
            for n in tl.static_range(AT_ONCE):
                inputs += (_load_inputs(ready, group + n * SPAN, COLUMNS, FORMAT),)
        for m in tl.static_range(len(matrices)):
            for t in tl.static_range(len(xs)):
                total = sums[m * len(xs) + t]
                for n in tl.static_range(AT_ONCE):
                    product = _group_product(
                        words[m * AT_ONCE + n], inputs[t * AT_ONCE + n], FORMAT
                    )
                    total += tl.where(group + n * SPAN < GROUPS, product, 0.0)
                more += (total,)
        sums = more
    totals: tl.tuple = ()
    for n in tl.static_range(len(sums)):
        by_warp = tl.sum(tl.reshape(sums[n], (WARPS, 8, 16, 1)), axis=1)
        totals += (tl.reshape(add_parts(tl.permute(by_warp, (1, 2, 0))), (16,)),)
    return totals


@StartsEarly
@triton.jit(do_not_specialize=["tokens"])
def _linear_by_strips(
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
    WARPS: tl.constexpr,
    EARLY: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token, row = tl.program_id(0) * TOKENS, tl.arange(0, 16)
    xs: tl.tuple = ()
    for t in tl.static_range(TOKENS):
        xs += (x + tl.minimum(token + t, tokens - 1) * COLUMNS,)
    address, kind, height, first, column = find_tile(matrices, tl.program_id(1), HEIGHTS, KINDS, 16)
    for n in tl.static_range(len(FORMATS)):
        if kind == n:
            strip = strip_at(address, codebooks, first // 16, COLUMNS, tl.constexpr(FORMATS[n]))
            sums = strip_products((strip,), xs, COLUMNS, tl.constexpr(FORMATS[n]), WARPS, EARLY)
            for t in tl.static_range(TOKENS):
                total, inside = sums[t], first + row < height
                if bias is not None:
                    total += tl.load(bias + column + row, inside)
                if token + t < tokens:
                    tl.store(out + (token + t) * OUT_STRIDE + column + row, total, inside)


@StartsEarly
@triton.jit
def _heads_by_strips(
    matrix: tl.tensor,
    codebooks: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    token, strip = tl.program_id(0), tl.program_id(1)
    x += token * TOKEN_STRIDE + strip * 16 // HEAD_ROWS * HEAD_STRIDE
    weights = strip_at(matrix, codebooks, strip, COLUMNS, FORMAT)
    sums = strip_products((weights,), (x,), COLUMNS, FORMAT, WARPS)[0]
    tl.store(out + (token * tl.num_programs(1) + strip) * 16 + tl.arange(0, 16), sums)


def multiply(
    matrices: Sequence[Matrix], bias: torch.Tensor | None, x: torch.Tensor, out: torch.Tensor
) -> None:
    """A program takes one token, or eight of many. It reads the weights mostly from L2."""
    layout, shape = Layout.of(matrices), matrices[0].shape
    strips = layout.tiles(STRIP_ROWS)
    warps = strip_warps(shape, strips)
    together = 8 if len(x) > 16 and all(map(is_float, layout.formats)) else 1
    _linear_by_strips[-(-len(x) // together), strips](
        *(tuple(matrix.data for matrix in matrices), codebooks_on(x.device), x, bias, out),
        *(len(x), out.stride(0), x.shape[1], *layout),
        *(warps, strips <= _MOST_EARLY_STRIPS, together),
        num_warps=warps,
    )


def multiply_heads(matrix: Matrix, x: torch.Tensor, out: torch.Tensor) -> None:
    shape, warps = matrix.shape, strip_warps(matrix.shape)
    _heads_by_strips[len(x), shape.rows // STRIP_ROWS](
        *(matrix.data, codebooks_on(x.device), x, out, *x.stride()[:2], out.shape[2]),
        *(shape.columns, shape.format.name, warps),
        num_warps=warps,
    )
