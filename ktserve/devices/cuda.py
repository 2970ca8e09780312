"""One GPU: its memory, its graphs, and the Triton kernels behind the operators' interface."""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, ParamSpec, TypeVar

import torch

from ktserve.devices.cpu import CpuDevice, experts_at_once
from ktserve.devices.flashinfer import FlashInferAttention
from ktserve.devices.memory import huge_pages
from ktserve.devices.piecewise import AnyBatch, Handler, PaddedRun, PiecewiseGraph
from ktserve.devices.pinning import pin
from ktserve.errors import StartupError, one_line
from ktserve.kernels.batch import Batch
from ktserve.kernels.gpu import activation, rowwise
from ktserve.kernels.gpu.attention import (
    compressed,
    compressor,
    convolution,
    delta,
    gqa,
    index_keys,
    mla,
    selected_gqa,
    selection,
)
from ktserve.kernels.gpu.gemm import linear
from ktserve.kernels.gpu.moe.prefill import run_resident
from ktserve.kernels.gpu.streams import TritonStreams
from ktserve.kernels.matrices import Arena, ExpertSet, ExpertShape, Matrix, MatrixShape
from ktserve.kernels.sizes import GpuSizes
from ktserve.kernels.streams import StreamKernels
from ktserve.logs import log
from ktserve.weights.tensors import StoredExpert, StoredTensor

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """One could unpin the memory of an earlier engine, which CUDA forbids in a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaDevice:
    """Under Triton's interpreter, `device` may be the CPU."""

    def __init__(self, device: torch.device, cpu: CpuDevice, sizes: GpuSizes) -> None:
        self.device, self._cpu = device, cpu
        self._index = device.index if device.type == "cuda" else -1
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, sizes.limit / total), device)
        self._arena = Arena(torch.empty(sizes.matrices, dtype=torch.uint8, device=device))
        self._matrices: dict[StoredTensor, Matrix] = {}
        self._addresses: dict[ExpertSet, torch.Tensor] = {}
        # Graphs share their memory only if they share the stream that captures them too.
        self._graph_pool: Any = None
        self._graph_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._flashinfer: FlashInferAttention | None = None
        self.sizes = sizes
        # Whether the kernels being launched are those of a CUDA graph.
        self.is_capturing = False
        self._handler: Handler | None = None
        # Whether the host sleeps until results arrive. That frees its core, but it wakes late.
        self.sleeps = True

        self.embed = self.as_current(linear.embed)
        self.linear = self.as_current(linear.linear)
        self.add_and_norm = self.as_current(rowwise.add_and_norm)
        self.activate = self.as_current(activation.activate)
        self.normalise = self.as_current(rowwise.normalise)
        self.add_gated = self.as_current(rowwise.add_gated)
        self.soft_cap = self.as_current(activation.soft_cap)
        self.route = self.as_current(rowwise.route)
        self.fill_awaited_tokens = self.as_current(rowwise.fill_awaited_tokens)
        self.attention = self._eager(gqa.attention)
        self.store_index_keys = self._eager(index_keys.store_index_keys)
        self.select = self._eager(selection.select)
        self.selected_attention = self._eager(selected_gqa.selected_attention)
        self.latent_attention = self._eager(mla.latent_attention)
        self.compress = self._eager(compressor.compress)
        self.compressed_attention = self._eager(compressed.compressed_attention)
        self.delta_net = self._eager(delta.delta_net)
        self.convolve = self._eager(convolution.convolve)
        self.streams: StreamKernels = TritonStreams(self.as_current)

    def use_flashinfer(self) -> None:
        try:
            self._flashinfer = FlashInferAttention(self.device)
        except (ImportError, RuntimeError) as error:
            log.warning(
                "FlashInfer is not usable (%s): using Triton; install ktserve[flashinfer]",
                one_line(error),
            )
            return
        self.attention = self._eager(self._flashinfer)

    def as_current(self, function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
        """Triton launches on the current GPU, whichever holds the tensors."""
        index = self._index

        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
            with torch.cuda.device(index):
                return function(*args, **kwargs)

        return call

    def _eager(self, kernel: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
        """For a kernel that takes the batch, which a piecewise graph leaves out."""
        launch: Any = self.as_current(kernel)

        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
            if self._handler:
                return self._handler(launch, args, **kwargs)
            return launch(*args, **kwargs)

        return call

    def rotate_pairs(
        self, x: torch.Tensor, heads: int, angles: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        # The table of angles has no row for each token, so it is no argument of the eager call.
        rotate = self._eager(lambda rows, step: compressor.rotate_pairs(rows, heads, angles, step))
        return rotate(x, batch)

    def _interleaved(self, tensor: StoredTensor) -> Matrix:
        shape = MatrixShape.of(tensor)
        matrix = Matrix(shape, huge_pages(shape.bytes))
        self._cpu.interleave(tensor, matrix.data)
        return matrix

    def load_matrix(self, tensor: StoredTensor) -> Matrix:
        if tensor not in self._matrices:
            in_ram = self._interleaved(tensor)
            data = self._arena.take(in_ram.shape.bytes).copy_(in_ram.data)
            self._matrices[tensor] = Matrix(in_ram.shape, data)
        return self._matrices[tensor]

    def load_matrix_in_ram(self, tensor: StoredTensor) -> Matrix:
        matrix = self._interleaved(tensor)
        try:
            pin(matrix.data, matrix, self.device)
        except MemoryError as error:
            raise StartupError(
                f"CUDA refused to pin {tensor.name} in RAM ({error}); give its rule "
                "`generate_device: cuda`"
            ) from error
        return matrix

    def load_experts(self, experts: list[StoredExpert]) -> ExpertSet:
        shape = ExpertShape.of(experts[0])
        data = self._arena.take(len(experts) * shape.bytes).view(len(experts), -1)
        staging = huge_pages(experts_at_once(shape) * shape.bytes).view(-1, shape.bytes)
        staged = self._cpu.interleave_experts(experts, itertools.cycle(staging))
        for row, expert in zip(data, staged, strict=True):
            row.copy_(expert)
        loaded = ExpertSet(shape, experts, data)
        self._addresses[loaded] = torch.tensor([row.data_ptr() for row in data], device=self.device)
        return loaded

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(*shape, dtype=dtype, device=self.device)

    def copy_rows(self, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        return out.copy_(x)

    def experts(
        self, experts: ExpertSet, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        addresses, most = self._addresses[experts], self.sizes.most_decode_tokens
        return self.as_current(run_resident)(experts.shape, addresses, x, ids, weights, most)

    @_without_collections()
    def capture(self, step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        graph, device = torch.cuda.CUDAGraph(), self.device
        self.is_capturing = True
        try:
            # A real run first, so that every kernel is loaded before the capture.
            step()
            stream = self._graph_stream
            with torch.cuda.device(device), torch.cuda.graph(graph, self._graph_pool, stream):
                out = step()
        finally:
            self.is_capturing = False
        self._graph_pool = graph.pool()
        planned = self._flashinfer.planned if self._flashinfer else None

        def replay() -> torch.Tensor:
            if self._flashinfer and planned:
                self.as_current(self._flashinfer.plan)(*planned)
            graph.replay()
            return out

        return replay

    @_without_collections()
    def capture_piecewise(
        self, step: Callable[[AnyBatch], None], size: int, trial: Batch
    ) -> Callable[[Batch], None]:
        """Gives a way to repeat `step` for any batch of up to `size` tokens."""
        self._run_handled(step, size, run := PaddedRun(trial, size))
        self._graph_pool = self._graph_pool or torch.cuda.graph_pool_handle()
        graph = PiecewiseGraph(self.device, self._graph_pool, iter(run.results))
        torch.cuda.synchronize(self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(self._graph_stream):
            graph.begin()
            try:
                self._run_handled(step, size, graph)
            finally:
                graph.end()
        return graph.replay

    def _run_handled(self, step: Callable[[AnyBatch], None], size: int, handler: Handler) -> None:
        self._handler = handler
        try:
            step(AnyBatch(size))
        finally:
            self._handler = None

    def beside(self, work: Callable[[], Value]) -> Callable[[], Value]:
        side = self._side_stream
        if side is None or not self.is_capturing:
            return cache(work)
        # Memory is safely reused across the two streams, as each waits for the other in turn.
        main = torch.cuda.current_stream(self.device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            value = work()

        @cache
        def join() -> Value:
            main.wait_stream(side)
            return value

        return join

    def read_later(self, values: torch.Tensor) -> Callable[[], list[int]]:
        copy = values.to("cpu", non_blocking=True, copy=True)
        with torch.cuda.device(self._index):
            arrived = (
                torch.cuda.Event(blocking=self.sleeps) if values.is_cuda else torch.cpu.Event()
            )
            arrived.record()

        def read() -> list[int]:
            arrived.synchronize()
            return copy.tolist()

        return read
