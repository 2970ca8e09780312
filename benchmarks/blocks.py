"""Random weights that are valid blocks of a format, without running a quantiser."""

import gguf
import numpy as np

from ktserve.weights.decoding import E4M3, decode
from ktserve.weights.formats import FORMATS, OWN_FORMATS

# Byte offsets of a block's half-precision factor and, if it has one, the factor of its mins.
_HALVES = {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
}


def dequantise(blocks: np.ndarray, format_name: str) -> np.ndarray:
    if not hasattr(gguf.GGMLQuantizationType, format_name):
        return decode(blocks, format_name)
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[format_name]).astype(np.float32)


def random_rows(
    rng: np.random.Generator,
    format_name: str,
    rows: int,
    columns: int,
    deviation: float,
    mean: float = 0.0,
) -> np.ndarray:
    """uint8 [rows, bytes]. Only float formats and those with mins can follow `mean`."""
    block_columns, block_bytes = FORMATS[format_name].columns, FORMATS[format_name].bytes
    if block_columns == 1:
        values = rng.standard_normal((rows, columns), dtype=np.float32) * deviation + mean
        if format_name == "F8_E4M3":
            return _to_fp8(values)
        return gguf.quantize(values, gguf.GGMLQuantizationType[format_name]).view(np.uint8)
    count = rows * columns // block_columns
    words = rng.integers(0, 2**64, -(-count * block_bytes // 8), dtype=np.uint64)
    blocks = words.view(np.uint8)[: count * block_bytes].reshape(count, block_bytes)

    if FORMATS[format_name].row_factor_bytes:
        return _with_row_factors(rng, blocks.reshape(rows, -1, block_bytes), format_name, deviation)

    if format_name == "NVFP4":
        # Its codes have a deviation of 2.9.
        blocks[:, :4] = _to_fp8(rng.uniform(0.8, 1.2, (count, 4)) * deviation / 2.9)
        return blocks.reshape(rows, -1)

    def sample(*factors: float) -> np.ndarray:
        some = blocks[:256].copy()
        _set_factors(some, format_name, [np.full(len(some), factor) for factor in factors])
        return dequantise(some, format_name)

    codes, jitter = sample(1, 0), rng.uniform(0.8, 1.2, count)
    factors = [deviation / codes.std()]
    if format_name == "Q2_0":
        # Its codes run from -1 to 2, so only factors of both signs give a mean of zero.
        jitter *= rng.choice([-1, 1], count)
    if len(_HALVES.get(format_name, ())) == 2:
        ratio = -codes.mean() / sample(0, 1).mean()
        factor = deviation / sample(1, ratio).std()
        factors = [factor, factor * ratio + mean / sample(0, 1).mean()]
    _set_factors(blocks, format_name, [factor * jitter for factor in factors])
    return blocks.reshape(rows, -1)


def _to_fp8(values: np.ndarray) -> np.ndarray:
    codes = np.searchsorted((E4M3[:126] + E4M3[1:127]) / 2, np.abs(values))
    return (codes | (values < 0) << 7).astype(np.uint8)


def _with_row_factors(
    rng: np.random.Generator, blocks: np.ndarray, format_name: str, deviation: float
) -> np.ndarray:
    # Blocks' scales stay within a few powers of two, and the rows' factors set the size.
    blocks[..., 0] = (
        96 + blocks[..., 0] % 24 if format_name == "NVFP4_16" else 120 + blocks[..., 0] % 3
    )
    rows = np.pad(blocks.reshape(len(blocks), -1), [(0, 0), (4, 0)])
    factors = rows[:, :4].view(np.float32)
    factors[:] = 1
    factors[:] = (
        rng.uniform(0.8, 1.2, factors.shape) * deviation / dequantise(rows[:16], format_name).std()
    )
    return rows


def _set_factors(blocks: np.ndarray, format_name: str, factors: list[np.ndarray]) -> None:
    halves = [factor.astype(np.float16).view(np.uint8).reshape(-1, 2) for factor in factors]
    if format_name == "MXFP4":
        blocks[:, 0] = 128 + np.round(np.log2(factors[0]))
    elif format_name in OWN_FORMATS:
        # The low five bits are a zero point in some, so they are kept near the middle.
        bits = factors[0].astype(np.float32).view(np.uint32) >> 5 << 5 | 6 + blocks[:, 0] % 4
        size = 2 if format_name == "INT4_32S" else 4
        blocks[:, :size] = bits.view(np.uint8).reshape(-1, 4)[:, -size:]
    elif format_name == "IQ1_M":
        # Its factor is spread over the top nibbles of the last four 16-bit words.
        nibbles = np.stack([halves[0] << 4, halves[0] & 0xF0], axis=2).reshape(-1, 4)
        blocks[:, 49::2] = blocks[:, 49::2] & 0x0F | nibbles
    else:
        for offset, half in zip(_HALVES.get(format_name, (0,)), halves, strict=False):
            blocks[:, offset : offset + 2] = half
