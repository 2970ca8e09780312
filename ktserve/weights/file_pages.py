"""Where a stored tensor lies in its file, and advice to the page cache about it."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ktserve.weights.tensors import StoredTensor

# Linux cuts longer advice down to about one request to the disk.
_READ_AHEAD_BYTES = 512 << 10

_libc = ctypes.CDLL(None)


def file_offset(tensor: StoredTensor) -> int | None:
    """None if `mapped` is not one run of the file's bytes."""
    whole = tensor.mapped
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and tensor.mapped.flags.c_contiguous):
        return None
    return whole.offset + tensor.mapped.ctypes.data - whole.ctypes.data


class _Span(NamedTuple):
    address: int
    size: int
    file: Path
    offset: int


def _spans(tensors: Iterable[StoredTensor]) -> list[_Span]:
    """Neighbours are joined, as each call to the kernel costs far more than a page does."""
    found = sorted(
        _Span(tensor.mapped.ctypes.data, tensor.mapped.nbytes, tensor.file, offset)
        for tensor in tensors
        if (offset := file_offset(tensor)) is not None
    )
    spans = found[:1]
    for span in found[1:]:
        address, size, file, offset = spans[-1]
        if (span.address, span.offset) == (address + size, offset + size):
            spans[-1] = _Span(address, size + span.size, file, offset)
        else:
            spans.append(span)
    return spans


def _advise(span: _Span, advice: int, step: int) -> None:
    """A file that cannot take it does without."""
    with contextlib.suppress(OSError), open(span.file, "rb", 0) as file:
        for start in range(0, span.size, step):
            size = min(step, span.size - start)
            os.posix_fadvise(file.fileno(), span.offset + start, size, advice)


def read_ahead(tensors: Iterable[StoredTensor]) -> None:
    for span in _spans(tensors):
        _advise(span, os.POSIX_FADV_WILLNEED, _READ_AHEAD_BYTES)


def release(tensors: Iterable[StoredTensor], from_page_cache: bool = False) -> None:
    """Stops the files' pages counting as ours once they are copied. They can be read again."""
    for span in _spans(tensors):
        skew = span.address % mmap.PAGESIZE
        size = ctypes.c_size_t(span.size + skew)
        _libc.madvise(ctypes.c_void_p(span.address - skew), size, mmap.MADV_DONTNEED)
        if from_page_cache:
            _advise(span, os.POSIX_FADV_DONTNEED, span.size + 1)
