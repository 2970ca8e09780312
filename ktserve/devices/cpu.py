"""The CPU: its thread pool, its memory, and captured runs of native calls."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import chain
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import torch

from ktserve.devices.memory import huge_pages
from ktserve.kernels.cpu import compressed, ops, selection
from ktserve.kernels.cpu.extension import native
from ktserve.kernels.cpu.operands import address
from ktserve.kernels.cpu.streams import NativeStreams
from ktserve.kernels.cpu.strips import prepare, write_strips
from ktserve.kernels.matrices import Arena, ExpertSet, ExpertShape, Matrix, MatrixShape
from ktserve.kernels.streams import StreamKernels
from ktserve.weights.file_pages import read_ahead, release
from ktserve.weights.tensors import StoredExpert, StoredTensor

# Enough for every thread of the pool to have huge pages of its own.
_INTERLEAVED_AT_ONCE = 64 << 20
# They repack with NumPy, and advise the page cache.
_HELPER_THREADS = 8

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


def experts_at_once(shape: ExpertShape) -> int:
    """Three have a matrix for every helper thread to repack."""
    return max(3, _INTERLEAVED_AT_ONCE // shape.bytes)


class _Launcher(threading.local):
    """Runs native calls at once, or collects them while its thread captures a step."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._captured: list[tuple[Any, tuple[object, ...]]] | None = None

    def __call__(self, call: Any, *operands: object) -> None:
        if self._captured is None:
            self._context.run(call)
        else:
            self._captured.append((call, operands))

    def bind(
        self, kernel: Callable[Concatenate[ops.Run, Arguments], Value]
    ) -> Callable[Arguments, Value]:
        return partial(kernel, self)

    def capture(self, step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        captured = self._captured = []
        try:
            out = step()
        finally:
            self._captured = None
        program = native.Program([call for call, _ in captured])

        def replay(_operands: object = captured) -> torch.Tensor:
            self._context.replay(program)
            return out

        return replay


class CpuDevice:
    """`cpus` has one entry a thread: the CPU to pin it to, or -1. Nodes take equal runs.

    With `releases_pages`, what has been loaded is dropped from the page cache.
    """

    device = torch.device("cpu")

    def __init__(
        self,
        isa: str,
        cpus: Sequence[int],
        weight_bytes: int,
        releases_pages: bool = False,
        nodes: int = 1,
    ) -> None:
        self.isa, self.context = isa, native.Context(isa, list(cpus), nodes)
        self.leader_cpu = cpus[0]
        # Held while a job may keep the pool for long. No GPU may then start waiting for the pool.
        self.long_job = threading.Lock()
        # A matrix is split between nodes, in parts that can be smaller than a huge page.
        self.wants_huge_pages = nodes == 1
        self.arena = Arena(huge_pages(weight_bytes, self.wants_huge_pages))
        self._releases_pages = releases_pages
        self._matrices: dict[StoredTensor, Matrix] = {}
        launcher = _Launcher(self.context)
        self.capture = launcher.capture

        self.embed = launcher.bind(ops.embed)
        self.linear = launcher.bind(ops.linear)
        self.add_and_norm = launcher.bind(ops.add_and_norm)
        self.activate = launcher.bind(ops.activate)
        self.normalise = launcher.bind(ops.normalise)
        self.add_gated = launcher.bind(ops.add_gated)
        self.soft_cap = launcher.bind(ops.soft_cap)
        self.route = launcher.bind(ops.route)
        self.experts = launcher.bind(ops.experts)
        self.attention = launcher.bind(ops.attention)
        self.store_index_keys = launcher.bind(selection.store_index_keys)
        self.select = launcher.bind(selection.select)
        self.copy_rows = launcher.bind(selection.copy_rows)
        self.selected_attention = launcher.bind(ops.attention)
        self.latent_attention = launcher.bind(ops.latent_attention)
        self.compress = launcher.bind(compressed.compress)
        self.rotate_pairs = launcher.bind(compressed.rotate_pairs)
        self.compressed_attention = launcher.bind(compressed.compressed_attention)
        self.delta_net = launcher.bind(ops.delta_net)
        self.convolve = launcher.bind(ops.convolve)
        self.streams: StreamKernels = NativeStreams(launcher)

    def interleave(self, tensor: StoredTensor, strips: torch.Tensor) -> None:
        assert len(strips) >= MatrixShape.of(tensor).bytes
        write_strips(self.context, [prepare(tensor)], [address(strips, dtype=torch.uint8)])
        release([tensor], self._releases_pages)

    def interleave_experts(
        self, experts: list[StoredExpert], targets: Iterable[torch.Tensor]
    ) -> Iterator[torch.Tensor]:
        """Fills a target with each expert, and yields it. It fills `experts_at_once` together."""
        if not experts:
            return
        shape, targets = ExpertShape.of(experts[0]), iter(targets)
        count = experts_at_once(shape)
        repacked = any((tensor.original or tensor).repack for tensor in experts[0])
        with ThreadPoolExecutor(_HELPER_THREADS) as threads:
            for first in range(0, len(experts), count):
                some, rows = experts[first : first + count], []
                threads.submit(read_ahead, chain(*experts[first + count :][:count]))
                for expert, row in zip(some, targets, strict=False):
                    assert len(row) >= shape.bytes
                    rows.append(row)
                    if expert.biases:
                        biases = expert.bias_values().view(np.uint8)
                        row[shape.bias_offset :][: len(biases)] = torch.from_numpy(biases)
                starts = [address(row, dtype=torch.uint8) for row in rows]
                prepared = (threads.map if repacked else map)(prepare, chain(*some))
                write_strips(self.context, prepared, (s + n for s in starts for n in shape.offsets))
                threads.submit(release, chain(*some), self._releases_pages)
                yield from rows

    def load_matrix(self, tensor: StoredTensor) -> Matrix:
        if tensor not in self._matrices:
            shape = MatrixShape.of(tensor)
            matrix = self._matrices[tensor] = Matrix(shape, self.arena.take(shape.bytes))
            self.interleave(tensor, matrix.data)
        return self._matrices[tensor]

    def load_experts(self, experts: list[StoredExpert]) -> ExpertSet:
        shape = ExpertShape.of(experts[0])
        data = self.arena.take(len(experts) * shape.bytes).view(len(experts), -1)
        for _ in self.interleave_experts(experts, data):
            pass
        return ExpertSet(shape, experts, data)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return huge_pages(math.prod(shape) * dtype.itemsize).view(dtype).view(*shape)

    def copy_each(self, targets: Sequence[np.ndarray], sources: Sequence[np.ndarray]) -> None:
        """On every thread: one alone is far slower than PCIe, above all into untouched memory."""
        arrays = [*targets, *sources]
        fits = all(a.flags.c_contiguous and a.nbytes == arrays[0].nbytes for a in arrays)
        if not fits or len(targets) != len(sources):
            raise ValueError("copies need pairs of contiguous arrays of one size")
        to, origins = ([array.ctypes.data for array in side] for side in (targets, sources))
        self.context.run(native.copy_each(to, origins, arrays[0].nbytes))

    def beside(self, work: Callable[[], Value]) -> Callable[[], Value]:
        return cache(work)

    def read_later(self, values: torch.Tensor) -> Callable[[], list[int]]:
        return values.tolist().copy
