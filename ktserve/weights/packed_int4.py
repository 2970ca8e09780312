"""Codes of 4 bits, eight to a word, as safetensors hold them. csrc/ops/packed_int4.h has more."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ktserve.weights.repacking import make_blocks, swap_bits

# Nibble i of an AWQ word belongs to this row of its eight.
AWQ_ROWS = [0, 2, 4, 6, 1, 3, 5, 7]
# Nibble i of a word in our blocks belongs to this column of its eight.
_PAIRED_COLUMNS = [0, 4, 1, 5, 2, 6, 3, 7]


class Packing(IntEnum):
    ROWS = 0
    COLUMNS = 1
    AWQ = 2


@dataclass(frozen=True, eq=False)
class PackedInt4:
    """A tensor's `repack`. Loading hands its parts to native code, which writes strips directly."""

    packing: Packing
    codes: np.ndarray  # As the file has them, in rows of bytes.
    heads: Callable[[slice], np.ndarray]  # Of some rows, as [rows, blocks].

    def __call__(self, span: slice) -> np.ndarray:
        words = np.asarray(self.codes).view(np.uint32)
        if self.packing == Packing.AWQ:
            return make_blocks(self.heads(span), _awq_words(words)[span])
        rows = (words if self.packing == Packing.ROWS else words.T)[span].copy()
        # Two swaps take each word's nibbles 0-7 to _PAIRED_COLUMNS.
        return make_blocks(self.heads(span), swap_bits(rows, [(8, 0x0000FF00), (4, 0x00F000F0)]))

    def address_of(self, row: int) -> int:
        """Where that row's first code is, for a multiple of 8."""
        offsets = (row * self.codes.strides[0], 4 * row, row // 2)
        return self.codes.ctypes.data + offsets[self.packing]


def _awq_words(packed: np.ndarray) -> np.ndarray:
    """Each 8 by 8 square of nibbles is transposed by swapping bits between its eight words."""
    planes = np.stack([packed[column::8] for column in _PAIRED_COLUMNS])
    for step, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        low, high = planes.reshape(-1, 2, step, planes[0].size).swapaxes(0, 1)
        moved = (low >> 4 * step ^ high) & mask
        high ^= moved
        low ^= moved << 4 * step
    return planes[np.argsort(AWQ_ROWS)].transpose(2, 0, 1).reshape(-1, len(packed) // 8)
