"""One GPU: its memory, its graphs, and the Triton kernels behind the operators' interface."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

from ktserve.errors import StartupError, one_line
from ktserve.kernels.cpu.kernels import CpuKernels
from ktserve.kernels.cpu.memory import huge_pages
from ktserve.kernels.gpu import attention, delta, latent, linear, rowwise
from ktserve.kernels.gpu.expert_tiles import run_resident
from ktserve.kernels.gpu.flashinfer_attention import FlashInferAttention
from ktserve.kernels.gpu.hybrid import HybridExperts
from ktserve.kernels.gpu.pinning import pin
from ktserve.kernels.matrices import Arena, ExpertSet, ExpertShape, Matrix, MatrixShape
from ktserve.kernels.staging import GpuSizes
from ktserve.logs import Progress, log
from ktserve.weights.tensors import StoredExpert, StoredTensor

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


class GpuKernels:
    """Under Triton's interpreter, `device` may be the CPU."""

    def __init__(self, device: torch.device, cpu: CpuKernels, sizes: GpuSizes) -> None:
        self.device, self._cpu = device, cpu
        self._index = device.index if device.type == "cuda" else -1
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, sizes.limit / total), device)
        self._arena = Arena(torch.empty(sizes.matrices, dtype=torch.uint8, device=device))
        self._matrices: dict[StoredTensor, Matrix] = {}
        self._addresses: dict[ExpertSet, torch.Tensor] = {}
        self._graph_pool: Any = None
        self._flashinfer: FlashInferAttention | None = None
        self.hybrid = HybridExperts(device, cpu, sizes)

        self.embed = self._here(linear.embed)
        self.linear = self._here(linear.linear)
        self.add_and_norm = self._here(rowwise.add_and_norm)
        self.swiglu = self._here(rowwise.swiglu)
        self.normalise = self._here(rowwise.normalise)
        self.add_gated = self._here(rowwise.add_gated)
        self.route = self._here(rowwise.route)
        self.fill_awaited_tokens = self._here(rowwise.fill_awaited_tokens)
        self.attention = self._here(attention.attention)
        self.latent_attention = self._here(latent.latent_attention)
        self.delta_net = self._here(delta.delta_net)
        self.finish_loading: Callable[[Progress], None] = self._here(self.hybrid.finish_loading)
        self.begin_step = self._here(self.hybrid.begin_step)

    def use_flashinfer(self) -> None:
        try:
            self._flashinfer = FlashInferAttention(self.device)
        except (ImportError, RuntimeError) as error:
            log.warning(
                "FlashInfer is not usable (%s): using Triton; install ktserve[flashinfer]",
                one_line(error),
            )
            return
        self.attention = self._here(self._flashinfer)

    def _here(self, function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
        """Triton launches on the current card, whichever holds the tensors."""
        index = self._index

        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
            with torch.cuda.device(index):
                return function(*args, **kwargs)

        return call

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
        if not pin(matrix.data, matrix, self.device):
            raise StartupError(
                f"the system refused to pin {tensor.name} in RAM; raise `ulimit -l`, or give its "
                "rule `generate_device: cuda`"
            )
        return matrix

    def load_experts(self, experts: list[StoredExpert]) -> ExpertSet:
        shape = ExpertShape.of(experts[0])
        data = self._arena.take(len(experts) * shape.bytes).view(len(experts), -1)
        staged = self._cpu.interleave_experts(experts, itertools.repeat(huge_pages(shape.bytes)))
        for row, expert in zip(data, staged, strict=True):
            row.copy_(expert)
        loaded = ExpertSet(shape, experts, data)
        self._addresses[loaded] = torch.tensor([row.data_ptr() for row in data], device=self.device)
        return loaded

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(*shape, dtype=dtype, device=self.device)

    def experts(
        self, experts: ExpertSet, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        addresses, most = self._addresses[experts], self.hybrid.most_pick_tokens
        return self._here(run_resident)(experts.shape, addresses, x, ids, weights, most)

    def record(self, step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        graph, device = torch.cuda.CUDAGraph(), self.device
        self.begin_step(replayed=True)
        self.hybrid.polled = True
        try:
            # A real run first, so that every kernel is loaded before the capture.
            step()
            stream = torch.cuda.Stream(device)
            with torch.cuda.device(device), torch.cuda.graph(graph, self._graph_pool, stream):
                out = step()
        finally:
            self.hybrid.polled = False
        self._graph_pool = graph.pool()
        planned = self._flashinfer.planned if self._flashinfer else None

        def replay() -> torch.Tensor:
            if self._flashinfer and planned:
                self._here(self._flashinfer.plan)(*planned)
            graph.replay()
            return out

        return replay

    def read_later(self, values: torch.Tensor) -> Callable[[], list[int]]:
        copy = values.to("cpu", non_blocking=True, copy=True)
        with torch.cuda.device(self._index):
            # Sleeping leaves the core to the front end, and the next step is queued already.
            arrived = torch.cuda.Event(blocking=True) if values.is_cuda else torch.cpu.Event()
            arrived.record()

        def read() -> list[int]:
            arrived.synchronize()
            return copy.tolist()

        return read

    def check(self) -> None:
        """Raises EngineError if a step's results cannot be trusted."""
        if self.hybrid.handoff:
            self.hybrid.handoff.check()

    def rest(self) -> None:
        self.hybrid.rest()
