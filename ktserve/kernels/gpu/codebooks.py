"""The tables that GPU unpackers look codes up in, as one array of words of four bytes."""

import functools
import itertools

import gguf
import numpy as np
import torch

from ktserve.weights.codebooks import CODEBOOKS, codebook


def _pairs(values: tuple[int, ...], bias: int) -> np.ndarray:
    """By two nibbles, their values in bytes 0 and 2."""
    biased = np.array(values) + bias
    return np.stack([np.tile(biased, 16), np.zeros(256), biased.repeat(16), np.zeros(256)], axis=1)


_TABLES = {name: codebook(name) for name in CODEBOOKS}
_TABLES["IQ4_NL"] = _pairs(gguf.quants.IQ4_NL.kvalues, 128)
_TABLES["MXFP4"] = _pairs(gguf.quants.MXFP4.kvalues, 12)

_SIZES = (table.size // 4 for table in _TABLES.values())
STARTS = dict(zip(_TABLES, itertools.accumulate(_SIZES, initial=0), strict=False))


@functools.cache
def codebooks_on(device: torch.device) -> torch.Tensor:
    joined = np.concatenate([table.ravel() for table in _TABLES.values()])
    return torch.from_numpy(joined.astype(np.uint8).view(np.int32)).to(device)
