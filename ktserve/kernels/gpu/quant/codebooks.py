"""The tables that GPU unpackers look codes up in, as one array of words of four bytes."""

import functools
import itertools

import gguf
import numpy as np
import torch

from ktserve.weights.codebooks import CODEBOOKS, codebook


def _words(values: tuple[int, ...], bias: int) -> list[int]:
    return (np.array(values) + bias).astype(np.uint8).view(np.int32).tolist()


# Tables of 16 bytes are compiled into the kernels instead.
NIBBLE_WORDS = {
    "IQ4_NL": _words(gguf.quants.IQ4_NL.kvalues, 128),
    "MXFP4": _words(gguf.quants.MXFP4.kvalues, 12),
}

# The array begins with values that must come from a load (gemm/operands.py): the words 0 to 31,
# and then its own address.
_TABLES: dict[str, np.ndarray] = {
    "range": np.arange(32, dtype=np.int32).view(np.uint8),
    "address": np.zeros(128),
}
_TABLES |= {name: codebook(name) for name in CODEBOOKS}
_SIZES = (table.size // 4 for table in _TABLES.values())
STARTS = dict(zip(_TABLES, itertools.accumulate(_SIZES, initial=0), strict=False))


@functools.cache
def codebooks_on(device: torch.device) -> torch.Tensor:
    joined = np.concatenate([table.ravel() for table in _TABLES.values()])
    words = torch.from_numpy(joined.astype(np.uint8).view(np.int32)).to(device)
    words.view(torch.int64)[STARTS["address"] // 2].fill_(words.data_ptr())
    return words
