"""Unpackers for the integer formats, over the strip layout of csrc/formats/layout.h.

An unpacker gives word `w` of group `g` of a block as (codes, scale, offset): four neighbouring
columns, one unsigned byte each, where weight = scale * code - offset. `block` is the matrix's
address, the block's offset from it in words, and the row within the strip. The last two, `g` and
`w` may be tensors that broadcast together. The fields of each format are described in csrc/formats.
"""

import triton
import triton.language as tl

# Tables are reached through their module: Triton compares a kernel's globals at every launch.
from ktserve.weights import formats


@triton.constexpr_function
def is_float(name: str) -> bool:
    return formats.FORMATS[name].columns == 1


@triton.constexpr_function
def group_columns(name: str) -> int:
    return 2 if is_float(name) else 16 if name in ("Q6_K",) else 32


@triton.constexpr_function
def block_columns(name: str) -> int:
    return 2 if is_float(name) else formats.FORMATS[name].columns


@triton.constexpr_function
def block_words(name: str) -> int:
    """The size of one block of a whole strip."""
    return (8 if is_float(name) else 4) * formats.FORMATS[name].bytes


@triton.jit
def _word(block: tl.tuple, offset: tl.tensor) -> tl.tensor:
    words, at, row = block
    return tl.load(words + (at + 4 * offset + row))


@triton.jit
def _half(block: tl.tuple, offset: tl.tensor) -> tl.tensor:
    """The block's short field."""
    words, at, row = block
    return tl.load(words.to(tl.pointer_type(tl.float16)) + (2 * at + 8 * offset + row)).to(
        tl.float32
    )


@triton.jit
def _low_half(word: tl.tensor) -> tl.tensor:
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _fields(block: tl.tuple, offset: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """From each byte of a word, COUNT bits starting at bit `first`."""
    return (_word(block, offset) >> first) & (((1 << COUNT) - 1) * 0x01010101)


@triton.jit
def _byte(block: tl.tuple, offset: tl.tensor, index: tl.tensor) -> tl.tensor:
    return (_word(block, offset + index // 4 * 4) >> (index % 4 * 8)) & 0xFF


@triton.jit
def _q8_0(block: tl.tuple, g: tl.tensor, w: tl.tensor) -> tl.tuple:
    scale = _half(block, 0)
    return _word(block, 2 + 4 * w) ^ -0x7F7F7F80, scale, scale * 128


@triton.jit
def _six_bit_terms(block: tl.tuple, g: tl.tensor) -> tl.tuple:
    factors = _word(block, 0)
    scales, mins, rest = _byte(block, 4, g % 4), _byte(block, 8, g % 4), _byte(block, 12, g % 4)
    scale = tl.where(g < 4, scales & 63, (rest & 15) | (scales >> 6 << 4))
    least = tl.where(g < 4, mins & 63, (rest >> 4) | (mins >> 6 << 4))
    return _low_half(factors) * scale, _low_half(factors >> 16) * least


@triton.jit
def _q4_k(block: tl.tuple, g: tl.tensor, w: tl.tensor) -> tl.tuple:
    scale, offset = _six_bit_terms(block, g)
    return _fields(block, 16 + g // 2 * 32 + 4 * w, g % 2 * 4, 4), scale, offset


@triton.jit
def _q6_k(block: tl.tuple, g: tl.tensor, w: tl.tensor) -> tl.tuple:
    low = _fields(block, g // 8 * 64 + g % 4 * 16 + 4 * w, g % 8 // 4 * 4, 4)
    high = _fields(block, 128 + g // 8 * 32 + g % 2 * 16 + 4 * w, g % 8 // 2 * 2, 2)
    scale = _half(block, 208) * ((_byte(block, 192, g) ^ 128) - 128)
    return low | (high << 4), scale, scale * 32


@triton.jit
def _locate(
    words: tl.tensor, row: tl.tuple, columns: tl.tensor, group: tl.tensor, FORMAT: tl.constexpr
) -> tl.tuple:
    strip, row_in_strip = row
    blocks = strip * (columns // block_columns(FORMAT))
    blocks += group // (block_columns(FORMAT) // group_columns(FORMAT))
    return words, blocks * block_words(FORMAT), row_in_strip


@triton.jit
def unpack(
    words: tl.tensor,
    row: tl.tuple,
    columns: tl.tensor,
    group: tl.tensor,
    w: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tuple:
    """`row` is a strip and a row within it. Strips count from the int32 pointer `words`."""
    block = _locate(words, row, columns, group, FORMAT)
    g = group % (block_columns(FORMAT) // group_columns(FORMAT))
    if FORMAT == "Q8_0":
        codes, scale, offset = _q8_0(block, g, w)
    elif FORMAT == "Q4_K":
        codes, scale, offset = _q4_k(block, g, w)
    else:
        tl.static_assert(FORMAT == "Q6_K")
        codes, scale, offset = _q6_k(block, g, w)
    return codes, scale, offset


@triton.jit
def unpack_pair(
    words: tl.tensor, row: tl.tuple, columns: tl.tensor, pair: tl.tensor, FORMAT: tl.constexpr
) -> tl.tuple:
    """The even and the odd column of a pair in a float format, as float32."""
    block = _locate(words, row, columns, pair, FORMAT)
    word = _word(block, 0)
    if FORMAT == "F32":
        even, odd = word.to(tl.float32, bitcast=True), _word(block, 4).to(tl.float32, bitcast=True)
    elif FORMAT == "F16":
        even, odd = _low_half(word), _low_half(word >> 16)
    else:
        even = (word << 16).to(tl.float32, bitcast=True)
        odd = (word & -0x10000).to(tl.float32, bitcast=True)
    return even, odd


@triton.jit
def strip_at(
    address: tl.tensor, strip: tl.tensor, columns: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """`address` is a matrix's, as a pointer or an integer."""
    words = tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 16)
    return words + strip.to(tl.int64) * (columns // block_columns(FORMAT)) * block_words(FORMAT)


@triton.jit
def _weight(codes: tl.tensor, BYTE: tl.constexpr, scale: tl.tensor, offset: tl.tensor) -> tl.tensor:
    # 2^23 + code, without the slow conversion instruction.
    shifted = (((codes >> (8 * BYTE)) & 0xFF) | 0x4B000000).to(tl.float32, bitcast=True)
    return (shifted - 8388608.0) * scale - offset


@triton.jit
def weight_tile(
    words: tl.tensor,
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
        even, odd = unpack_pair(words, row, columns, groups[:, None], FORMAT)
        tile = tl.permute(tl.join(even.to(DTYPE), odd.to(DTYPE)), (1, 0, 2))
    else:
        row = strips[None, None, :], in_strip[None, None, :]
        w = tl.arange(0, GROUP // 4)[None, :, None]
        codes, scale, offset = unpack(words, row, columns, groups[:, None, None], w, FORMAT)
        tile = tl.join(
            tl.join(_weight(codes, 0, scale, offset), _weight(codes, 2, scale, offset)),
            tl.join(_weight(codes, 1, scale, offset), _weight(codes, 3, scale, offset)),
        )
        tile = tl.permute(tile.to(DTYPE), (2, 0, 1, 3, 4))
    return tl.reshape(tile, (strips.shape[0], WIDTH))
