"""Reads the rows of an n-gram table that a step needs. The table itself stays on disk."""

import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ktserve.devices.cpu import CpuDevice
from ktserve.errors import StartupError
from ktserve.kernels.cpu.extension import native
from ktserve.weights.decoding import E4M3
from ktserve.weights.file_pages import file_offset
from ktserve.weights.ngrams import SCALED_FP8, NgramTable

# So few do not wait for the pool, which may be running an earlier layer's experts.
_MOST_ROWS_ALONE = 128


def _open(path: Path) -> Any:
    """Through the page cache, which keeps the common n-grams while RAM is spare."""
    try:
        with path.open("rb", 0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            return native.WeightFile(file.fileno(), str(path).encode(errors="replace").decode())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error


class RowReader:
    """Unlike a mapping, reads report a failing disk or a changed file as an error."""

    def __init__(self, table: NgramTable, cpu: CpuDevice) -> None:
        self._pool, self._alone = cpu.context, native.Context(cpu.isa, [-1], 1)
        shards, first = table.shards, table.shards[0]
        opened = {path: _open(path) for path in {shard.file for shard in shards}}
        self.columns, is_fp8 = first.columns, first.format_name == SCALED_FP8
        self._table = native.FileTable(
            [native.Extent(opened[shard.file], file_offset(shard)) for shard in shards],
            list(itertools.accumulate((shard.rows for shard in shards[:-1]), initial=0)),
            native.Matrix(0, "F32" if is_fp8 else first.format_name, 1, first.columns, False),
            E4M3.tolist() if is_fp8 else [],
            float(table.scale.to_floats()[0]) if table.scale else 1.0,
        )

    def read(self, rows: np.ndarray, pinned: bool = False) -> torch.Tensor:
        """float32 [rows, columns]."""
        ids = np.ascontiguousarray(rows, np.int64)
        out = torch.empty(len(ids), self.columns, dtype=torch.float32, pin_memory=pinned)
        context = self._alone if len(ids) <= _MOST_ROWS_ALONE else self._pool
        context.run(native.look_up_rows(self._table, ids.ctypes.data, len(ids), out.data_ptr()))
        return out
