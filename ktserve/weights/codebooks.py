"""The codebooks of the IQ formats, taken from the gguf package."""

from typing import Any

import gguf
import numpy as np

# In the order of csrc/formats/codebooks.h. IQ1_M shares the first.
CODEBOOKS = ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_S", "IQ3_XXS")


def codebook(name: str) -> np.ndarray:
    """Integers, [entries, 8 or 4]."""
    kind: Any = getattr(gguf.quants, name)
    kind.init_grid()
    return kind.grid[0, 0].astype(np.int32)


def packed_levels() -> bytes:
    """All of them, as the CPU kernels want them."""
    packed = []
    for values in map(codebook, CODEBOOKS):
        levels = np.searchsorted(np.unique(values), values).astype(np.uint8)
        nibbles = levels if levels.shape[1] == 4 else levels[:, :4] | levels[:, 4:] << 2
        packed.append(nibbles[:, :2] | nibbles[:, 2:] << 4)
    return np.concatenate(packed).tobytes()
