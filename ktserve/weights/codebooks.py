"""The codebooks of the IQ formats, taken from the gguf package."""

from typing import Any

import gguf
import numpy as np

# In the order of csrc/formats/codebooks.h. IQ1_M shares the first.
CODEBOOKS = ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_S", "IQ3_XXS")


def codebook(name: str) -> np.ndarray:
    """Bytes, [entries, 8 or 4]. IQ1's -1, 0 and 1 are 0, 8 and 16."""
    kind: Any = getattr(gguf.quants, name)
    kind.init_grid()
    values = kind.grid[0, 0]
    return (8 * (values + 1) if name == "IQ1_S" else values).astype(np.uint8)


def _native_codebook(values: np.ndarray) -> bytes:
    distinct, levels = np.unique(values, return_inverse=True)
    nibbles, nibble = levels.astype(np.uint8), np.arange(16)
    level_by_nibble = nibble
    if values.shape[1] == 8:
        nibbles = (nibbles[:, :4] | nibbles[:, 4:] << 2).astype(np.uint8)
        level_by_nibble = np.concatenate([nibble & 3, nibble >> 2])
    packed = nibbles[:, :2] | nibbles[:, 2:] << 4
    by_nibble = distinct.take(level_by_nibble, mode="clip")
    return values.tobytes() + packed.tobytes() + by_nibble.tobytes().ljust(64, b"\0")


def native_codebooks() -> bytes:
    """All of them, as the CPU kernels want them."""
    return b"".join(_native_codebook(codebook(name)) for name in CODEBOOKS)
