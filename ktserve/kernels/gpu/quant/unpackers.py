"""One unpacker for each family of block formats. csrc/formats describes their fields.

An unpacker gives word `w` of group `g` of a block as (codes, scale, offset): four neighbouring
columns, one unsigned byte each, where weight = scale * code - offset.
"""

import triton
import triton.language as tl

from ktserve.kernels.gpu.quant import codebooks
from ktserve.kernels.gpu.quant.fields import (
    as_float,
    bits,
    byte_fields,
    half,
    look_up,
    low_half,
    pick_bytes,
    short_field,
    spread,
    word,
)


@triton.constexpr_function
def _start_of(name: str) -> int:
    return codebooks.STARTS[name]


@triton.constexpr_function
def _nibble_word(name: str, index: int) -> int:
    return codebooks.NIBBLE_WORDS[name][index]


@triton.jit
def _nibbles(block: tl.tuple, offset: tl.tensor, w: tl.tensor) -> tl.tensor:
    return byte_fields(block, offset + w % 4 * 4, w // 4 * 4, 4)


@triton.jit
def _look_up_nibbles(nibbles: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    pairs, zeros = nibbles | (nibbles >> 4), tl.zeros_like(nibbles)
    return _look_up_packed(pick_bytes(pairs, zeros, zeros + 0x4420), TABLE)


@triton.jit
def _look_up_packed(packed: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """The low four nibbles, in registers: reading a table in memory is several times slower."""
    places, zeros = packed & 0x7777, tl.zeros_like(packed)
    low = pick_bytes(zeros + _nibble_word(TABLE, 0), zeros + _nibble_word(TABLE, 1), places)
    high = pick_bytes(zeros + _nibble_word(TABLE, 2), zeros + _nibble_word(TABLE, 3), places)
    return pick_bytes(low, high, ((packed >> 1) & 0x4444) | 0x3210)


@triton.jit
def small_block(block: tl.tuple, g: tl.tensor, w: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    if FORMAT == "Q4_1" or FORMAT == "Q5_1":
        scale, offset = low_half(word(block, 0)), -low_half(word(block, 0) >> 16)
        if FORMAT == "Q4_1":
            codes = _nibbles(block, 4, w)
        else:
            codes = _nibbles(block, 8, w) | (spread(word(block, 4), w) << 4)
    elif FORMAT == "MXFP4":
        exponent = short_field(block, 0, tl.uint8).to(tl.int32)
        scale = as_float(tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23))
        codes, offset = _look_up_nibbles(_nibbles(block, 1, w), FORMAT), 12 * scale
    else:
        scale = half(block, 0)
        if FORMAT == "Q8_0":
            codes, offset = word(block, 2 + 4 * w) ^ -0x7F7F7F80, 128 * scale
        elif FORMAT == "Q2_0":
            pairs = bits(block, 2 + 8 * g, 8 * w, 8)
            pairs |= pairs << 12
            codes, offset = (pairs | (pairs << 6)) & 0x03030303, scale
        elif FORMAT == "Q4_0":
            codes, offset = _nibbles(block, 2, w), 8 * scale
        elif FORMAT == "Q5_0":
            codes, offset = _nibbles(block, 6, w) | (spread(word(block, 2), w) << 4), 16 * scale
        else:
            tl.static_assert(FORMAT == "IQ4_NL")
            codes, offset = _look_up_nibbles(_nibbles(block, 2, w), FORMAT), 128 * scale
    return codes, scale, offset


@triton.jit
def _bit_pairs(block: tl.tuple, offset: tl.tensor, g: tl.tensor, w: tl.tensor) -> tl.tensor:
    return byte_fields(block, offset + g // 8 * 32 + g % 2 * 16 + 4 * w, g % 8 // 2 * 2, 2)


@triton.jit
def k_quant(block: tl.tuple, g: tl.tensor, w: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    if FORMAT == "Q2_K":
        factors, both = word(block, 80), bits(block, 0, 8 * g, 8)
        scale, offset = low_half(factors) * (both & 15), low_half(factors >> 16) * (both >> 4)
        codes = _bit_pairs(block, 16, g, w)
    elif FORMAT == "Q3_K":
        low = bits(block, 96, g % 8 * 8 + g // 8 * 4, 4)
        scale = half(block, 108) * ((low | (bits(block, 104, g % 4 * 8 + g // 4 * 2, 2) << 4)) - 32)
        third = byte_fields(block, g % 2 * 16 + 4 * w, g // 2, 1)
        codes, offset = _bit_pairs(block, 32, g, w) | (third << 2), 4 * scale
    elif FORMAT == "Q6_K":
        low = byte_fields(block, g // 8 * 64 + g % 4 * 16 + 4 * w, g % 8 // 4 * 4, 4)
        scale = half(block, 208) * ((bits(block, 192, 8 * g, 8) ^ 128) - 128)
        codes, offset = low | (_bit_pairs(block, 128, g, w) << 4), 32 * scale
    else:
        factors, at = word(block, 0), g % 4 * 8
        scales, mins = (word(block, 4) >> at) & 0xFF, (word(block, 8) >> at) & 0xFF
        rest = (word(block, 12) >> at) & 0xFF
        scale = low_half(factors) * tl.where(g < 4, scales & 63, (rest & 15) | (scales >> 6 << 4))
        offset = low_half(factors >> 16) * tl.where(
            g < 4, mins & 63, (rest >> 4) | (mins >> 6 << 4)
        )
        if FORMAT == "Q4_K":
            codes = byte_fields(block, 16 + g // 2 * 32 + 4 * w, g % 2 * 4, 4)
        else:
            tl.static_assert(FORMAT == "Q5_K")
            codes = byte_fields(block, 48 + g // 2 * 32 + 4 * w, g % 2 * 4, 4)
            codes |= byte_fields(block, 16 + 4 * w, g, 1) << 4
    return codes, scale, offset


@triton.jit
def _with_parity(seven: tl.tensor) -> tl.tensor:
    """Adds the eighth sign, which makes the number of minuses even."""
    return seven | (((0x6996 >> ((seven ^ (seven >> 4)) & 15)) & 1) << 7)


@triton.jit
def _signed_quant(block: tl.tuple, g: tl.tensor, w: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """`signs` has those of the run of eight columns that `w` is half of."""
    run = w // 2
    if FORMAT == "IQ2_XXS":
        entry = 2 * bits(block, 2 + 8 * g, 8 * run, 8) + w % 2
        signs = _with_parity((word(block, 6 + 8 * g) >> (7 * run)) & 127)
        scale = (2 * bits(block, 6 + 8 * g, 28, 4) + 1) * 0.125
    elif FORMAT == "IQ2_XS":
        both = word(block, 2 + 4 * g) >> (16 * run)
        entry, signs = 2 * (both & 511) + w % 2, _with_parity((both >> 9) & 127)
        scale = (2 * bits(block, 66, 4 * g, 4) + 1) * 0.125
    elif FORMAT == "IQ2_S":
        run += 2 * g
        entry = 2 * (bits(block, 2, 8 * run, 8) | (bits(block, 66, 2 * run, 2) << 8)) + w % 2
        signs, scale = bits(block, 34, 8 * run, 8), (2 * bits(block, 74, 4 * g, 4) + 1) * 0.125
    elif FORMAT == "IQ3_XXS":
        entry = bits(block, 2 + 8 * g, 8 * w, 8)
        signs = _with_parity((word(block, 66 + 4 * g) >> (7 * run)) & 127)
        scale = (2 * bits(block, 66 + 4 * g, 28, 4) + 1) * 0.25
    else:
        tl.static_assert(FORMAT == "IQ3_S")
        entry = bits(block, 2 + 8 * g, 8 * w, 8) | (bits(block, 66, 8 * g + w, 1) << 8)
        signs, scale = word(block, 74 + 4 * g) >> (8 * run), 2 * bits(block, 106, 4 * g, 4) + 1
    magnitudes = look_up(block, _start_of(FORMAT) + entry)
    negative = spread(signs, w % 2)
    step = half(block, 0) * scale
    return ((magnitudes + 0x40404040) ^ (negative * 127)) + negative, step, 64 * step


@triton.jit
def i_quant(block: tl.tuple, g: tl.tensor, w: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    if FORMAT == "IQ4_XS":
        head = word(block, 0)
        scale = low_half(head) * (
            (bits(block, 4, 4 * g, 4) | (((head >> (16 + 2 * g)) & 3) << 4)) - 32
        )
        codes = _look_up_nibbles(_nibbles(block, 8 + 16 * g, w), "IQ4_NL")
        offset = 128 * scale
    elif FORMAT == "IQ1_S" or FORMAT == "IQ1_M":
        if FORMAT == "IQ1_S":
            high = bits(block, 34, 16 * g, 16)
            index = bits(block, 2 + 4 * g, w // 2 * 8, 8) | (((high >> (w // 2 * 3)) & 7) << 8)
            lowered, scale = high >> 15, half(block, 0) * (2 * ((high >> 12) & 7) + 1) * 0.125
        else:
            high = bits(block, 32, 8 * g + w // 2 * 4, 4)
            index, lowered = bits(block, 0, 16 * g + w // 2 * 8, 8) | ((high & 7) << 8), high >> 3
            factor = bits(block, 48, 12, 4) | (bits(block, 48, 28, 4) << 4)
            factor |= (bits(block, 48, 44, 4) << 8) | (bits(block, 48, 60, 4) << 12)
            scale = low_half(factor) * (2 * bits(block, 48, g // 4 * 16 + g % 4 * 3, 3) + 1) * 0.125
        eighths = look_up(block, _start_of("IQ1_S") + 2 * index + w % 2)
        codes, offset = eighths + (1 - lowered) * 0x02020202, 9 * scale
    else:
        codes, scale, offset = _signed_quant(block, g, w, FORMAT)
    return codes, scale, offset


@triton.jit
def repacked(block: tl.tuple, g: tl.tensor, w: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """The codes of FP8 are not integers: formats.fp8_value reads them."""
    at, shift = 16 * g + w // 2 * 4, w % 2 * 4
    if FORMAT == "INT4_32S":
        scale = as_float(short_field(block, 0, tl.int16).to(tl.int32) << 16)
        codes, offset = byte_fields(block, 2 + at, shift, 4), 8 * scale
    elif FORMAT == "INT4_256":
        scale = as_float(word(block, 0)) * (bits(block, 4, 4 * g, 4) + 1)
        codes, offset = byte_fields(block, 8 + at, shift, 4), 8 * scale
    elif FORMAT == "INT8_128":
        scale = as_float(word(block, 0))
        codes, offset = word(block, 4 + 32 * g + 4 * w) ^ -0x7F7F7F80, 128 * scale
    elif FORMAT == "NVFP4_16":
        # In a half's fields the scale is 256 times too small, and codes are twice their value.
        scale = low_half((short_field(block, 0, tl.uint8).to(tl.int32) & 0x7F) << 7) * 128
        codes, offset = _look_up_packed(bits(block, 1, 16 * w, 16), "MXFP4"), 12 * scale
    elif FORMAT == "FP8_32":
        exponent = short_field(block, 0, tl.uint8).to(tl.int32)
        scale = as_float(tl.where(exponent == 0, 1 << 22, exponent << 23))
        codes, offset = word(block, 1 + 4 * w), 0.0
    elif FORMAT == "FP8_128":
        codes, scale, offset = word(block, 4 + 32 * g + 4 * w), as_float(word(block, 0)), 0.0
    else:
        scale = as_float(word(block, 0) & -32)
        codes, offset = byte_fields(block, 4 + at, shift, 4), (word(block, 0) & 31) * scale
    return codes, scale, offset
