"""Reads the fields of blocks in the strip layout of csrc/formats/layout.h.

A `block` is a matrix's address, the block's offset from it in words, the row within the strip, and
the address of the codebooks. Offsets, rows and indices may be tensors that broadcast together.
Field offsets are those of the block in a file.

A fifth part, the row again, asks for short fields to be cut from words, as Triton loads nothing
narrower ahead of time.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def word(block: tl.tuple, offset: tl.tensor) -> tl.tensor:
    return tl.load(block[0] + (block[1] + 4 * offset + block[2]))


@triton.jit
def short_field(block: tl.tuple, offset: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    words, at, row = block[0], block[1], block[2]
    SIZE: tl.constexpr = DTYPE.primitive_bitwidth // 8
    if len(block) == 5:
        several = tl.load(words + (at + 4 * offset + row * SIZE // 4)) >> (block[4] * 8 * SIZE & 31)
        field = several.to(tl.int16 if SIZE == 2 else tl.int8).to(DTYPE, bitcast=True)
    else:
        fields = words.to(tl.pointer_type(DTYPE))
        field = tl.load(fields + (4 // SIZE * at + 16 // SIZE * offset + row))
    return field


@triton.jit
def look_up(block: tl.tuple, index: tl.tensor) -> tl.tensor:
    """A word of the codebooks. With an integer for their address, Triton sees mere arithmetic.

    It would otherwise send each word through shared memory, a turn ahead.
    """
    if block[3].dtype.is_ptr():
        found = tl.load(block[3] + index)
    elif INTERPRETED:
        found = tl.load((block[3] + 4 * index).to(tl.pointer_type(tl.int32)))
    else:
        found = tl.inline_asm_elementwise(
            "ld.global.nc.b32 $0, [$1];", "=r,l", [block[3] + 4 * index], tl.int32, True, 1
        )
    return found


@triton.jit
def half(block: tl.tuple, offset: tl.tensor) -> tl.tensor:
    return short_field(block, offset, tl.float16).to(tl.float32)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def low_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def byte_fields(
    block: tl.tuple, offset: tl.tensor, first: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """From each byte of a word, COUNT bits starting at bit `first`."""
    return (word(block, offset) >> first) & (((1 << COUNT) - 1) * 0x01010101)


@triton.jit
def bits(block: tl.tuple, offset: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """COUNT bits from bit `first` of the words that start at `offset`, within one word."""
    return (word(block, offset + first // 32 * 4) >> (first % 32)) & ((1 << COUNT) - 1)


@triton.jit
def spread(flags: tl.tensor, nibble: tl.tensor) -> tl.tensor:
    """The four bits of a nibble, each as a byte that is 0 or 1."""
    return (((flags >> (4 * nibble)) & 15) * 0x00204081) & 0x01010101


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Byte n is the one, of the eight in two words, that nibble n of `places` names."""
    if INTERPRETED:
        both = (high.to(tl.int64) << 32) | (low.to(tl.int64) & 0xFFFFFFFF)
        picked = tl.zeros_like(places)
        for n in tl.static_range(4):
            picked |= ((both >> (8 * ((places >> (4 * n)) & 7))).to(tl.int32) & 0xFF) << (8 * n)
    else:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, places], tl.int32, True, 1
        )
    return picked
