"""Finds and unpacks any format's weights. A `matrix` is pointers to a strip and to codebooks."""

import triton
import triton.language as tl

from ktserve.kernels.gpu.quant.fields import as_float, low_half, word
from ktserve.kernels.gpu.quant.unpackers import i_quant, k_quant, repacked, small_block

# Tables are reached through their module: Triton compares a kernel's globals at every launch.
from ktserve.weights import formats


@triton.constexpr_function
def is_float(name: str) -> bool:
    return formats.FORMATS[name].columns == 1


@triton.constexpr_function
def is_fp8(name: str) -> bool:
    return name[:4] == "FP8_"


@triton.constexpr_function
def _factor_words(name: str) -> int:
    """The size of the rows' factors, with which a strip may begin."""
    return 4 * formats.FORMATS[name].row_factor_bytes


@triton.constexpr_function
def _is_repacked(name: str) -> bool:
    return name in formats.OWN_FORMATS


@triton.constexpr_function
def _is_k_quant(name: str) -> bool:
    return name[-2:] == "_K"


@triton.constexpr_function
def group_columns(name: str) -> int:
    narrow = ("Q2_K", "Q3_K", "Q6_K", "IQ1_M", "IQ2_XS", "IQ2_S", "NVFP4_16")
    return 2 if is_float(name) else 16 if name in narrow else 32


@triton.constexpr_function
def block_columns(name: str) -> int:
    return 2 if is_float(name) else formats.FORMATS[name].columns


@triton.constexpr_function
def block_words(name: str) -> int:
    """The size of one block of a whole strip."""
    return (8 if is_float(name) else 4) * formats.FORMATS[name].bytes


@triton.jit
def strip_at(
    address: tl.tensor,
    codebooks: tl.tensor,
    strip: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tuple:
    """`address` is a matrix's, as a pointer or an integer."""
    words = tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 16)
    words += strip.to(tl.int64) * (columns // block_columns(FORMAT)) * block_words(FORMAT)
    if _factor_words(FORMAT):
        words += strip.to(tl.int64) * _factor_words(FORMAT)
    return words, codebooks


@triton.jit
def _locate(
    matrix: tl.tuple, row: tl.tuple, columns: tl.tensor, group: tl.tensor, FORMAT: tl.constexpr
) -> tl.tuple:
    strip, row_in_strip = row
    blocks = strip * (columns // block_columns(FORMAT))
    blocks += group // (block_columns(FORMAT) // group_columns(FORMAT))
    at = blocks * block_words(FORMAT)
    if _factor_words(FORMAT):
        at += (strip + 1) * _factor_words(FORMAT)
    return matrix[0], at, row_in_strip, matrix[1]


@triton.jit
def _row_factor(
    matrix: tl.tuple, row: tl.tuple, columns: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    strip, row_in_strip = row
    strip_words = columns // block_columns(FORMAT) * block_words(FORMAT) + _factor_words(FORMAT)
    return as_float(tl.load(matrix[0] + (strip * strip_words + row_in_strip)))


@triton.jit
def unpack(
    matrix: tl.tuple,
    row: tl.tuple,
    columns: tl.tensor,
    group: tl.tensor,
    w: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tuple:
    """`row` is a strip, counted from the matrix's pointer, and a row within it."""
    block = _locate(matrix, row, columns, group, FORMAT)
    g = group % (block_columns(FORMAT) // group_columns(FORMAT))
    return unpack_block(matrix, row, columns, block, g, w, FORMAT)


@triton.jit
def unpack_block(
    matrix: tl.tuple,
    row: tl.tuple,
    columns: tl.tensor,
    block: tl.tuple,
    g: tl.tensor,
    w: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tuple:
    """The same for group `g` of a block that has been located."""
    if _is_repacked(FORMAT):
        codes, scale, offset = repacked(block, g, w, FORMAT)
    elif block_columns(FORMAT) <= 64:
        codes, scale, offset = small_block(block, g, w, FORMAT)
    elif _is_k_quant(FORMAT):
        codes, scale, offset = k_quant(block, g, w, FORMAT)
    else:
        codes, scale, offset = i_quant(block, g, w, FORMAT)
    if _factor_words(FORMAT):
        factor = _row_factor(matrix, row, columns, FORMAT)
        scale, offset = scale * factor, offset * factor
    return codes, scale, offset


@triton.jit
def unpack_pair(
    matrix: tl.tuple, row: tl.tuple, columns: tl.tensor, pair: tl.tensor, FORMAT: tl.constexpr
) -> tl.tuple:
    """The even and the odd column of a pair in a float format, as float32."""
    block = _locate(matrix, row, columns, pair, FORMAT)
    both = word(block, 0)
    if FORMAT == "F32":
        even, odd = as_float(both), as_float(word(block, 4))
    elif FORMAT == "F16":
        even, odd = low_half(both), low_half(both >> 16)
    else:
        even, odd = as_float(both << 16), as_float(both & -0x10000)
    return even, odd


@triton.jit
def fp8_value(codes: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """An E4M3 byte's fields, moved into a float's. That needs no FP8 hardware."""
    return as_float((codes << (24 - 8 * BYTE) >> 4) & -0x78100000) * 2.0**120


@triton.jit
def _weight(unpacked: tl.tuple, BYTE: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    codes, scale, offset = unpacked
    if is_fp8(FORMAT):
        value = fp8_value(codes, BYTE)
    else:
        # By way of 2^23 + code, as the conversion instruction is slow.
        value = as_float(((codes >> (8 * BYTE)) & 0xFF) | 0x4B000000) - 8388608.0
    return value * scale - offset


@triton.jit
def weight_tile(
    matrix: tl.tuple,
    rows: tl.tuple,
    columns: tl.tensor,
    first: tl.tensor,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[rows, WIDTH] from column `first`. Past the last column it repeats the last group."""
    GROUP: tl.constexpr = group_columns(FORMAT)
    groups = tl.minimum(first // GROUP + tl.arange(0, WIDTH // GROUP), columns // GROUP - 1)
    # Rows come last while loading, as they do in memory, and so in the shared memory between.
    strips, in_strip = rows
    if is_float(FORMAT):
        row = strips[None, :], in_strip[None, :]
        even, odd = unpack_pair(matrix, row, columns, groups[:, None], FORMAT)
        tile = tl.permute(tl.join(even.to(DTYPE), odd.to(DTYPE)), (1, 0, 2))
    else:
        row = strips[None, None, :], in_strip[None, None, :]
        w = tl.arange(0, GROUP // 4)[None, :, None]
        unpacked = unpack(matrix, row, columns, groups[:, None, None], w, FORMAT)
        tile = tl.join(
            tl.join(_weight(unpacked, 0, FORMAT), _weight(unpacked, 2, FORMAT)),
            tl.join(_weight(unpacked, 1, FORMAT), _weight(unpacked, 3, FORMAT)),
        )
        tile = tl.permute(tile.to(DTYPE), (2, 0, 1, 3, 4))
    return tl.reshape(tile, (strips.shape[0], WIDTH))
