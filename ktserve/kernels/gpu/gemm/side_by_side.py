"""Several matrices in one launch, as a launch costs more than a small product.

Each is padded to whole tiles of rows, and a program takes one tile.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ktserve.kernels.matrices import Matrix


class Layout(NamedTuple):
    """Given to kernels as constants."""

    heights: tuple[int, ...]
    kinds: tuple[int, ...]  # Each matrix's place in `formats`.
    formats: tuple[str, ...]

    @classmethod
    def of(cls, matrices: Sequence[Matrix]) -> "Layout":
        names = [matrix.shape.format.name for matrix in matrices]
        formats = tuple(dict.fromkeys(names))
        return cls(tuple(m.shape.rows for m in matrices), tuple(map(formats.index, names)), formats)

    def tiles(self, rows: int) -> int:
        return sum(-(-height // rows) for height in self.heights)


@triton.jit
def find_tile(
    matrices: tl.tuple,
    tile: tl.tensor,
    HEIGHTS: tl.constexpr,
    KINDS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """Its matrix's address, kind and height, its first row in that, and its first output."""
    address, first = matrices[0].to(tl.int64), tile * ROWS
    kind, height, column = tile * 0, tile * 0 + HEIGHTS[0], first
    start, end = 0, 0
    for n in tl.static_range(1, len(matrices)):
        start, end = start + (HEIGHTS[n - 1] + ROWS - 1) // ROWS * ROWS, end + HEIGHTS[n - 1]
        later = tile * ROWS >= start
        address = tl.where(later, matrices[n].to(tl.int64), address)
        kind, height = tl.where(later, KINDS[n], kind), tl.where(later, HEIGHTS[n], height)
        first = tl.where(later, tile * ROWS - start, first)
        column = tl.where(later, end + first, column)
    return address, kind, height, first, column
