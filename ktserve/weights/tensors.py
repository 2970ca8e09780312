"""A tensor as its file holds it: mapped, and not read until someone asks."""

import ctypes
import math
import mmap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from ktserve.weights.formats import FORMATS, BlockFormat

_libc = ctypes.CDLL(None)


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """`mapped` is uint8 [rows, bytes per row], where rows are all dimensions but the last."""

    name: str
    file: Path
    format_name: str
    shape: tuple[int, ...]
    mapped: np.ndarray
    # Where each row is in the file, if the file's order is not the model's.
    row_order: np.ndarray | None = None

    @property
    def format(self) -> BlockFormat:
        return FORMATS[self.format_name]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    def blocks(self) -> np.ndarray:
        return self.mapped if self.row_order is None else self.mapped[self.row_order]

    def to_floats(self) -> np.ndarray:
        values = gguf.dequantize(self.blocks(), gguf.GGMLQuantizationType[self.format_name])
        return np.array(values, dtype=np.float32).reshape(self.shape)

    def row_slice(self, first: int, count: int) -> "StoredTensor":
        assert self.row_order is None
        return replace(self, shape=(count, self.columns), mapped=self.mapped[first : first + count])

    def unmap_pages(self) -> None:
        """Stops the file's pages counting as ours once they are copied. They can be read again."""
        if isinstance(self.mapped, np.memmap):
            start = self.mapped.ctypes.data
            skew = start % mmap.PAGESIZE
            size = ctypes.c_size_t(self.mapped.nbytes + skew)
            _libc.madvise(ctypes.c_void_p(start - skew), size, mmap.MADV_DONTNEED)


class StoredExpert(NamedTuple):
    gate: StoredTensor
    up: StoredTensor
    down: StoredTensor
