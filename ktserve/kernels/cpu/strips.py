"""Turns stored tensors into strips (csrc/ops/strips.h)."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ktserve.kernels.cpu.extension import native
from ktserve.kernels.matrices import STRIP_ROWS, MatrixShape
from ktserve.weights.packed_int4 import PackedInt4
from ktserve.weights.tensors import StoredTensor


class Prepared(NamedTuple):
    """A tensor once NumPy has done its part, which any thread may do."""

    tensor: StoredTensor
    values: np.ndarray  # Its blocks, or only their heads if it has `packed` codes.
    packed: PackedInt4 | None = None


def prepare(tensor: StoredTensor) -> Prepared:
    packed, first, rows = tensor.repack, tensor.first_row, tensor.rows
    if isinstance(packed, PackedInt4) and not (first % STRIP_ROWS or rows % STRIP_ROWS):
        heads = packed.heads(slice(first, first + rows))
        return Prepared(tensor, np.ascontiguousarray(heads.T), packed)
    return Prepared(tensor, (tensor.original or tensor).blocks())


def write_strips(context: Any, matrices: Iterable[Prepared], targets: Iterable[int]) -> None:
    """Each target is an address with room for its matrix."""
    writers, kept = [], list(matrices)
    for (tensor, values, packed), to in zip(kept, targets, strict=True):
        assert values.flags.c_contiguous
        shape, data = MatrixShape.of(tensor.original or tensor), values.ctypes.data
        if packed:
            codes, stride = shape.at(packed.address_of(tensor.first_row)), packed.codes.strides[0]
            writers.append(native.from_packed_int4(codes, int(packed.packing), stride, data, to))
        elif tensor.original:
            source = shape.at(data, interleaved=False)
            context.run(native.quantise(source, MatrixShape.of(tensor).at(to), to))
        else:
            writers.append(native.from_rows(shape.at(data, interleaved=False), to))
    context.run(native.write_strips(writers))
